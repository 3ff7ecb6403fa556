"""The one training loop."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from mm.checkpoint.retention import last_proven, set_aside
from mm.checkpoint.saver import Saver
from mm.common.errors import UserError, some
from mm.common.progress import working
from mm.common.runs import list_checkpoints, step_of
from mm.common.seeding import derive
from mm.data.stages import describe_shapes
from mm.device import current
from mm.job import Job
from mm.optim.adamw import Update
from mm.optim.ema import Ema
from mm.optim.schedule import learning_rate
from mm.recipes.base import Recipe, StepResult
from mm.training.divergence import LossLimit
from mm.training.logs.metrics import Metrics
from mm.training.logs.profile import traced
from mm.training.monitor import Monitor
from mm.training.signals import Stopped, stop_requests

log = logging.getLogger(__name__)


@dataclass
class Loop:
    job: Job
    recipe: Recipe
    ema: Ema | None
    limit: LossLimit
    monitor: Monitor
    saver: Saver
    # Takes the step, `last_finite`, val_loss, and whether it is the job's last save.
    save: Callable[[int, int, float | None, bool], None]
    metrics: Metrics | None
    last_finite: int  # the last step whose loss was finite and within the limit
    _bad_steps: list[list[str]] = field(default_factory=list)  # in a row, with each one's clips
    _exploded: float | None = None  # the last loss of those steps that was above the limit

    def run(self) -> None:
        train = self.job.config.train
        every = self.job.config.checkpoint.every
        world = self.job.world
        self.monitor.preview(self.job.done, starting=True)
        self.job.progress("train", self.job.done, train.steps)
        first = self.job.done + 1
        with stop_requests() as request:
            for step in range(first, train.steps + 1):
                self._announce_stage(step)
                started = time.perf_counter()
                lr = learning_rate(train, step)
                current().seed(derive(train.seed, "step", step, self.job.mesh.dp_rank))
                with self._profiler(step), self._first_step() if step == first else nullcontext():
                    result = self.recipe.train_step(step, lr)
                if self.ema and result.update.applied:
                    self.ema.update()
                seconds = time.perf_counter() - started
                scores = self.monitor.validate(step)
                self._record(step, lr, result, seconds, scores)
                self._guard(step, result.update)

                # The ranks must agree on these, or some would wait in a step that never comes.
                unlogged = bool(self.metrics and self.metrics.error)
                stop, unsaved, log_failed = world.largest(
                    [request.signal, self.saver.failed, unlogged]
                )
                if unsaved:
                    self.saver.wait()
                if log_failed:
                    raise UserError(world.broadcast(self.metrics and self.metrics.error))
                last = step == train.steps
                best = self.monitor.is_among_best(scores.get("val_loss"))
                # A larger size may run out of memory, so a stage's end is saved too.
                due = every and (step % every == 0 or step in self.job.config.data.stage_ends)
                if last or stop or best or due:
                    self.save(step, self.last_finite, scores.get("val_loss"), last or bool(stop))
                if last and self._bad_steps:
                    self._fail(step)
                if stop and not last:
                    log.warning("Saved step %d and stopped. The same command resumes.", step)
                    raise Stopped(stop)
                self.monitor.preview(step)

    @property
    def _folder(self) -> Path:
        return Path(self.job.config.train.output_dir)

    def _announce_stage(self, step: int) -> None:
        data = self.job.config.data
        if not (data.stages and (step == 1 or step - 1 in data.stage_ends)):
            return
        shapes = self.recipe.feed.shapes(step)
        log.info("From step %d, clips train at %s.", step, describe_shapes(shapes))
        if self.metrics:
            self.metrics.notes = {**self.metrics.notes, "sizes": shapes}

    def _first_step(self) -> AbstractContextManager[None]:
        compiles = ", which compiles the model" if self.job.config.train.compile else ""
        return working(f"Running the first step{compiles}")

    def _profiler(self, step: int) -> AbstractContextManager[None]:
        if step != self.job.config.logging.profile_step:
            return nullcontext()
        return traced(self._folder, step, self.job.world.rank)

    def _record(
        self, step: int, lr: float, result: StepResult, seconds: float, scores: Mapping[str, float]
    ) -> None:
        train = self.job.config.train
        update = result.update
        if self.metrics:
            usual = {
                "loss": update.loss,
                "grad_norm": update.grad_norm,
                "lr": lr,
                "step_seconds": seconds,
                "samples_per_second": train.global_batch_size / seconds,
                "tflops": result.flops / seconds / self.job.world.size / 1e12,
            }
            self.metrics.write(step, {**usual, **result.metrics, **scores})
        self.job.progress("train", step, train.steps, f"loss {update.loss:.4f}")

    def _guard(self, step: int, update: Update) -> None:
        if self.limit.is_exceeded_by(update.loss):
            self._exploded = update.loss
            log.warning("Step %d has a loss of %.3g, far above the first.", step, update.loss)
        elif update.applied:
            self._bad_steps.clear()
            self._exploded = None
            self.last_finite = step
            self.saver.note_finite(step)
            return
        elif update.overflow:
            log.info("Step %d overflowed fp16 and is skipped. The loss scale is halved.", step)
            return
        else:
            log.warning("Step %d is skipped, since its loss or gradient is not finite.", step)
        shares = self.job.world.gather(self.recipe.feed.names)
        self._bad_steps.append(list(dict.fromkeys(name for names in shares for name in names)))
        log.warning("Its clips: %s", some(self._bad_steps[-1], 8))
        if len(self._bad_steps) >= self.job.config.train.max_bad_steps:
            self._fail(step)

    def _fail(self, step: int) -> NoReturn:
        train = self.job.config.train
        count = len(self._bad_steps)
        names = list(dict.fromkeys(name for names in self._bad_steps for name in names))
        self.saver.wait()
        way_back = self.job.world.on_main(self._go_back)
        if self._exploded is not None:
            raise UserError(
                f"The run diverged: its loss went from {self.limit.first_loss:.3g} to "
                f"{self._exploded:.3g} by step {step}. Lower train.lr, or raise "
                f"train.max_loss_growth if such a loss is sound here.{way_back}"
            )
        when = f"in {count} steps in a row"
        if count < train.max_bad_steps:
            when = "at the end of the run"
            way_back += " If a clip is at fault, raise train.steps so that the run ends on others."
        raise UserError(
            f"The loss or gradient was not finite {when}, up to step {step}. "
            "Such steps never reach the weights. Lower train.lr, or check the "
            f"encoders' dtype and these clips: {some(names, 30)}.{way_back}"
        )

    def _go_back(self) -> str:
        """The last healthy step may have ruined the weights, which only the next one shows."""
        good = last_proven(self._folder, self.last_finite)
        doubtful = [f for f in list_checkpoints(self._folder) if step_of(f) >= self.last_finite]
        # A checkpoint of an earlier job may be healthy, with this job's settings at fault.
        earlier = [folder for folder in doubtful if step_of(folder) <= self.job.done]
        for folder in doubtful[len(earlier) :]:
            set_aside(folder, "diverged")
        if not good:
            return ""
        if earlier:
            names = some(earlier)
            return f" If the weights are at fault, move {names} away to go on from {good[0]}."
        return f" Training again goes on from {good[0]}."
