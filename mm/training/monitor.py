"""Looking at a model while it trains. Nothing here changes what it learns."""

import logging
import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from mm.checkpoint.retention import ranked
from mm.common.outputs import Ledger
from mm.common.progress import working
from mm.distributed.world import World
from mm.loading.config import Config
from mm.optim.ema import Ema
from mm.recipes.base import Recipe
from mm.training.logs.metrics import Metrics
from mm.training.logs.pictures import write_panel

log = logging.getLogger(__name__)


class Monitor:
    def __init__(
        self,
        config: Config,
        world: World,
        recipe: Recipe,
        ema: Ema | None,
        metrics: Metrics | None,
        held_out: str,
    ) -> None:
        self.config = config
        self.world = world
        self.recipe = recipe
        self.ema = ema
        self.metrics = metrics
        self.run = Path(config.train.output_dir)
        ranking = world.on_main(lambda: ranked(self.run)) if config.checkpoint.keep_best else {}
        self._losses = [loss for loss, _ in ranking.get(held_out, [])]

    def _weights(self, ema: bool) -> AbstractContextManager[None]:
        return self.ema.in_place_of_weights() if ema and self.ema else nullcontext()

    def _is_due(self, step: int, every: int) -> bool:
        return step % every == 0 or step == self.config.train.steps

    def validate(self, step: int) -> dict[str, float]:
        if not (settings := self.config.validation) or not self._is_due(step, settings.every):
            return {}
        with self._weights(settings.ema), working("Validating"):
            scores = self.recipe.validate()
        log.info("Step %d: %s.", step, ", ".join(f"{k} {v:.4g}" for k, v in scores.items()))
        return scores

    def is_among_best(self, loss: float | None) -> bool:
        if loss is None or not math.isfinite(loss):
            return False
        better = sum(other <= loss for other in self._losses)
        self._losses = sorted([*self._losses, loss])[: self.config.checkpoint.keep_best]
        return better < self.config.checkpoint.keep_best

    def preview(self, step: int, starting: bool = False) -> None:
        if not (settings := self.config.preview):
            return
        stem = self.run / "previews" / f"step-{step:06d}"
        if starting:
            if self.world.on_main(lambda: any(stem.parent.glob(f"{stem.name}-*"))):
                return
        elif not self._is_due(step, settings.every):
            return
        with self._weights(settings.ema), working("Making previews"):
            panels = self.recipe.preview(step)
        for panel in panels:
            if not (self.metrics and panel.rows):
                continue
            if written := write_panel(panel, Ledger(self.run), stem, self.config.data.fps or 8):
                self.metrics.show(step, written)
        self.world.largest([0])  # the others wait here, where waiting has no tight time limit
