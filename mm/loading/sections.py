"""Every kind of part, and how one section of a config becomes a checked part."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mm.common.errors import UserError, did_you_mean
from mm.common.runs import is_run, names_checkpoint
from mm.config.registry import (
    AUDIO_AUTOENCODERS,
    AUTOENCODERS,
    CONDITIONERS,
    IMAGE_ENCODERS,
    OBJECTIVES,
    PREDICTORS,
    TEXT_ENCODERS,
    Registry,
)
from mm.config.schema import Part
from mm.config.sources import Tree
from mm.config.validation import keys_of, validate
from mm.encoders.library import LibraryConfig
from mm.families.base import PredictorConfig
from mm.loading.published import PublishedConfigs, check_listed
from mm.loading.single_files import SingleFile, in_original_form, with_expert_files
from mm.objectives.base import SCHEDULER_CONFIG, Objective
from mm.weights.location import PIPELINE_INDEX, Location
from mm.weights.part import PretrainedConfig, WeightedConfig, published_name


class _Kind(NamedTuple):
    registry: Registry
    subfolder: str  # in a diffusers pipeline
    config_file: str = "config.json"


KINDS = {
    "predictor": _Kind(PREDICTORS, "transformer"),
    "ae": _Kind(AUTOENCODERS, "vae"),
    "audio_ae": _Kind(AUDIO_AUTOENCODERS, "audio_vae"),
    "text_encoder": _Kind(TEXT_ENCODERS, "text_encoder"),
    "image_encoder": _Kind(IMAGE_ENCODERS, "image_encoder"),
    "diffusion": _Kind(OBJECTIVES, "scheduler", SCHEDULER_CONFIG),
    "conditioner": _Kind(CONDITIONERS, ""),
}
PART_KEYS = [
    key
    for name, kind in KINDS.items()
    for schema in kind.registry.values()
    for key in keys_of(schema, f"{name}.")
]


def conditioner(section: Any, index: int) -> Part:
    """One item of the `conditioner` section, checked by its plug-in's class."""
    if not isinstance(section, dict) or (name := section.get("model_id")) not in CONDITIONERS:
        raise UserError("conditioner needs a model_id of the form package.module:Class.")
    schema = CONDITIONERS.find(str(name), f"conditioner.{index}.model_id")
    return validate(schema, section, "conditioner")


