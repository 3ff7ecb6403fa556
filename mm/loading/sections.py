"""Every kind of part, and how one section of a config becomes a checked part."""

from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mm.common.errors import UnknownSetting, UserError, did_you_mean
from mm.common.runs import is_run, names_checkpoint
from mm.config.keys import dotted_keys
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
from mm.config.sources import Tree, merge
from mm.config.validation import validate
from mm.encoders.library import LibraryConfig
from mm.families.base import PredictorConfig
from mm.loading.config import Config
from mm.loading.published import PublishedConfigs, check_listed
from mm.loading.single_files import (
    SingleFile,
    in_original_form,
    with_expert_files,
    with_vace_module,
)
from mm.objectives.base import SCHEDULER_CONFIG, Objective
from mm.weights.carried import from_config_json
from mm.weights.location import PIPELINE_INDEX, Location
from mm.weights.part import PretrainedConfig, Surroundings, WeightedConfig, published_name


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
_ENCODERS = ("ae", "audio_ae", "text_encoder", "image_encoder")
PART_KEYS = [
    key
    for name, kind in KINDS.items()
    for schema in kind.registry.values()
    for key in dotted_keys(schema, f"{name}.")
]


def _conditioner(section: Any, index: int) -> Part:
    """One item of the `conditioner` section, checked by its plug-in's class."""
    if not isinstance(section, dict) or (name := section.get("model_id")) not in CONDITIONERS:
        raise UserError("conditioner needs a model_id of the form package.module:Class.")
    schema = CONDITIONERS.find(str(name), f"conditioner.{index}.model_id")
    return validate(schema, section, "conditioner")


