"""What the AdaLN layers of the full and the pruned MiniMax H3 take, read from their files."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mm.common.errors import UserError
from mm.families.forms import Forms
from mm.families.minimax_h3.pruned import TABLE, interpolate
from mm.weights.location import PIPELINE_INDEX, Location
from mm.weights.naming import FileSpec, Probe
from mm.weights.stored import open_stored

# Some pruned files keep these. The full model's curve is close to table @ basis + mean.
BASIS, MEAN = "adaln_basis", "adaln_mean"
_KEY = "predictor.other_form"
_EMBEDDER = ("time_embedder.linear_1", "time_embedder.linear_2")
_TIMES = 1025  # as many as the published table has rows


@dataclass(frozen=True)
class MiniMaxH3Forms(Forms):
    adaln_layers: ClassVar = r"\.adaln_proj\.linear$|^norm_out\.linear$"
    time_layers: ClassVar = rf"^time_embedder_|^{TABLE}$"
    other_key: ClassVar = _KEY
    embedder: ClassVar = "time_embedder"
    projection_key: ClassVar = "predictor.project_adaln"

    file_spec: FileSpec
    other_form: str | None
    component: str  # the predictor's folder in a pipeline
    projects: bool

    def curve(self, weights: Location) -> Tensor:
        file = open_stored(weights.weight_files())
        if probe := self.file_spec.probe(file, [TABLE]):
            table = _read(probe, TABLE, 2)
            if len(table) < 2:
                raise UserError(f"The {TABLE} in {file.path} has only one row.")
            return interpolate(table, torch.linspace(0, 1, _TIMES))
        if probe := self.file_spec.probe(file, [f"{_EMBEDDER[0]}.weight"]):
            return self.curve_from(_read_embedder(probe))
        raise UserError(f"{weights} holds neither MiniMax H3's time_embedder nor its {TABLE}.")

    def curve_from(self, tensors: Mapping[str, Tensor]) -> Tensor:
        from diffusers.models.embeddings import get_timestep_embedding

        times = torch.linspace(0, 1, _TIMES)
        frequencies = tensors[f"{_EMBEDDER[0]}.weight"].shape[1]
        states = get_timestep_embedding(times, frequencies, True, downscale_freq_shift=0)
        for layer in _EMBEDDER:
            states = F.silu(F.linear(states, tensors[f"{layer}.weight"], tensors[f"{layer}.bias"]))
        return states

    def other_curve(self, weights: Location, width: int) -> Tensor | None:
        if self.other_form:
            try:
                curve = self.curve(_locate(self.other_form, self.component))
            except UserError as error:
                raise UserError(f"{_KEY}: {str(error).removeprefix(f'{_KEY}: ')}") from None
            if curve.shape[1] != width:
                raise UserError(
                    f"{_KEY}: the AdaLN layers of {self.other_form} have {curve.shape[1]} inputs, "
                    f"and the LoRA's have {width}. Name the model that it was trained on."
                )
            return curve
        probe = self.file_spec.probe(open_stored(weights.weight_files()), [TABLE, BASIS, MEAN])
        if not probe or probe.find(BASIS) != (probe.shape(TABLE)[1], width):
            return None
        if probe.find(MEAN) != (width,):
            return None
        return self.curve(weights) @ _read(probe, BASIS, 2) + _read(probe, MEAN, 1)


def is_at_hand(name: str) -> bool:
    """Whether this part of a pipeline has its weights on this machine."""
    with suppress(UserError):
        return bool(_locate(name, "").weight_files())
    return False


def _locate(name: str, component: str) -> Location:
    """A folder on the hub is read only from the cache. It is 66 GB, for four small tensors."""
    if name.lower().endswith((".safetensors", ".sft", ".gguf")):
        return Location.parse(name, _KEY, files=True)
    place = replace(Location.parse_inside(name, _KEY), offline=True)
    return replace(place, subfolder=component) if place.file(PIPELINE_INDEX) else place


def _read(probe: Probe, name: str, dimensions: int) -> Tensor:
    shape = probe.shape(name, dimensions)
    stored = (probe.prefix + naming(name) for naming in probe.namings)
    tensor = probe.file.tensor(next(found for found in stored if found in probe.file.names))
    return tensor.dense(range(shape[0])).float().reshape(shape)


def _read_embedder(probe: Probe) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    _, inputs = probe.shape(f"{_EMBEDDER[0]}.weight")
    for layer in _EMBEDDER:
        weight, bias = _read(probe, f"{layer}.weight", 2), _read(probe, f"{layer}.bias", 1)
        if weight.shape != (len(bias), inputs):
            raise UserError(f"The shapes of the time_embedder in {probe.file.path} do not fit.")
        tensors |= {f"{layer}.weight": weight, f"{layer}.bias": bias}
        inputs = len(bias)
    return tensors
