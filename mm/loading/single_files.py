"""A part that is one file, or its authors' own folder: which model that is, and its settings."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from mm.common.errors import UserError
from mm.common.paths import user_path
from mm.common.text import read_json
from mm.config.registry import (
    AUDIO_AUTOENCODERS,
    AUTOENCODERS,
    IMAGE_ENCODERS,
    PREDICTORS,
    TEXT_ENCODERS,
)
from mm.config.sources import Tree
from mm.encoders.text.tokenizers import TokenizerSpec
from mm.families.base import PredictorConfig
from mm.loading.config import Config
from mm.loading.published import PublishedConfigs
from mm.weights.hub import MissingFile, OutOfReach
from mm.weights.location import Location
from mm.weights.naming import FileSpec, Probe, Settings
from mm.weights.part import WeightedConfig, published_name
from mm.weights.stored import StoredFile, open_stored

LOW_NOISE = "low_noise_from_pretrained"
VACE_MODULE = "vace_module"
# How files name their expert: `high_noise` or `HighNoise`, or else a bare `HIGH`.
_NOISE = r"(?<![a-z])(high|low)[_\- ]?noise"
_WORD = r"(?<![a-z])(high|low)(?![a-z])"
_REGISTRIES = {
    "predictor": PREDICTORS,
    "ae": AUTOENCODERS,
    "audio_ae": AUDIO_AUTOENCODERS,
    "text_encoder": TEXT_ENCODERS,
    "image_encoder": IMAGE_ENCODERS,
}


def _file_specs(section: str) -> dict[str, FileSpec]:
    """By model id, for the models that can be read from single files."""
    schemas = _REGISTRIES[section].items()
    return {model_id: schema.file_spec for model_id, schema in schemas if _has_files(schema)}


def _has_files(schema: type[WeightedConfig]) -> bool:
    return bool(schema.file_spec and schema.file_spec.identifying_keys)


def in_original_form(location: Location, files: PublishedConfigs) -> Location | None:
    """Where the authors' folder has its predictor, or its first expert. None for other folders."""
    specs = list(_file_specs("predictor").values())
    with suppress(MissingFile):
        if published := files.read(location, "config.json"):
            return (
                location if published_name(published) in (s.original_class for s in specs) else None
            )
    for folder in (spec.expert_folders[0] for spec in specs if spec.expert_folders):
        inside = Location(location.root, location.subfolder or folder)
        reachable = location.root not in files.unread
        if inside != location and (inside.file if reachable else inside.cached_file)("config.json"):
            return inside
    return None


def with_expert_files(given: Tree, files: PublishedConfigs) -> Tree:
    """The low-noise expert's place made absolute. Alone, it is the predictor's one file."""
    others = {key: value for key, value in given.items() if key != LOW_NOISE}
    if not given.get(LOW_NOISE) or given.get("from_pretrained", True) is None:
        return others
    low = Location.parse(given[LOW_NOISE], f"predictor.{LOW_NOISE}", files=True)
    if files.pipeline or "from_pretrained" in given:
        return others | {LOW_NOISE: low.root}
    if given.get("expert") != "low":
        raise UserError(
            f"predictor.{LOW_NOISE} needs the high-noise expert in predictor.from_pretrained, or "
            "predictor.expert=low to train without it."
        )
    return others | {"from_pretrained": low.root}


def with_vace_module(given: Tree, base: Location | None, base_is_file: bool) -> Tree:
    """A VACE module's place made absolute. Without a base, the model trains from scratch."""
    if not (given.get(VACE_MODULE) and base):
        return given
    module = Location.parse(given[VACE_MODULE], f"predictor.{VACE_MODULE}", files=True)
    if not (module.is_file and base_is_file):
        raise UserError(
            f"predictor.{VACE_MODULE} takes one file, and needs a file of Wan 2.1 T2V in "
            f"predictor.from_pretrained. {module if base_is_file else base} is not a file. "
            f"For a whole VACE model, set predictor.{VACE_MODULE}=null."
        )
    return given | {VACE_MODULE: module.root}


def _holdings(file: StoredFile, name: str) -> dict[str, Probe]:
    """The models of one kind that a file holds, the closest match first."""
    specs = _file_specs(name)
    ranked = sorted(specs, key=lambda key: -len(specs[key].identifying_keys))
    return {key: probe for key in ranked if (probe := specs[key].probe(file))}


