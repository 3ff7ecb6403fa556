"""`recipe=package.module:Class`: a user's own module, sharded with FSDP2."""

import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mm.common.errors import UserError, first_line
from mm.common.progress import Progress
from mm.common.seeding import derive
from mm.config.schema import Config
from mm.data import items
from mm.data.order import Order
from mm.device import DTYPES, current
from mm.distributed.world import World
from mm.loading import trainable
from mm.media.sheets import as_picture
from mm.optim.adamw import AdamW
from mm.parallel.schedule import schedule_for
from mm.planning.flops import FlopMeter
from mm.recipes.base import Job, Panel, Recipe, StepResult
from mm.storage.shards import Shard
from mm.transforms.compile import tune
from mm.transforms.shard import Totals, meet_replicas_once, reshard, shard, summed

log = logging.getLogger(__name__)

PREFIX = "module."


class _OwnData:
    shape = (1, 1, 1)

    def __init__(self, config: Config) -> None:
        self.module = trainable.create(trainable.import_class(config.recipe), config)
        self.train = self._open(config.data.path, "data.path")
        self.fingerprint, self.held_out_fingerprint = items.fingerprint(self.train), ""
        if config.validation:
            self.held_out = self._open(config.validation.path, "validation.path")
            self.held_out_fingerprint = items.fingerprint(self.held_out)
            if self.held_out_fingerprint == self.fingerprint:
                log.warning(
                    "validation.path is the training data, so val_loss will flatter the model."
                )

    def _open(self, path: object, key: str) -> Any:
        if not isinstance(path, str):
            raise UserError(f"{key} must be one path, which the recipe's dataset method gets.")
        try:
            dataset = self.module.dataset(path)
        except OSError as error:
            raise UserError(f"{key}: cannot read {path}: {first_line(error)}.") from None
        if not len(dataset):
            raise UserError(f"{key}: {path} holds no items.")
        return dataset

    def changes_since(self, fingerprint: str) -> None:
        """Items have no names."""

    def record(self) -> None:
        pass

    def summary(self) -> str:
        return ""


