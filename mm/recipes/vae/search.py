"""`mm search`: the largest VAEs of one compression ratio within two budgets."""

import math
from typing import Any, NamedTuple

import torch

from mm.common.errors import UserError
from mm.config.registry import TRAINABLE_VAES
from mm.config.values import Shape
from mm.encoders.autoencoders.trainable import TrainedVae, VaeSettings
from mm.loading.config import Config

_SHOWN = 8


class Candidate(NamedTuple):
    settings: VaeSettings
    geometry: tuple[int, int, int]  # channels, temporal factor, spatial factor
    parameters: int
    memory: float  # bytes of one training step


def search(config: Config, compression: float, parameters: float, memory: float) -> list[Candidate]:
    """Largest first. Compression is pixel values for each latent value, in a long clip."""
    if not config.vae:
        raise UserError("mm search is for autoencoders. Start from the vae preset: mm search vae.")
    if not (compression > 0 and parameters > 0 and memory > 0):
        raise UserError("--compression, --max-parameters and --memory-gb must be above 0.")
    model_id = config.vae.model_id
    ratios = set()
    small = []
    architecture = TRAINABLE_VAES[model_id or "wan_vae"]()
    for settings in architecture.candidates():
        channels, temporal, spatial = geometry = architecture.geometry(settings)
        if any(side % spatial for shape in config.data.all_shapes for side in shape[1:]):
            continue
        ratios.add(ratio := 3 * temporal * spatial**2 / channels)
        if math.isclose(ratio, compression, rel_tol=0.01):
            with torch.device("meta"):
                model = TrainedVae(model_id, settings)
            small.append((sum(w.numel() for w in model.parameters()), settings, geometry, model))
    if not small:
        near = sorted(sorted(ratios, key=lambda ratio: abs(math.log(ratio / compression)))[:4])
        listed = ", ".join(f"{ratio:g}" for ratio in near) or "another size"
        raise UserError(f"No architecture has --compression {compression:g}. Try {listed}.")
    shape = max(config.data.all_shapes, key=math.prod)
    found = list[Candidate]()
    each = 4 if config.train.precision in (None, "fp32") else 2
    for count, settings, geometry, model in sorted(small, key=lambda entry: -entry[0]):
        if len(found) < _SHOWN and count <= min(parameters, memory / 16):
            kept = _activations(model, shape) * each * config.train.micro_batch_size
            if (needed := 16 * count + kept) <= memory:  # a weight, its gradient and two moments
                found.append(Candidate(settings, geometry, count, needed))
    if not found:
        raise UserError(
            f"None of the {len(small)} architectures of that compression fits. The smallest has "
            f"{min(entry[0] for entry in small):,} parameters. Raise a budget."
        )
    return found


def _activations(model: TrainedVae, shape: Shape) -> float:
    """Values kept for the backward pass. They grow evenly with length, so two short clips tell."""
    frames, *area = shape
    if frames > 9:
        five, nine = (_activations(model, (count, area[0], area[1])) for count in (5, 9))
        return nine + (nine - five) * (frames - 9) / 4
    kept: dict[int, Any] = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        whole = tensor if tensor._base is None else tensor._base
        if not isinstance(whole, torch.nn.Parameter):
            kept[id(whole)] = whole
        return tensor

    with torch.device("meta"), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        model.decode(model.encode(torch.zeros(1, 3, *shape))[0])
    return sum(tensor.numel() for tensor in kept.values())
