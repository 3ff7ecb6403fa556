"""Whether a frozen predictor's AdaLN layers are projected onto their input's curve.

They stay whole where an adapter moves that curve, or where a DoRA needs their rows' lengths.
"""

import logging
from collections.abc import Iterable
from functools import lru_cache, partial

import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.config.schema import LoraConfig
from mm.device.cpu import HOST
from mm.families.base import PredictorConfig
from mm.families.forms import Forms
from mm.loading import sampling_loras
from mm.loading.config import Config
from mm.loading.lora.carrying import published_files
from mm.loading.lora.updates import Update
from mm.nn.lora import linear_layers
from mm.nn.model import Model
from mm.nn.projected import MOST_ERROR, RANK, ProjectedLinear, basis_of
from mm.weights.location import Location
from mm.weights.naming import Shapes
from mm.weights.shards import Shard
from mm.weights.source import WeightSource

log = logging.getLogger(__name__)


def project(model: Model, weights: PredictorConfig, config: Config, download: bool) -> None:
    """Replace the layers on the meta device, if that is exact and saves memory.

    Args:
        model: The whole predictor.
        weights: Names its weights.
        config: Has its LoRA, and the adapters of its previews.
        download: Whether to fetch those to see what they change, so that all nodes decide alike.
    """
    if not ((forms := weights.forms()) and forms.projects):
        return
    layers = {
        name: layer
        for name, layer in linear_layers(model).items()
        if forms.is_adaln(name) and layer.in_features > 2 * RANK
    }
    if not layers or _needs_whole(forms, model, config.lora):
        return
    if config.preview and sampling_loras.may_change(config, forms.embedder, download):
        return
    if (files := published_files(weights, cached=True)) and not _has_basis(forms, files):
        return
    shapes = {
        name: tuple(weight.shape)
        for name, weight in model.get_submodule(forms.embedder).named_parameters(forms.embedder)
    }
    for name, layer in layers.items():
        model.set_submodule(name, ProjectedLinear(layer, partial(_read_basis, forms, shapes)))
    places = tuple(f"{block}." for block in model.named_blocks())
    inside = {name.removeprefix(p) for name in layers for p in places if name.startswith(p)}
    model.fp32_matrices = (*model.fp32_matrices, *sorted(inside))


def for_adapters(config: Config, updates: Iterable[Update], own: LoraConfig | None) -> Config:
    """The config of a model that samples with these updates, and with a run's `own` LoRA."""
    predictor = config.spec.predictor
    if not ((forms := predictor.forms()) and forms.projects):
        return config
    needs_whole = (own and _needs_whole(forms, predictor.build(), own)) or any(
        forms.makes_curve(name) or (magnitude and forms.is_adaln(name.removesuffix(".weight")))
        for name, magnitude in ((update.target[0].name, update.magnitude) for update in updates)
    )
    return config.with_values({forms.projection_key: False}) if needs_whole else config


def _needs_whole(forms: Forms, model: Model, lora: LoraConfig | None) -> bool:
    endings = tuple(f".{ending}" for ending in (lora and lora.target_modules) or ())
    is_dora = lora is not None and lora.type == "dora"
    return any(
        f".{name}".endswith(endings)
        for name in linear_layers(model)
        if forms.makes_curve(name) or (is_dora and forms.is_adaln(name))
    )


@lru_cache(4)  # A plan builds the model many times.
def _has_basis(forms: Forms, files: Location) -> bool:
    found = basis_of(forms.curve(files)) is not None
    if not found:
        log.info("%s, so its AdaLN weights are held whole.", _too_rough(str(files)))
    return found


def _read_basis(forms: Forms, shapes: Shapes, source: WeightSource) -> Tensor:
    tensors = {name: torch.empty(shape, device=HOST) for name, shape in shapes.items()}
    source.read({name: Shard.of(tensor) for name, tensor in tensors.items()})
    if (basis := basis_of(forms.curve_from(tensors))) is None:
        # Only training can have done this, since the published weights passed the same check.
        raise UserError(f"{_too_rough('this run')}. Set {forms.projection_key}=false.")
    return basis


def _too_rough(model: str) -> str:
    return f"{RANK} directions do not span the time embedding of {model} to within {MOST_ERROR:g}"
