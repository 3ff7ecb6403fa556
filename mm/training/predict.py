"""`mm.predict`: a checkpoint of a user's own recipe, run over a dataset."""

import os
import sys
from typing import Any

import torch
from torch.utils._pytree import tree_map, tree_map_only

from mm import device
from mm.common.errors import UserError
from mm.config.registry import RECIPES, is_plugin
from mm.config.sources import combine
from mm.data import items
from mm.device.cpu import HOST
from mm.distributed.world import connect
from mm.loading import trainable
from mm.loading.source import find_checkpoint
from mm.loading.stored import load_stored
from mm.recipes.custom import PREFIX
from mm.weights import tensors
from mm.weights.checkpoint import EMA
from mm.weights.shards import Shard
from mm.weights.verdict import resolve_best


def predict(
    run: str | os.PathLike[str],
    data: Any,
    *overrides: str,
    recipe: type[trainable.TrainableModule] | None = None,
    batch_size: int | None = None,
    ema: bool = False,
) -> Any:
    """Run a trained `TrainableModule` over a dataset. Under torchrun, the ranks share the work.

    Args:
        run: A run folder, or one of its checkpoints.
        data: A dataset of N items, or a path for the recipe's `dataset` method.
        overrides: Keys such as `train.device=cpu`.
        recipe: The module's class. A checkpoint never makes us import code, so either pass it or
            import its module first.
        batch_size: It defaults to the run's `train.micro_batch_size`.
        ema: Whether to use the averaged weights.

    Returns:
        On every rank, what `forward` returns, joined in the items' order. Each tensor is
        [N, ...], on the host.
    """
    run, ema = resolve_best(os.fspath(run), "run", ema)
    found = find_checkpoint(run, ema)
    if (
        not found
        or not is_plugin(name := found[1].config["recipe"])
        or found[1].config["predictor"]
    ):
        raise UserError(
            f"{run} is not a run of your own recipe. For a diffusion model, use mm.load."
        )
    if recipe is None and name.partition(":")[0] not in sys.modules:
        raise UserError(f"{run} is of {name}. Import that module first, or pass recipe=.")
    saved = found[1].config
    keys = {"recipe": name, "options": saved["options"], "train": {"global_batch_size": 1}}
    config = load_stored(combine([keys, *overrides]))
    size = saved["train"]["micro_batch_size"] if batch_size is None else batch_size
    module = trainable.create(recipe or RECIPES[name], config).eval()
    state = module.state_dict(prefix=EMA + PREFIX if ema else PREFIX)
    tensors.read(found[0], {key: Shard.of(tensor) for key, tensor in state.items()})
    dataset = module.dataset(os.fspath(data)) if isinstance(data, str | os.PathLike) else data
    if size < 1 or not len(dataset):
        raise UserError(f"mm.predict got {len(dataset)} items and batch_size={size}.")

    target = device.select(config.train.device)
    precision = config.with_values({"train": target.with_defaults(config.train)}).dtype
    module.to(target.torch_device)
    with connect(target) as world, torch.no_grad(), target.autocast(precision):
        start, stop = (len(dataset) * rank // world.size for rank in (world.rank, world.rank + 1))
        mine = [
            tree_map_only(torch.Tensor, lambda tensor: tensor.to(HOST), module(batch))
            for batch in items.batches(dataset, items.in_order(range(start, stop), size))
        ]
        outputs = [output for share in world.gather(mine) for output in share]
    return tree_map(_join, *outputs, is_leaf=_is_plain_list)


def _is_plain_list(node: Any) -> bool:
    """Collation makes a list of a batch's strings."""
    return isinstance(node, list | tuple) and all(isinstance(x, str | int | float) for x in node)


def _join(*pieces: Any) -> Any:
    if isinstance(pieces[0], torch.Tensor):
        return torch.cat([torch.atleast_1d(piece) for piece in pieces])
    return [value for piece in pieces for value in (piece if _is_plain_list(piece) else [piece])]