class PartReader(NamedTuple):
    files: PublishedConfigs
    read_published: bool

    @property
    def pipeline(self) -> Location | None:
        return self.files.pipeline

    def part(
        self, name: str, section: Any, defaults: Mapping[str, Any] | None = None, index: int = 0
    ) -> PretrainedConfig | None:
        """Later wins: the family's `defaults`, the published config, the user's keys."""
        kind, key = KINDS[name], f"{name}.{index}" if index else name
        if section is not None and not isinstance(section, dict):
            raise UserError(f"{key} is a section. Set {key}.from_pretrained or {key}.model_id.")
        own, defaults = dict(section or {}), defaults or {}
        for field in ("subfolder", "tokenizer"):  # they are used before the section is validated
            if isinstance(own.get(field), list | dict):
                raise UserError(f"{key}.{field} should be text.")
        complete = self._replace(read_published=False)
        if self.read_published and name == "predictor":
            own = with_expert_files(own, self.files)
            if names_checkpoint(own.get("from_pretrained")):
                return complete.part(name, own)
        model_id = own.get("model_id")
        if model_id is not None and str(model_id) not in kind.registry:
            raise UserError(
                f"{key}.model_id={model_id} is unknown.{did_you_mean(str(model_id), kind.registry)}"
                f" The choices are {kind.registry.choices}."
            )
        if model_id and not kind.registry[model_id].published_as and name in ("ae", "predictor"):
            own.setdefault("from_pretrained", None)  # it has no weights to take from a pipeline
        subfolder = f"{kind.subfolder}_{index + 1}" if index else kind.subfolder
        if name == "predictor":
            subfolder = self._predictor_folder(model_id)
        location = self._locate(key, own, subfolder)
        if single := self._single_file(name, location):
            usual = self.pipeline and Location(self.pipeline.root, subfolder)
            file = SingleFile(name, key, single, usual, self.files)
            own = file.section(own, defaults.get("model_id"))
            found = complete.part(name, own, defaults, index)
            if isinstance(found, LibraryConfig) and found.config:
                found.check_published(key, found.config)
            return found
        if self.read_published and own.get("config") and name in ("ae", "text_encoder"):
            if not isinstance(own["config"], dict):
                raise UserError(f"{key}.config is for a single file, and {location} has its own.")
            del own["config"]  # a run's, from before its file was replaced by a folder
        # With from_pretrained=null, a part keeps the pipeline's architecture but not its weights.
        template = location
        if not location and not model_id and self.pipeline:
            template = Location(self.pipeline.root, subfolder)
        published = {}
        if template and self.read_published:
            if template.subfolder == subfolder and name != "diffusion":
                check_listed(key, template)
            read = self.files.read if model_id else Location.json
            published = read(template, kind.config_file)
            model_id = model_id or _recognise(key, kind, template, published, defaults)
        model_id = model_id or defaults.get("model_id")
        if model_id is None:
            if own.keys() - {"sparse_min_tokens", "sparsity"}:  # `fast` joins any model
                raise UserError(
                    f"{key} sets {', '.join(own)}, but needs from_pretrained or a model_id "
                    f"({', '.join(kind.registry)})."
                )
            return None
        schema = kind.registry[model_id]
        settings = {key: value for key, value in defaults.items() if key in schema.model_fields}
        if template and published and schema.recognises(published):
            settings |= schema.read_published(published)
            if location and issubclass(schema, PredictorConfig):
                settings |= schema.read_sparse_entry(published)
            if issubclass(schema, Objective):
                settings |= schema.read_pipeline(partial(self.files.beside, template))
        settings |= own | {"model_id": model_id}
        if location:
            settings |= {"from_pretrained": location.root, "subfolder": location.subfolder}
        if template and published and issubclass(schema, PredictorConfig):
            settings |= self.files.predictor_settings(schema, template, own)
        part = validate(schema, settings, key, PART_KEYS)
        if published and location and isinstance(part, WeightedConfig):
            part.check_published(key, published)
            if isinstance(part, PredictorConfig) and location.subfolder == subfolder:
                part.check_pipeline(self.files.beside(location, PIPELINE_INDEX))
        return part

    def _single_file(self, name: str, location: Location | None) -> Location | None:
        if not (self.read_published and location):
            return None
        if location.is_file:
            return location
        in_pipeline = str(location.subfolder).startswith(("transformer", "unet"))
        return (
            None if name != "predictor" or in_pipeline else in_original_form(location, self.files)
        )

    def _predictor_folder(self, model_id: str | None) -> str:
        if model_id:
            return PREDICTORS[model_id].family.component
        index = self.pipeline.json(PIPELINE_INDEX) if self.pipeline else {}
        folders = (schema.family.component for schema in PREDICTORS.values())
        listed = (folder for folder in folders if any((index.get(folder) or ())[:2]))
        return next(listed, KINDS["predictor"].subfolder)

    def _locate(self, key: str, own: Tree, subfolder: str) -> Location | None:
        if "from_pretrained" not in own:
            return self.pipeline and Location(self.pipeline.root, own.get("subfolder") or subfolder)
        if own["from_pretrained"] is None:
            return None
        if not self.read_published:
            return Location(str(own["from_pretrained"]), own.get("subfolder"))
        location = Location.parse(own["from_pretrained"], f"{key}.from_pretrained", files=True)
        if location.is_file:
            return location
        if "subfolder" in own:
            return Location(location.root, own["subfolder"])
        if location.is_local and not location.file(PIPELINE_INDEX):
            # A part of a pipeline is addressed through it: its tokenizer lies beside it.
            path = Path(location.root)
            if is_run(path):  # such as one of recipe=vae
                return Location(location.root, subfolder)
            if Location(str(path.parent)).file(PIPELINE_INDEX):
                return Location(str(path.parent), path.name)
            return location
        return Location(location.root, subfolder) if location.file(PIPELINE_INDEX) else location


def _recognise(
    key: str,
    kind: _Kind,
    location: Location,
    published: dict[str, Any],
    defaults: Mapping[str, Any],
) -> str:
    """Two kinds of part may use one class: a predictor's folder tells, or else the family."""

    def is_usual(name: str) -> bool:
        if issubclass(schema := kind.registry[name], PredictorConfig):
            return schema.family.component == location.subfolder
        return name == defaults.get("model_id")

    for model_id in sorted(kind.registry, key=is_usual, reverse=True):
        if kind.registry[model_id].recognises(published):
            return model_id
    raise UserError(
        f"{key}: {location} holds a {published_name(published)}, which is not supported here. "
        f"The choices for {key}.model_id are {', '.join(kind.registry)}."
    )