class SingleFile(NamedTuple):
    name: str  # of the section
    key: str  # the same, with any index
    location: Location
    template: Location | None  # the pipeline's own part, which has a config.json
    files: PublishedConfigs

    def section(self, given: Tree, usual: str | None) -> Tree:
        """`given`, completed. `usual` is the model that the family has in this place."""
        if self.name not in _REGISTRIES:
            raise UserError(f"{self.key}.from_pretrained takes a folder or a hub id, not a file.")
        registry = _REGISTRIES[self.name]
        template = self._template_config()
        fitting = [key for key, kind in registry.items() if kind.recognises(template)]
        described = usual if usual in fitting else next(iter(fitting), None)
        # Files of different models lie side by side, and some fit each other's place by shape.
        stated = given.get("model_id") or described
        model_id = stated or usual
        probe = None
        # A plan should not wait for a download. The file is checked when it is fetched.
        if given.get(VACE_MODULE):
            model_id = "wan_vace"
            probe = self._wan_base(stated)
        elif not (model_id and self._can_wait(registry[model_id], template)):
            model_id, probe = self._recognise(stated, usual)
        schema = registry[model_id]
        file = self
        if template and not schema.recognises(template):  # nor does the pipeline's tokenizer fit
            file = self._replace(template=None)
            template = {}
        place = {"from_pretrained": self.location.root, "subfolder": self.location.subfolder}
        complete = file._predictor if self.name == "predictor" else file._encoder
        return complete(schema, probe, template, given | place) | {"model_id": model_id}

    @property
    def _stated_pipeline(self) -> bool:
        return bool(self.template) and "from_pretrained" in self.files.stated

    def _template_config(self) -> dict[str, Any]:
        """A preset describes its own pipeline, so that is not read even if it is cached."""
        with suppress(MissingFile):
            if self.template and self._stated_pipeline:
                return self.files.read(self.template, "config.json")
        return {}

    def _can_wait(self, schema: Any, template: Settings) -> bool:
        if self.location.is_local or not _has_files(schema):
            return False
        with suppress(UserError):
            replace(self.location, offline=True).weight_files()
            return False
        if self.name == "predictor":
            return bool(template or (self.template and not self._stated_pipeline))
        return bool(template) or len(schema.file_spec.sizes) == 1

    def _recognise(self, stated: str | None, expected: str | None) -> tuple[str, Probe]:
        file = open_stored(self.location.weight_files())
        found = _holdings(file, self.name)
        model_id = stated or (expected if expected in found else next(iter(found), None))
        if model_id in found:
            return model_id, found[model_id]
        held = {name: next(iter(_holdings(file, name)), None) for name in _REGISTRIES}
        what = " and ".join(f"{model} (for {name})" for name, model in held.items() if model)
        hint = ""
        if found and "." in self.key:
            hint = " Name each with its index: text_encoder.0 and text_encoder.1."
        elif stated == "wan_vace" and "wan" in found:
            hint = f" Give a whole VACE file, or add VACE's blocks with predictor.{VACE_MODULE}."
        raise UserError(
            f"{self.key}.from_pretrained: {self.location} holds {what or 'no model that mm knows'}"
            f", and {stated or self.name} is needed here.{hint}"
        )

    def _wan_base(self, stated: str | None) -> Probe:
        """The file of plain Wan that a VACE module is added to."""
        if stated not in (None, "wan_vace"):
            raise UserError(
                f"predictor.{VACE_MODULE} is not for {stated}. Start from a wan2.1-vace preset."
            )
        return self._recognise("wan", None)[1]

    def _predictor(self, schema: Any, probe: Probe | None, template: Settings, given: Tree) -> Tree:
        settings = schema.read_published(template) if template else {}
        if self.template and template:
            settings |= self.files.predictor_settings(schema, self.template, given)
        given = given | self._variant(schema, probe, settings | given)
        if not probe:
            return settings | given
        given = {key: given[key] for key in given if key not in schema.file_spec.form_keys}
        known = settings | given
        if template or ("model_id" in given and "predictor.model_id" not in self.files.stated):
            # What a pipeline or a preset leaves out has its default.
            defaults = {
                name: schema.model_fields[name].get_default(call_default_factory=True)
                for name in schema.non_diffusers_keys
            }
            known = {"model_id": schema.__name__, **defaults, **known}
        if not self.location.is_file:
            known = self.location.json("config.json") | known
        shown = schema.file_spec.read_settings(probe, known)
        settings |= self._agreed("predictor", shown, given)
        if template:
            settings |= schema.file_spec.in_place_of(str(self.template), settings)
        return settings

    def _variant(self, schema: Any, probe: Probe | None, known: Settings) -> Tree:
        """What the file's name and metadata tell, but for the keys that the user set."""
        path = Path(str(self.location))
        name = path.parent.name if path.name in self.location.weight_names else path.name
        told = schema.file_spec.read_variant(name, probe and probe.file)
        told = {key: told[key] for key in told if f"predictor.{key}" not in self.files.stated}
        for key in told.keys() & known.keys() & set(schema.file_spec.task_keys):
            if told[key] != known[key]:
                raise UserError(
                    f"{self.location} is marked as {told[key]}, and the preset or pipeline is for "
                    f"{known[key]}. Start from its own preset, or set predictor.{key}={known[key]} "
                    "to use it all the same."
                )
        return told

    def _agreed(self, key: str, shown: Settings, given: Settings) -> Tree:
        """What the file shows together with what is given, which must not contradict it."""
        both = {**shown, **given}
        for name in sorted(shown.keys() & given.keys()):
            if isinstance(shown[name], Mapping) and isinstance(given[name], Mapping):
                both[name] = self._agreed(f"{key}.{name}", shown[name], given[name])
            elif _spelt(given[name]) != _spelt(shown[name]):
                raise UserError(
                    f"{key}.{name}={given[name]}, but the weights at {self.location} have "
                    f"{shown[name]}. Remove the setting, or the preset that makes it."
                )
        return both

    def _encoder(self, schema: Any, probe: Probe | None, template: Settings, given: Tree) -> Tree:
        if given.get("config"):
            choices = [self._stated_config(given["config"])]
        else:
            shown = schema.file_spec.read_settings(probe, template) if probe else {}
            choices = [*filter(None, [shown, template]), *schema.file_spec.sizes]
        if not choices and self.template:
            try:
                choices = [self.template.json("config.json")]
            except OutOfReach as error:
                raise UserError(f"{error} Or set {self.key}.config to its config.json.") from None
        place = {key: given[key] for key in ("from_pretrained", "subfolder")}
        problem = f"The shapes in {self.location} do not tell its settings."
        for index, choice in enumerate(map(_without_history, choices)):
            try:
                if probe:
                    schema(model_id="", config=choice, **place).file_weights()
            except UserError as error:
                problem = problem if index else f"{error} It is not of a size that mm knows."
                continue
            settings = schema.read_published(choice) | given | {"config": choice}
            if self.name == "text_encoder" and given.get("tokenizer"):
                named = Location.parse_inside(str(given["tokenizer"]), f"{self.key}.tokenizer")
                settings["tokenizer"] = str(named)  # A run may be sampled from another folder.
            elif self.name == "text_encoder":
                settings["tokenizer"] = self._tokenizer(schema.tokenizer_spec, probe)
            return settings
        raise UserError(f"{problem} Set {self.key}.config to its config.json.")

    def _stated_config(self, value: Any) -> Settings:
        if isinstance(value, Mapping):
            return value
        path = user_path(str(value), f"{self.key}.config")
        return read_json(path / "config.json" if path.is_dir() else path)

    def _tokenizer(self, spec: TokenizerSpec, probe: Probe | None) -> str | None:
        """The pipeline's, or None for one that is at hand, which spares a preset the hub."""
        at_hand = probe and spec.is_at_hand(probe.file)
        if not self.template:
            if at_hand:
                return None
            raise UserError(
                f"{self.location} holds no tokenizer. {spec.advice(self.key)} Or start from a "
                "preset."
            )
        beside = str(self.template.subfolder).replace("text_encoder", "tokenizer")
        published = Location(self.template.root, beside)
        if not (probe and at_hand and self.location.is_local) or self._stated_pipeline:
            return str(published)
        # Stores are named by the tokenizer's files, so one that was downloaded stays in use.
        if not spec.packed_in(probe.file) and published.cached_file("tokenizer_config.json"):
            return str(published)
        return None


