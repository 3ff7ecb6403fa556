"""A published model's config files, read alike from a folder and from the hub."""

import logging
from dataclasses import dataclass, field
from typing import Any

from mm.common.errors import UserError
from mm.common.text import read_json
from mm.config.sources import Tree
from mm.families.base import PredictorConfig
from mm.weights.hub import MissingFile
from mm.weights.location import PIPELINE_INDEX, Location

log = logging.getLogger(__name__)

# Between the experts of the text-to-video and the image-to-video A14B, which each have a preset.
_PUBLISHED_BOUNDARIES = (0.875, 0.9)


@dataclass
class PublishedConfigs:
    pipeline: Location | None
    stated: frozenset[str]  # the keys that the user set, and not a preset
    unread: dict[str, UserError] = field(default_factory=dict)  # why a hub id was not served

    def read(self, location: Location, name: str) -> dict[str, Any]:
        """Empty if the hub does not serve it: a config that describes its model loads offline.

        A preset describes its own hub id, which is therefore not asked. Either is checked again
        when the weights are fetched.
        """
        if location.is_local:
            return location.json(name)
        if cached := location.cached_file(name):
            return read_json(cached)
        in_pipeline = self.pipeline and self.pipeline.root == location.root
        if location.root in self.unread or (in_pipeline and "from_pretrained" not in self.stated):
            return {}
        try:
            return location.json(name)
        except MissingFile:
            raise
        except UserError as error:
            self.unread[location.root] = error
            return {}

    def beside(self, part: Location, path: str) -> dict[str, Any]:
        """Another file of a part's pipeline, or nothing."""
        try:
            return self.read(Location(part.root), path)
        except MissingFile:
            return {}

    def warn_of_unread(self) -> None:
        for error in self.unread.values():
            log.warning("%s Going by the config alone until weights are needed.", error)

    def check_index(self) -> None:
        try:
            if self.pipeline:
                self.read(self.pipeline, PIPELINE_INDEX)
        except MissingFile:
            raise UserError(
                f"from_pretrained: {self.pipeline} has no {PIPELINE_INDEX}, so it is not a "
                "diffusers pipeline. Wan publishes those under names that end in -Diffusers; "
                "mm export makes one from a run. The authors' own folder goes in "
                "predictor.from_pretrained."
            ) from None

    def predictor_settings(
        self, schema: type[PredictorConfig], place: Location, section: Tree
    ) -> Tree:
        """What only the whole pipeline tells. It overrules a preset, but not the user."""
        second = place.subfolder == f"{schema.family.component}_2"
        if second and "predictor.boundary_ratio" not in self.stated:
            raise UserError(
                f"{place} is the low-noise expert of two, and would be used alone for all noise. "
                "Give the whole pipeline and predictor.expert=low, or set "
                "predictor.boundary_ratio=null to use it for all noise."
            )
        if place.subfolder != schema.family.component:
            return {}
        settings = {}
        preset = "model_id" in section and "predictor.model_id" not in self.stated
        for name, value in schema.read_pipeline(lambda path: self.beside(place, path)).items():
            key = f"predictor.{name}"
            said = section.get(name, schema.model_fields[name].default)
            differs = str(said).lower() != str(value).lower()  # an override is still text
            if key not in self.stated:
                settings[name] = value
            if differs and key in self.stated:
                log.warning("%s=%s overrules %s, which has %s.", key, said, place.root, value)
            elif differs and preset:
                if name == "boundary_ratio" and (not said or value in _PUBLISHED_BOUNDARIES):
                    raise UserError(
                        f"{place.root} has {key}={value}, and the preset {said}, so the preset's "
                        "noise schedule is for another model. Start from the preset of these "
                        f"weights, or set {key}={value} to keep that schedule."
                    )
                log.info("%s has %s=%s, in place of the preset's %s.", place.root, key, value, said)
        return settings


def check_listed(key: str, part: Location) -> None:
    """Offline, only the pipeline's index tells an absent part from one that is not cached."""
    if not part.subfolder or part.cached_file("config.json"):
        return
    index = Location(part.root).cached_file(PIPELINE_INDEX)
    if index and not any((read_json(index).get(part.subfolder) or ())[:2]):
        raise UserError(f"{key}: {part.root} has no {part.subfolder}. Set {key}.from_pretrained.")
