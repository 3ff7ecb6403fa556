"""`--config`: the files and the sampler that a model will be used with, and its exported file."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from mm import __version__
from mm.common.errors import UserError
from mm.common.files import rename
from mm.common.memo import digest_of
from mm.common.outputs import scratch_folder
from mm.common.runs import names_run
from mm.config.data import DataConfig
from mm.config.origins import flatten
from mm.config.schema import TrainConfig
from mm.config.sources import Source, Tree, combine, find_preset, merge, merge_sources
from mm.evaluation.candidates import find_run, is_student, teacher_of
from mm.evaluation.options import Options
from mm.evaluation.workspace import CACHE
from mm.export.run import without_few_steps, write_adapters
from mm.loading.config import Config
from mm.loading.exported import run_id
from mm.loading.lora import locate
from mm.loading.parent import PARTS
from mm.loading.sampling import FEW_STEP_KEYS, complete_sampling
from mm.loading.sampling_loras import KEYS, is_on_hub, split_source
from mm.loading.source import ModelSource
from mm.loading.trained import Trained
from mm.weights.carried import from_lora_metadata

log = logging.getLogger(__name__)

SIZE = ("frames", "height", "width", "fps")
_MACHINE = ("device", "memory_gb", "stream_blocks", "feed_forward_chunks", "tf32")
_SECTIONS = ("task", "missing_files", "stream_text_encoders", "sampling", "data", "train", *PARTS)
_WEIGHTS = ("from_pretrained", "subfolder", "low_noise_from_pretrained")


class Deployment:
    """Opens models as the config says. Without one, they open as `mm sample` opens them."""

    def __init__(self, options: Options) -> None:
        self._path = options.config
        self._overrides = list(options.overrides)
        if self._path and not self._path.is_file():
            self._path = find_preset(str(self._path))
            if not self._path:
                raise UserError(f"--config: {options.config} is neither a file nor a preset.")
        tree, self.stated = merge_sources([self._path] if self._path else [])
        if tree.get("recipe") == "distill":
            raise UserError(
                f"--config: {options.config} trains a student, so its weights are the teacher's. "
                "To judge on the student, give its run as the base, and leave out this config."
            )
        self._settings = _for_sampling(tree, self.stated)
        predictor = self._settings.get("predictor")
        self._weights = predictor.get("from_pretrained") if isinstance(predictor, dict) else None
        self._pipeline = tree.get("from_pretrained")
        names_pipeline = bool(self._pipeline and "from_pretrained" in self.stated)
        self._preset_family = None
        if self._pipeline and not names_pipeline:
            self._preset_family = flatten(tree).get("predictor.model_id", [None])[0]
        # A preset's pipeline stands behind the files that the config names.
        self._is_model = names_pipeline or bool(self._pipeline and self._weights)
        if not self._pipeline and names_run(self._weights):
            self._pipeline = self._weights
            self._is_model = True

    @property
    def names_weights(self) -> bool:
        """Whether the config's predictor takes the place of a base's."""
        return self._is_model or bool(self._weights)

    def base(self, name: str, ema: bool, before_training: bool, task: Tree) -> ModelSource:
        """A model that adapters go on. `task` has the conditions that those trained with."""
        if names_run(self._pipeline) and self._weights and not names_run(self._weights):
            # A file does not tell all of its architecture, which the run knows.
            name, ema, before_training = str(self._pipeline), False, False
        elif self._is_model:
            assert self._path
            whole: Tree = {"data": {"path": None}}
            if names_run(self._pipeline):
                whole["from_pretrained"] = self._pipeline
            source = ModelSource.starting_point([task, self._path, whole], self._overrides)
            if "predictor.expert" in self.stated:  # It says what trains.
                stated = source.config.stated_keys() - {"predictor.expert"}
                source = replace(
                    source, config=source.config.with_values({"predictor.expert": None})
                )
                source.config.record_stated(stated)
            return source
        settings = merge(task, self._settings)
        if before_training:
            run = find_run(name)
            if self._preset_family:
                settings = merge(_without_turbo(run), settings)
            source = self._completed(_origin(run, [settings, *self._overrides]))
        else:
            source = self._open(name, ema, settings)
            source = replace(source, run=None) if self._weights else source
        if self._preset_family not in (None, family := source.config.spec.predictor.model_id):
            raise UserError(
                f"--config: {self._path} has the sampler of a {self._preset_family} model, and "
                f"this is a {family} model."
            )
        return source

    def whole(self, name: str, ema: bool) -> ModelSource:
        """A model that is judged. It keeps its own predictor."""
        settings = dict(self._settings)
        if isinstance(predictor := settings.get("predictor"), dict):
            kept = ("dtype", "quantize")
            settings["predictor"] = {key: predictor[key] for key in kept if key in predictor}
        return self._open(name, ema, settings)

    def as_trained(self, run: Trained, before_training: bool) -> ModelSource:
        """A run, or what it started from, with no turbo adapter. Only the device's keys apply."""
        train = merge(self._settings, combine(self._overrides)).get("train") or {}
        settings: Tree = {"train": {key: train[key] for key in _MACHINE if key in train}}
        if not before_training:
            source = ModelSource.of(run.folder, run.manifest, [settings], run.ema)
        elif teacher := teacher_of(run):
            source = ModelSource.find(teacher, [settings])
        else:
            source = _origin(run, [settings])
        if not source.config.sampling.loras:
            return source
        plain = dict.fromkeys(("sampling.upscaler", "sampling.refine_loras"))
        config = without_few_steps(replace(source, run=run)).config
        return replace(source, config=config.with_values(plain | {"sampling.loras": []}))

    def _open(self, name: str, ema: bool, settings: Tree) -> ModelSource:
        sources: list[Source] = [settings, *self._overrides]
        if not names_run(name):
            return self._completed(ModelSource.find(name, sources, ema))
        run = find_run(name, ema)
        return self._completed(ModelSource.of(run.folder, run.manifest, sources, run.ema))

    def _completed(self, source: ModelSource) -> ModelSource:
        """The config's sampler takes the place of all that a run says about its own."""
        if not self._path:
            return source
        source.config.require_files()
        if not (run := source.run):
            return source
        complete_sampling(source.config, source.config.stated_keys())
        if "sampling.loras" in self.stated:  # So a student's LoRA brings its steps.
            run = replace(run, manifest=run.manifest.model_copy(update={"stated": None}))
        return replace(source, run=run)


