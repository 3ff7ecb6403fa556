"""The one training loop."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from mm.checkpoint.retention import last_proven, set_aside
from mm.checkpoint.saver import Saver
from mm.common.errors import UserError, some
from mm.common.runs import list_checkpoints, step_of
from mm.common.seeding import derive
from mm.device import current
from mm.job import Job
from mm.optim.adamw import Update
from mm.optim.ema import Ema
from mm.optim.schedule import learning_rate
from mm.recipes.base import Recipe, StepResult
from mm.training.logs.metrics import Metrics
from mm.training.logs.profile import traced
from mm.training.signals import Stopped, stop_requests
from mm.training.watch import Watcher

log = logging.getLogger(__name__)


@dataclass
class Loop:
    job: Job
    recipe: Recipe
    ema: Ema | None
    watcher: Watcher
    saver: Saver
    # Takes the step, `last_finite`, val_loss, and whether it is the job's last save.
    save: Callable[[int, int, float | None, bool], None]
    metrics: Metrics | None
    last_finite: int  # the last step that reached the weights

    def run(self) -> None:
        train = self.job.config.train
        every = self.job.config.checkpoint.every
        world = self.job.world
        bad_steps: list[list[str]] = []
        self.watcher.preview(self.job.done, starting=True)
        self.job.progress("train", self.job.done, train.steps)
        with stop_requests() as request:
            for step in range(self.job.done + 1, train.steps + 1):
                started, lr = time.perf_counter(), learning_rate(train, step)
                current().seed(derive(train.seed, "step", step, self.job.mesh.dp_rank))
                with self._profiler(step):
                    result = self.recipe.train_step(step, lr)
                if self.ema and result.update.applied:
                    self.ema.update()
                seconds, scores = time.perf_counter() - started, self.watcher.validate(step)
                self._record(step, lr, result, seconds, scores)
                self._guard(step, result.update, bad_steps)

                # The ranks must agree on these, or some would wait in a step that never comes.
                unlogged = bool(self.metrics and self.metrics.error)
                stop, unsaved, log_failed = world.largest(
                    [request.signal, self.saver.failed, unlogged]
                )
                if unsaved:
                    self.saver.wait()
                if log_failed:
                    raise UserError(world.broadcast(self.metrics and self.metrics.error))
                last, best = step == train.steps, self.watcher.is_among_best(scores.get("val_loss"))
                if last or stop or best or (every and step % every == 0):
                    self.save(step, self.last_finite, scores.get("val_loss"), last or bool(stop))
                if stop and not last:
                    log.warning("Saved step %d and stopped. The same command resumes.", step)
                    raise Stopped(stop)
                self.watcher.preview(step)
        if bad_steps and (good := last_proven(self._folder, self.last_finite)):
            log.warning("The last step was not finite. The last that did well is %s.", good[0])

    @property
    def _folder(self) -> Path:
        return Path(self.job.config.train.output_dir)

    def _profiler(self, step: int) -> AbstractContextManager[None]:
        if step != self.job.config.logging.profile_step:
            return nullcontext()
        return traced(self._folder, step, self.job.world.rank)

    def _record(
        self, step: int, lr: float, result: StepResult, seconds: float, scores: Mapping[str, float]
    ) -> None:
        train, update = self.job.config.train, result.update
        if self.metrics:
            figures = {
                "loss": update.loss,
                "grad_norm": update.grad_norm,
                "lr": lr,
                "step_seconds": seconds,
                "samples_per_second": train.global_batch_size / seconds,
                "tflops": result.flops / seconds / self.job.world.size / 1e12,
            }
            self.metrics.write(step, {**figures, **result.more, **scores})
        self.job.progress("train", step, train.steps, f"loss {update.loss:.4f}")

    def _guard(self, step: int, update: Update, bad_steps: list[list[str]]) -> None:
        if update.applied:
            bad_steps.clear()
            self.last_finite = step
            self.saver.note_finite(step)
        elif update.overflow:
            log.info("Step %d overflowed fp16 and is skipped. The loss scale is halved.", step)
        else:
            shares = self.job.world.gather(self.recipe.feed.names)
            bad_steps.append(list(dict.fromkeys(name for names in shares for name in names)))
            log.warning("Step %d is skipped, since its loss or gradient is not finite.", step)
            log.warning("Its clips: %s", some(bad_steps[-1], 8))
        if len(bad_steps) >= self.job.config.train.max_bad_steps:
            names = list(dict.fromkeys(name for names in bad_steps for name in names))
            self.saver.wait()
            way_back = self.job.world.on_main(self._go_back)
            raise UserError(
                f"The loss or gradient was not finite in {len(bad_steps)} steps in a row, up to "
                f"step {step}. None of them reached the weights. Lower train.lr, or check the "
                f"encoders' dtype and these clips: {some(names, 30)}.{way_back}"
            )

    def _go_back(self) -> str:
        """The last finite step may have ruined the weights, which only the next one shows."""
        good = last_proven(self._folder, self.last_finite)
        later = [f for f in list_checkpoints(self._folder) if step_of(f) >= self.last_finite]
        if (
            self.last_finite > self.job.done
        ):  # these settings worked once, so the weights are at fault
            for folder in later:
                set_aside(folder, "diverged")
            return f" Training again goes on from {good[0]}." if good else ""
        if not (good and later):
            return ""
        return f" If the weights are at fault, move {some(later)} away to go on from {good[0]}."