def _spelt(value: Any) -> str:
    """An override is still text."""
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_spelt, value))}]"
    return re.sub(r"\.0$", "", str(value).lower())


def _without_history(config: Settings) -> dict[str, Any]:
    """Who saved it, and in what precision, is no part of a model's identity."""
    history = re.compile(r"_(?!class_name).*|.*_version|(torch_)?dtype")
    return {key: value for key, value in config.items() if not history.fullmatch(key)}


def check_files(config: Config, predictor: PredictorConfig, stated: frozenset[str]) -> None:
    """Each expert that is needed has weights, and those that are here fit the settings."""
    for expert in predictor.experts():
        if expert.config.absence and (expert.chosen or config.preview):
            why = "" if expert.chosen else " Previews need both."
            raise UserError(expert.config.absence + why)
    for expert in predictor.experts():
        weights = expert.config
        if weights.absence or not weights.location:
            continue
        if weights.is_single_file and weights.is_cached():
            weights.fetch("predictor")
        if expert.name:
            _check_expert_name(weights.location, expert.name)
        elif hasattr(weights, "boundary_ratio") and "predictor.boundary_ratio" not in stated:
            _check_whole_model(weights.location)


def _named_experts(location: Location, pattern: str) -> list[str]:
    return re.findall(pattern, Path(str(location)).name.lower())


def _check_expert_name(location: Location, role: str) -> None:
    """The two experts have the same shapes, so only their names show that they are swapped."""
    named = _named_experts(location, _NOISE) or _named_experts(location, _WORD)
    if named and role not in named:
        raise UserError(
            f"{location} is named as the {named[0]}-noise expert, and is given as the {role}-noise "
            f"one. The high-noise one goes in predictor.from_pretrained and the low-noise one in "
            f"predictor.{LOW_NOISE}, or either alone with its predictor.expert. If the name is "
            "wrong, rename it."
        )


def _check_whole_model(location: Location) -> None:
    named = _named_experts(location, _NOISE)
    if len(set(named)) == 1:
        raise UserError(
            f"{location} is named as the {named[0]}-noise expert of two, and would be used alone "
            f"for all noise. Start from an A14B preset or pipeline with predictor.expert="
            f"{named[0]}, or set predictor.boundary_ratio=null to use it for all noise."
        )