def _origin(run: Trained, settings: Sequence[Source]) -> ModelSource:
    """What a run started from, with the run's other parts and its sampler."""
    if run.lora:
        return ModelSource.of(run.folder, run.manifest, settings, ema=False).without_adapter()
    start = {"predictor": run.predictor.model_dump(mode="json", include=set(_WEIGHTS))}
    source = ModelSource.of(run.folder, run.manifest, [start, *settings], ema=False)
    return replace(source, run=None)


def _without_turbo(run: Trained) -> Tree:
    """Settings that undo a run's `sampling.loras`, with the steps and the stage that they need."""
    saved = run.manifest.config
    if is_student(run) or not (saved.get("sampling") or {}).get("loras"):
        return {}
    return {
        "diffusion": dict.fromkeys(FEW_STEP_KEYS & saved["diffusion"].keys()),
        "sampling": {"loras": [], "upscaler": None, "refine_loras": None},
    }


def with_sampler_of(source: ModelSource, other: Config) -> ModelSource:
    """With the other's steps, guidance, schedule and `sampling` section."""
    diffusion = other.spec.diffusion
    if type(diffusion) is not type(source.config.spec.diffusion):
        return source
    keys = (key for key in type(diffusion).model_fields if key.startswith("sample"))
    values = {f"diffusion.{key}": getattr(diffusion, key) for key in keys}
    return replace(source, config=source.config.with_values(values | {"sampling": other.sampling}))


def _for_sampling(tree: Tree, stated: Collection[str]) -> Tree:
    """Without training's keys, and with only the sampler of a preset. Unknown keys stay."""

    def is_kept(section: str, key: str, value: Any) -> bool:
        if f"{section}.{key}" not in stated:
            return section == "sampling" or (section == "diffusion" and key.startswith("sample"))
        if section == "data":
            return _is_among(key, SIZE, DataConfig) or (
                key == "buckets" and isinstance(value, list)
            )
        if section == "train":
            return _is_among(key, ("precision", *_MACHINE), TrainConfig)
        return key != "expert" and not (key in _WEIGHTS and value is None)

    settings = {}
    for name, section in tree.items():
        if not _is_among(name, _SECTIONS, Config):
            continue
        if isinstance(section, dict) and name in _SECTIONS:
            if kept := {key: value for key, value in section.items() if is_kept(name, key, value)}:
                settings[name] = kept
        elif section is not None and any(key.partition(".")[0] == name for key in stated):
            settings[name] = section
    return settings


def _is_among(key: str, wanted: Collection[str], schema: type[BaseModel]) -> bool:
    """A key that the schema lacks counts too, so that loading refuses it."""
    return key in wanted or key not in schema.model_fields


def without_judged(
    source: ModelSource, runs: Collection[Trained], files: Collection[str]
) -> ModelSource:
    """Without any of its `sampling.loras` that is judged itself, or comes from a judged run."""
    identities = set(map(run_id, runs))
    paths = {Path(file).resolve() for file in files}

    def is_judged(entry: str, key: str) -> bool:
        name, expert, _ = split_source(entry, key)
        if names_run(name):
            return run_id(find_run(name)) in identities
        if is_on_hub(name):
            return False
        found = locate.find(name, expert, key, log.debug).values()
        carried = (from_lora_metadata(path, locate.metadata_of(path)) for path in found)
        return Path(name).resolve() in paths or any(entry.run in identities for entry in carried)

    values = {}
    for key in KEYS:
        entries = getattr(source.config.sampling, key.partition(".")[2]) or []
        if judged := [entry for entry in entries if is_judged(entry, key)]:
            log.info("%s: each judged adapter takes the place of %s.", key, ", ".join(judged))
            values[key] = [entry for entry in entries if entry not in judged]
    return replace(source, config=source.config.with_values(values)) if values else source


def exported(run: Trained, output: Path) -> Path:
    """A folder with the file that `mm export` makes of this checkpoint, or one for each expert."""
    key = digest_of(run.manifest.model_dump(mode="json"), run.ema, __version__)
    folder = output / CACHE / f"step-{run.manifest.step:06d}-{key[:32]}"
    if not any(folder.glob("*.safetensors")):
        source = ModelSource.of(run.folder, run.manifest, (), run.ema)
        # ComfyUI cannot attend sparsely, so such a run is exported for mm.
        comfyui = not source.config.spec.predictor.sparsity
        with scratch_folder(folder.parent, "--output") as scratch:
            write_adapters(source, scratch, comfyui, run.manifest.step)
            with suppress(OSError):  # Another process has written the same.
                rename(scratch, folder)
    return folder.absolute()