class _WithLoss(nn.Module):
    """Sharded weights are whole only inside the root's forward pass, and a loss may use them."""

    def __init__(self, module: trainable.TrainableModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, batch: Any, preview: bool = False) -> Any:
        outputs = self.module(batch)
        return (self.module.preview if preview else self.module.compute_loss)(outputs, batch)


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The items of its outermost module lists."""
    for child in module.children():
        inside = isinstance(module, nn.ModuleList) and not isinstance(child, nn.ModuleList)
        yield from [child] if inside else _blocks(child)


class CustomRecipe(Recipe):
    @staticmethod
    def read_data(config: Config, world: World, progress: Progress) -> _OwnData:
        return _OwnData(config)

    def __init__(self, job: Job, data: _OwnData) -> None:
        train, mesh = job.config.train, job.mesh
        self.job, self.data, self.precision = job, data, DTYPES[train.precision or "fp32"]
        self.root = _WithLoss(data.module).to(current().torch_device)
        if mesh.layout.dp > 1 and (
            flat := [n for n, w in data.module.named_parameters() if not w.ndim]
        ):
            raise UserError(f"FSDP2 cannot shard the scalar {flat[0]}. Give it the shape [1].")
        blocks = list(_blocks(data.module))
        offload = len(blocks) if train.offload_activations else 0
        tune(blocks, train.recompute, train.compile, offload=offload)
        shard(self.root, blocks, mesh, self.precision)
        parameters = {n: w for n, w in self.root.named_parameters() if w.requires_grad}
        self.optimizers = [AdamW(parameters, train)]
        self._totals = Totals(parameters, mesh, train.global_batch_size)
        self._schedule, self._meter = schedule_for([self.root], mesh), FlopMeter()
        one_bucket = np.zeros(len(data.train), int)
        self._order = Order([data.shape], one_bucket, train.global_batch_size, train.seed)
        draws = (
            batch for step in range(job.done + 1, train.steps + 1) for batch in self._hand(step)
        )
        self._batches = items.batches(data.train, draws, job.config.data.workers)
        self._last: list[list[items.Draw]] = []

    def _draws(self, step: int) -> list[items.Draw]:
        seed = self.job.config.train.seed
        return [(s.clip, derive(seed, step, s.position)) for s in self._order.samples(step)]

    def _hand(self, step: int) -> list[list[items.Draw]]:
        mesh, size = self.job.mesh, self.job.config.train.micro_batch_size
        mine = self._draws(step)[mesh.dp_rank :: mesh.layout.dp]
        return [mine[start : start + size] for start in range(0, len(mine), size)]

    def weights(self) -> dict[str, Shard]:
        """With buffers and frozen weights, so that the averaged ones make a whole model too."""
        return {name: Shard.of(tensor) for name, tensor in self.root.state_dict().items()}

    def close(self) -> None:
        self._batches.close()

    def sample_names(self) -> list[str]:
        return [f"item {index}" for batch in self._last for index, _ in batch]

    def _run(self, batch: Any, preview: bool = False) -> Any:
        with current().autocast(self.precision):
            return self.root(batch, preview)

    def train_step(self, step: int, lr: float) -> StepResult:
        (optimizer,), mesh, train = self.optimizers, self.job.mesh, self.job.config.train
        self._last, own = self._hand(step), torch.zeros(2, device=current().torch_device)
        batches = [next(self._batches) for _ in self._last]
        current().seed(derive(train.seed, "step", step, mesh.dp_rank))  # reading may have moved it

        def forward(stage: int, index: int) -> Tensor:
            loss = self._run(batches[index]).float()
            own[0] += loss.detach() * train.micro_batch_size
            own[1] += train.micro_batch_size
            loss = loss * optimizer.loss_scale / len(batches)
            if mesh.layout.replicate > 1:
                meet_replicas_once(self.root, loss, index == len(batches) - 1)
            return loss

        flops = self._meter.run((), lambda: self._schedule(forward, len(batches)))
        update = optimizer.step(lr, *self._totals(own, optimizer.grads()))
        for buffer in self.root.buffers() if mesh.layout.dp > 1 else ():
            if buffer.is_floating_point():  # such as running statistics; a checkpoint holds one
                buffer.copy_(summed(buffer / mesh.layout.dp, mesh))
        return StepResult(update, flops * mesh.layout.dp)

    @torch.no_grad()
    def _evaluate(self, dataset: Any, draws: list[list[items.Draw]], preview: bool) -> list[Any]:
        self.root.eval()
        results = [self._run(batch, preview) for batch in items.batches(dataset, draws)]
        reshard(self.root.train())
        return results

    def validate(self) -> dict[str, float]:
        mesh, dataset = self.job.mesh, self.data.held_out
        every = items.in_order(range(len(dataset)), self.job.config.train.micro_batch_size)
        mine = every[mesh.dp_rank :: mesh.layout.dp]
        fillers = every[:1] * (-(-len(every) // mesh.layout.dp) - len(mine))
        total = torch.zeros((), device=current().torch_device)
        for draws, loss in zip(mine, self._evaluate(dataset, mine + fillers, False), strict=False):
            total += loss * len(draws)
        return {"val_loss": summed(total, mesh).item() / len(dataset)}

    def preview(self, step: int) -> list[Panel]:
        assert self.job.config.preview
        if not (draws := self._draws(max(step, 1))[: self.job.config.preview.batch]):
            return []
        (pictures,) = self._evaluate(self.data.train, [draws], True)
        rows = [
            [(label, _as_clip(tensor[row])) for label, tensor in pictures.items()]
            for row in range(len(draws) if pictures else 0)
        ]
        return [Panel("batch", rows, [f"item {index}" for index, _ in draws])]


def _as_clip(tensor: Tensor) -> np.ndarray:
    clip = tensor if tensor.ndim == 4 else tensor[:, None]
    return as_picture(clip.float().expand(3, -1, -1, -1) * 2 - 1)
