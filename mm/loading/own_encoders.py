"""Pretrained weights go with the kinds of autoencoder and encoder that they were trained on."""

from collections.abc import Iterator
from typing import Any

from mm.common.errors import UserError
from mm.common.runs import is_checkpoint, split_ema
from mm.config.sources import Tree
from mm.loading.config import Config
from mm.loading.published import PublishedConfigs
from mm.loading.sections import KINDS
from mm.weights.location import Location
from mm.weights.parents import read_parent
from mm.weights.part import WeightedConfig, published_name


def check_own_encoders(config: Config, tree: Tree, files: PublishedConfigs) -> None:
    """Refuse another family's part, whose sizes may well fit, unless the tree has its model_id."""
    predictor = config.spec.predictor
    if not predictor.from_pretrained:
        return
    for key, part, usual in _parts(config):
        if "model_id" in _section(tree, key):
            continue
        if original := _own_kind(config, key, part, usual, files):
            raise UserError(
                f"{key}: {part.location} holds a {part.model_id}, but the weights at "
                f"{predictor.location} were trained with a {original}. Give that, or set "
                f"{key}.model_id={part.model_id} to retrain them for this one."
            )


def _parts(config: Config) -> Iterator[tuple[str, WeightedConfig, str]]:
    """Each part's key, the part, and the model that the family has in its place."""
    spec = config.spec
    family = spec.predictor.family
    yield "ae", spec.ae, family.ae
    if spec.audio_ae:
        yield "audio_ae", spec.audio_ae, family.audio_ae
    if spec.image_encoder:
        yield "image_encoder", spec.image_encoder, family.image_encoder
    # Further text encoders are the user's addition, and replace none.
    pairs = zip(spec.text_encoders, spec.predictor.text_defaults(), strict=False)
    for index, (encoder, usual) in enumerate(pairs):
        key = f"text_encoder.{index}" if len(spec.text_encoders) > 1 else "text_encoder"
        yield key, encoder, usual["model_id"]


def _section(tree: Tree, key: str) -> Tree:
    name, _, index = key.partition(".")
    place = int(index or 0)
    section: Any = tree.get(name) or {}
    if isinstance(section, list):
        return (section[place] if place < len(section) else None) or {}
    for_all = {field: value for field, value in section.items() if not str(field).isdecimal()}
    return for_all | (section.get(str(place)) or {})


def _own_kind(
    config: Config, key: str, part: WeightedConfig, usual: str, files: PublishedConfigs
) -> str | None:
    """What the predictor was trained with in this part's place, if that is another kind."""
    predictor = config.spec.predictor
    source = str(predictor.from_pretrained)
    if is_checkpoint(split_ema(source)[0]):
        usual = _section(read_parent(source).config, key).get("model_id", usual)
    elif pipeline := _pipeline_of(config):
        if part.from_pretrained == pipeline:
            return None
        name, _, index = key.partition(".")
        folder = KINDS[name].subfolder + (f"_{int(index) + 1}" if int(index or 0) else "")
        if published := files.beside(Location(pipeline), f"{folder}/config.json"):
            return None if part.recognises(published) else published_name(published)
    return None if part.model_id == usual else usual


def _pipeline_of(config: Config) -> str | None:
    """The predictor's own pipeline, or else the one that stands in for it."""
    predictor = config.spec.predictor
    in_pipeline = (predictor.subfolder or "").startswith(predictor.family.component)
    return predictor.from_pretrained if in_pipeline else config.from_pretrained
