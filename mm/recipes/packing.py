"""A micro-batch of mixed shapes: noised and scored shape by shape, and predicted in one pass."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mm.nn.features import Features
from mm.nn.states import Pack
from mm.parallel.network import Network
from mm.recipes.noising import NoisedBatch

# Processes have different numbers of shapes, and would wait for each other's calls for ever.
_NO_CALLS = "train.pack_tokens does not work with a recipe that calls a network itself. Remove it."


class NoisedPack(NamedTuple):
    inputs: Pack
    weight: float
    batches: Sequence[NoisedBatch]


def noise_pack(
    add_noise: Callable[[Sequence[Features]], NoisedBatch],
    one_at_a_time: bool,
    samples: Sequence[Features],
) -> NoisedPack:
    alike = defaultdict[object, list[Features]](list)
    for index, sample in enumerate(samples):
        alike[index if one_at_a_time else sample.video["mean"].shape].append(sample)
    with Network.calls_refused(_NO_CALLS):
        batches = list(map(add_noise, alike.values()))
    weight = sum(batch.weight for batch in batches)
    return NoisedPack(Pack(batch.inputs for batch in batches), weight, batches)


def pack_losses(
    losses: Callable[[Tensor, NoisedBatch], Tensor], predictions: Pack, pack: NoisedPack
) -> Tensor:
    with Network.calls_refused(_NO_CALLS):
        return torch.cat(list(map(losses, predictions, pack.batches)))