class PartReader(NamedTuple):
    files: PublishedConfigs
    read_published: bool  # false for a stored config, whose sections are complete
    single_files: tuple[Location, ...] = ()  # all that the config names

    @property
    def pipeline(self) -> Location | None:
        return self.files.pipeline

    def read_all(self, config: Config, tree: Tree) -> PredictorConfig | None:
        """Fill in the config's parts. The predictor is first: it has the others' defaults."""
        reader = self._replace(single_files=_single_files(tree)) if self.read_published else self
        return reader._read_parts(config, tree)

    def _read_parts(self, config: Config, tree: Tree) -> PredictorConfig | None:
        config.predictor = self.part("predictor", tree.get("predictor"))
        predictor = config.predictor if isinstance(config.predictor, PredictorConfig) else None
        family = predictor and predictor.family
        config.ae = self.part("ae", tree.get("ae"), {"model_id": family.ae} if family else {})
        config.diffusion = self._objective(tree.get("diffusion"), predictor)
        usual = predictor.text_defaults() if predictor else [{}]
        text_encoders = [
            self.part("text_encoder", section, usual[min(index, len(usual) - 1)], index)
            for index, section in enumerate(_as_list(tree.get("text_encoder"), len(usual)))
        ]
        config.text_encoder = [part for part in text_encoders if part]
        if predictor and predictor.image_width:
            default = {"model_id": predictor.family.image_encoder}
            config.image_encoder = self.part("image_encoder", tree.get("image_encoder"), default)
        elif tree.get("image_encoder"):
            raise UserError("image_encoder is set, but the predictor takes no image states.")
        if family and family.audio_ae:
            default = {"model_id": family.audio_ae}
            config.audio_ae = self.part("audio_ae", tree.get("audio_ae"), default)
        elif tree.get("audio_ae"):
            raise UserError("audio_ae is set, but the predictor has no sound.")
        plugins = _as_list(tree["conditioner"], 1) if tree.get("conditioner") else []
        config.conditioner = [_conditioner(section, index) for index, section in enumerate(plugins)]
        return predictor

    def _objective(self, section: Any, predictor: PredictorConfig | None) -> Part | None:
        if not predictor:
            return self.part("diffusion", section)
        if not self.read_published:  # the authors' present defaults must not reach a stored run
            return self.part("diffusion", section, predictor.family.diffusion)
        defaults = predictor.diffusion_defaults(self.files.stated)
        if predictor.is_single_file:
            section = self._without_the_hub(section or {}, predictor)
        return self.part("diffusion", section, defaults)

    def _without_the_hub(self, section: Any, predictor: PredictorConfig) -> Any:
        """With single files, a preset should not need its pipeline for the scheduler alone."""
        stated = self.files.stated
        if not isinstance(section, dict) or "from_pretrained" in section:
            return section
        if self.pipeline and "from_pretrained" in stated:
            return section
        assert predictor.file_spec, "a single file was read by it"
        if (settings := predictor.file_spec.scheduler_settings(dict(predictor))) is None:
            if not self.pipeline:
                raise UserError(
                    f"{predictor.location} does not tell its noise schedule. Start from its "
                    "preset, or set diffusion.from_pretrained to its pipeline."
                )
            return section
        usual = predictor.family.diffusion["model_id"]
        follows = "diffusion.shift" in stated and "sample_shift" not in {**settings, **section}
        if section.get("model_id", usual) != usual or (follows and self.pipeline):
            return section
        return {"model_id": usual, "from_pretrained": None, **settings, **section}

    def part(
        self, name: str, section: Any, defaults: Mapping[str, Any] | None = None, index: int = 0
    ) -> PretrainedConfig | None:
        """Later wins: the family's `defaults`, the published config, the user's keys."""
        kind = KINDS[name]
        key = f"{name}.{index}" if index else name
        if section is not None and not isinstance(section, dict):
            raise UserError(f"{key} is a section. Set {key}.from_pretrained or {key}.model_id.")
        given = dict(section or {})
        defaults = defaults or {}
        for field in ("subfolder", "tokenizer"):  # they are used before the section is validated
            if isinstance(given.get(field), list | dict):
                raise UserError(f"{key}.{field} should be text.")
        complete = self._replace(read_published=False)
        if self.read_published and name == "predictor":
            given = with_expert_files(given, self.files)
            if names_checkpoint(given.get("from_pretrained")):
                return complete.part(name, given)
        model_id = given.get("model_id")
        if model_id is not None and str(model_id) not in kind.registry:
            raise UnknownSetting(
                f"{key}.model_id={model_id} is unknown.{did_you_mean(str(model_id), kind.registry)}"
                f" The choices are {kind.registry.choices}.",
                [f"{key}.model_id={model_id}"],
            )
        if model_id and not kind.registry[model_id].published_as and name in ("ae", "predictor"):
            given.setdefault("from_pretrained", None)  # it has no weights to take from a pipeline
        subfolder = f"{kind.subfolder}_{index + 1}" if index else kind.subfolder
        if name == "predictor":
            subfolder = self._predictor_folder(model_id)
        location = self._locate(key, given, subfolder)
        single = self._single_file(name, location)
        if self.read_published and name == "predictor":
            given = with_vace_module(given, location, bool(single))
        if single:
            usual = self.pipeline and Location(self.pipeline.root, subfolder)
            file = SingleFile(name, key, single, usual, self.files)
            given = file.section(given, defaults.get("model_id"))
            given |= self._companions(name, kind.registry[given["model_id"]], given)
            found = complete.part(name, given, defaults, index)
            if isinstance(found, LibraryConfig) and found.config:
                found.check_published(key, found.config)
            return found
        if self.read_published and given.get("config") and name in _ENCODERS:
            if not isinstance(given["config"], dict):
                raise UserError(f"{key}.config is for a single file, and {location} has its own.")
            del given["config"]  # a run's, from before its file was replaced by a folder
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
            if given.keys() - {"sparse_min_tokens", "sparsity"}:  # `fast` joins any model
                raise UserError(
                    f"{key} sets {', '.join(given)}, but needs from_pretrained or a model_id "
                    f"({', '.join(kind.registry)})."
                )
            return None
        schema = kind.registry[model_id]
        settings = {key: value for key, value in defaults.items() if key in schema.model_fields}
        if template and published and schema.recognises(published):
            settings |= schema.read_published(published)
            if location and issubclass(schema, PredictorConfig):
                settings |= from_config_json(location, published).predictor
            if issubclass(schema, Objective):
                settings |= schema.read_pipeline(partial(self.files.beside, template))
        settings |= given | {"model_id": model_id}
        if location:
            settings |= {"from_pretrained": location.root, "subfolder": location.subfolder}
        if template and published and issubclass(schema, PredictorConfig):
            settings |= self.files.predictor_settings(schema, template, given)
        if location and self.read_published:
            settings |= self._companions(name, schema, settings)
        part = validate(schema, settings, key, PART_KEYS)
        if published and location and isinstance(part, WeightedConfig):
            part.check_published(key, published)
            if isinstance(part, PredictorConfig) and location.subfolder == subfolder:
                part.check_pipeline(self.files.beside(location, PIPELINE_INDEX))
        return part

    def _companions(self, name: str, schema: type[Part], settings: Tree) -> Tree:
        if not (name in _ENCODERS and issubclass(schema, WeightedConfig)):
            return {}
        stated = bool(self.pipeline) and "from_pretrained" in self.files.stated
        pipeline = self.pipeline.root if self.pipeline else None
        around = Surroundings(pipeline, stated, self.single_files)
        return schema.companions(settings, around)

    def _single_file(self, name: str, location: Location | None) -> Location | None:
        if not (self.read_published and location):
            return None
        if location.is_file:
            return location
        # MiniMax H3's authors call their own folder transformer too. The hub is not asked.
        in_pipeline = str(location.subfolder).startswith(("transformer", "unet"))
        in_pipeline = in_pipeline and not location.is_local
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

    def _locate(self, key: str, given: Tree, subfolder: str) -> Location | None:
        if "from_pretrained" not in given:
            return self.pipeline and Location(
                self.pipeline.root, given.get("subfolder") or subfolder
            )
        if given["from_pretrained"] is None:
            return None
        if not self.read_published:
            return Location(str(given["from_pretrained"]), given.get("subfolder"))
        location = Location.parse(given["from_pretrained"], f"{key}.from_pretrained", files=True)
        if location.is_file:
            return location
        if "subfolder" in given:
            return Location(location.root, given["subfolder"])
        if location.is_local and not location.file(PIPELINE_INDEX):
            # A part of a pipeline is addressed through it: its tokenizer lies beside it.
            path = Path(location.root)
            if is_run(path):  # such as one of recipe=vae
                return Location(location.root, subfolder)
            if Location(pipeline := path.parent.as_posix()).file(PIPELINE_INDEX):
                return Location(pipeline, path.name)
            return location
        return Location(location.root, subfolder) if location.file(PIPELINE_INDEX) else location


def _single_files(tree: Tree) -> tuple[Location, ...]:
    """A place that is wrong is left out. Its own section says why."""
    found = []
    for name in ("predictor", *_ENCODERS):
        with suppress(UserError):
            for section in _as_list(tree.get(name), 1):
                if isinstance(section, dict) and isinstance(
                    section.get("from_pretrained"), str | Path
                ):
                    found.append(Location.parse(section["from_pretrained"], name, files=True))
    return tuple(dict.fromkeys(location for location in found if location.is_file))


def _as_list(section: Any, count: int) -> list[Any]:
    """At least `count` sections. Keys without an index apply to each."""
    if isinstance(section, dict) and section:
        section = merge([{} for _ in range(count)], section)
    items = section if isinstance(section, list) else [section or None]
    return items + [None] * (count - len(items))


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
