"""`recipe=package.module:Class`: a user's own module, sharded with FSDP2."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn

from mm.data.feeds.items import ItemFeed, Items
from mm.job import Job
from mm.loading import trainable
from mm.media.sheets import as_picture
from mm.nn.model import Model
from mm.optim.adamw import AdamW
from mm.parallel.network import Batch, Network
from mm.planning.flops import FlopMeter
from mm.recipes.base import Recipe, StepResult
from mm.sampling.previews import Panel
from mm.weights.shards import Shard

PREFIX = "module."


class _WithLoss(Model):
    """Sharded weights are whole only inside the root's forward pass, and a loss may use them."""

    def __init__(self, module: trainable.TrainableModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: tuple[Any, bool]) -> Any:
        batch, preview = inputs
        outputs = self.module(batch)
        return (self.module.preview if preview else self.module.compute_loss)(outputs, batch)

    def named_blocks(self) -> dict[str, nn.Module]:
        return {str(index): block for index, block in enumerate(_blocks(self.module))}

    def named_weights(self) -> dict[str, nn.Parameter]:
        return dict(self.named_parameters())


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The items of its outermost module lists."""
    for child in module.children():
        inside = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        yield from [child] if inside else _blocks(child)


class CustomRecipe(Recipe):
    data_type = Items

    def __init__(self, job: Job, data: Items) -> None:
        self.feed: ItemFeed = ItemFeed(job, data)
        self.network = Network(job, lambda: _WithLoss(data.module))
        self._meter = FlopMeter(job)
        self.optimizers = [AdamW([self.network], job.config.train)]

    def weights(self) -> dict[str, Shard]:
        """With buffers and frozen weights, so that the averaged ones make a whole model too."""
        return {name: Shard.of(t) for name, t in self.network.stages[0].state_dict().items()}

    def train_step(self, step: int, lr: float) -> StepResult:
        (optimizer,) = self.optimizers
        batches = [Batch((items, False), count) for items, count in self.feed.take(step)]
        totals, flops = self._meter.run(
            (), lambda: self.network.forward_backward(batches, _summed, scale=optimizer.scale)
        )
        update = optimizer.step(lr, totals)
        self.network.average_buffers()
        return StepResult(update, flops)

    def validate(self) -> dict[str, float]:
        def read(batch: Any) -> Batch:
            return Batch((self.feed.read_held_out(batch[0]), False), batch[1])

        return {"val_loss": self.network.evaluate(self.feed.held_out(), _summed, prepare=read)}

    def preview(self, step: int) -> list[Panel]:
        if not (samples := self.feed.first_samples(step)):
            return []
        with self.network.evaluating():
            pictures = self.network((self.feed.read(samples), True))
        rows = [
            [(label, _as_clip(tensor[row])) for label, tensor in pictures.items()]
            for row in range(len(samples) if pictures else 0)
        ]
        return [Panel("batch", rows, [f"item {sample.clip}" for sample in samples])]


def _summed(mean: Tensor, batch: Batch) -> Tensor:
    return mean.reshape(()) * batch.weight


def _as_clip(tensor: Tensor) -> np.ndarray:
    clip = tensor if tensor.ndim == 4 else tensor[:, None]
    return as_picture(clip.float().expand(3, -1, -1, -1) * 2 - 1)
