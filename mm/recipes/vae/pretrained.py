"""What a VAE takes from `vae.from_pretrained`: its architecture and its first weights."""

from pathlib import Path

import torch

from mm.common.errors import UserError
from mm.common.runs import is_run
from mm.config.registry import TRAINABLE_VAES
from mm.config.validation import validate_arguments
from mm.device.cpu import HOST
from mm.encoders.autoencoders.trainable import Architecture, TrainedVae, copy_matching
from mm.loading.recipe_sections import VaeConfig
from mm.weights.location import PIPELINE_INDEX, Location
from mm.weights.part import load_frozen, published_name


def source_of(config: VaeConfig) -> Location | None:
    """A VAE's own folder, or the one in a pipeline or a run."""
    if not config.from_pretrained:
        return None
    place = Location.parse(config.from_pretrained, "vae.from_pretrained")
    has_parts = (place.is_local and is_run(Path(place.root))) or place.file(PIPELINE_INDEX)
    return Location(place.root, "vae") if has_parts else place


def complete_architecture(config: VaeConfig, read_published: bool) -> Architecture:
    """Fill in the settings that the user left out, from the source or else the defaults."""
    inherited = {}
    if read_published and (source := source_of(config)):
        config.from_pretrained = source.root
        config.model_id = config.model_id or _recognise(source)  # type: ignore[assignment]
        if config.model_id == _recognise(source):
            inherited = source.json("config.json")
    config.model_id = config.model_id or "wan_vae"
    architecture = TRAINABLE_VAES[config.model_id]()
    known = architecture.kind._get_init_keys(architecture.kind) - set(architecture.statistics)
    given = validate_arguments(architecture.kind, config.architecture, "vae.architecture")
    config.architecture = {
        key: list(value) if isinstance(value, tuple) else value
        for key, value in {**architecture.defaults, **inherited, **given}.items()
        if key in known
    }
    return architecture


def copy_weights(model: TrainedVae, source: Location) -> list[str]:
    """Start from another VAE, and return the names of the weights that were copied."""
    kind = TRAINABLE_VAES[_recognise(source)]().kind
    published = load_frozen(kind, source.weight_files()[0].parent, torch.float32, HOST)
    if kind is model.architecture.kind:
        return model.architecture.warm_start(model.vae, published)
    return copy_matching(model.vae, published.state_dict())


def _recognise(source: Location) -> str:
    name = published_name(source.json("config.json"))
    for model_id, architecture in TRAINABLE_VAES.items():
        if architecture.published_as == name:
            return model_id
    raise UserError(f"vae.from_pretrained: {source} holds a {name}, not a Wan or KL autoencoder.")
