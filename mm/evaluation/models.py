"""The models that are compared: what each name means, and how it reads the data."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.runs import names_run, split_ema
from mm.common.triggers import has_trigger_word, with_other_trigger, with_trigger_word
from mm.config.conditions import Kinds
from mm.config.data import DataConfig
from mm.config.datasets import FOLDER_KEYS
from mm.config.schema import ValidationConfig
from mm.config.sources import Tree
from mm.config.validation import validate
from mm.evaluation.options import MAX_MODELS, Options
from mm.loading.config import Config
from mm.loading.exported import carried_by
from mm.loading.parent import PARTS
from mm.loading.sampling_loras import split_source
from mm.loading.source import ModelSource
from mm.loading.trained import Trained
from mm.sampling.pipeline import Pipeline
from mm.sampling.request import Request
from mm.weights.checkpoint import Manifest

_SIZE = ("frames", "height", "width", "fps")
_CAPTIONS = ("trigger", "trigger_anywhere", "default_caption", "caption_lines", "spans", "window")
_LOSS_MASKS = ("use_loss_masks", "masklabel")
_OF_ITS_FILES = ("path_column", "caption_column", "media_root", "encoding")


class Candidate(NamedTuple):
    name: str
    model: str
    loras: tuple[str, ...]
    steps: int | None
    guidance: float | None
    is_lora: bool = False


def candidates(names: Sequence[str], options: Options) -> list[Candidate]:
    """A LoRA's `model` is the last whole one before it."""
    if not 0 < len(names) <= MAX_MODELS:
        raise UserError(f"mm eval takes 1 to {MAX_MODELS} models, and got {len(names)}.")
    found, base = [], None
    for name in names:
        if not (lora := _is_lora(name)):
            base = name
        if base is None:
            raise UserError(f"{name} is taken for a LoRA. Give its base model before it.")
        loras = (*options.lora, name) if lora else tuple(options.lora)
        found.append(Candidate(name, base, loras, options.steps, options.guidance, lora))
    return found


def _is_lora(name: str) -> bool:
    path, *_ = split_source(name)
    if path != name or path.lower().endswith(".safetensors"):  # only a LoRA takes :STRENGTH or @
        return True
    folder = Path(path)
    return not any(folder.glob("*model_index.json")) and any(folder.glob("*.safetensors"))


@dataclass
class Model:
    candidate: Candidate
    options: Options
    pipeline: Pipeline
    source: ModelSource
    config: Config  # the pipeline's, with the data and validation sections of training

    @property
    def run(self) -> Trained | None:
        return self.source.run

    @property
    def name(self) -> str:
        return self.candidate.name

    @property
    def trained_with(self) -> Tree:
        return self.run.manifest.config if self.run else {}

    @property
    def data(self) -> list[DataConfig]:
        """What it trained on, if that is known."""
        return [validate(DataConfig, self.trained_with["data"], "data")] if self.run else []

    def given_kinds(self, files: Collection[str]) -> Kinds:
        """What it cannot do without, and those of a clip's kinds of file that it follows."""
        conditioning = self.config.spec.conditioning
        usable = conditioning.followed & conditioning.columns.union(self.config.file_kinds)
        kinds = conditioning.required | usable.intersection(files)
        return kinds | {"first_frame"} if self.config.task == "i2v" else kinds

    def with_own_trigger(self, caption: str, other: str | None) -> str:
        """A caption that was read with the other trigger, as this model would have read it."""
        trigger = (self.config.data.trigger or "").strip()
        other = (other or "").strip()
        if not trigger or trigger == other:
            return caption
        if other and not caption.startswith(f"{other} ") and has_trigger_word(caption, other):
            return with_other_trigger(caption, other, trigger)  # It stood for a placeholder.
        return with_trigger_word(caption.removeprefix(f"{other} "), trigger)

    def request(self, given: Mapping[str, Any], seed: int) -> Request:
        steps, guidance = self.candidate.steps, self.candidate.guidance
        negative = self.options.negative_prompt
        step_cache = self.options.step_cache
        return self.pipeline.request(
            negative, given, [None] * 3, None, steps, guidance, seed, step_cache, as_baseline=True
        )

    def identity(self) -> str:
        """All that decides its videos, bar the request. It reads each weight file once."""
        tree, run = self.pipeline.config.as_tree(), self.run
        parts = self.config.spec.weighted_parts.items()
        weights = {k: p.weights_digest() for k, p in parts if not (run and "predictor" in k)}
        weights |= self.source.base_digests()
        return digest_of(
            [tree[key] for key in ("task", "lora", "sampling", *PARTS)],
            [tree["train"][key] for key in ("precision", "seed")],
            weights,
            run and [run.manifest.files, run.manifest.weights, run.ema, self.source.adapted],
            [lora.digest() for lora in self.pipeline.loras],
            self.pipeline.stage_loras.digests(),
            self.pipeline.stages.digest(),
        )


@contextmanager
def about(name: str) -> Iterator[None]:
    """So that an error says which of the models it is about."""
    try:
        yield
    except UserError as error:
        raise error if name in str(error) else UserError(f"{name}: {error}") from None


def open_models(chosen: Sequence[Candidate], options: Options) -> list[Model]:
    """No weights load yet. A published model follows the first run's data settings."""
    any_run = any(names_run(candidate.model) for candidate in chosen)
    sources, base = list[ModelSource](), None
    for candidate in chosen:
        if candidate.is_lora and base:
            sources.append(base)
            continue
        folder, ema = split_ema(candidate.model)
        ema |= options.ema and (names_run(candidate.model) or not any_run)
        with about(candidate.name):
            source = ModelSource.find(folder if ema else candidate.model, options.overrides, ema)
        sources.append(source)
        base = _base_for_loras(source, base)
    lead = next((source for source in sources if source.run), None)
    models: list[Model] = []
    for candidate, source in zip(chosen, sources, strict=True):
        run = (source if source.run or not lead else lead).run
        alike = bool(lead and _family(lead) == _family(source))
        if lead and alike and not source.run:
            source = _at_size_of(lead, source)
        with about(candidate.name):
            pipeline = Pipeline(
                source, candidate.loras, None, models[0].pipeline if models else None
            )
            config = _with_data(
                pipeline.config,
                run.manifest if run else None,
                bool(source.run) or alike,
                options,
            )
            triggers = _triggers_in_files(candidate, source, pipeline)
        if triggers and "data.trigger" not in source.config.stated_keys():
            config = config.with_values({"data.trigger": triggers[0]})
        models.append(Model(candidate, options, pipeline, source, config))
    return models


def _triggers_in_files(candidate: Candidate, source: ModelSource, pipeline: Pipeline) -> list[str]:
    """Those of an export. A file that names none gets that of the run it is compared with."""
    if candidate.is_lora:
        return [trigger for entry in pipeline.loras[-1].metadata for trigger in entry.triggers]
    return [] if source.run else list(carried_by(source.config.spec.predictor).triggers)


def _base_for_loras(source: ModelSource, before: ModelSource | None) -> ModelSource:
    """A LoRA stands in for a LoRA run's own adapter, so that the run's export equals the run."""
    if not (source.run and source.run.lora):
        return source
    if before and source.run.manifest.config.get("distill"):  # its few steps suit no other LoRA
        return before
    return source.without_adapter()


def _family(source: ModelSource) -> list[object]:
    spec = source.config.spec
    return [spec.predictor.model_id, spec.ae.model_id, spec.multiples]


def _at_size_of(lead: ModelSource, source: ModelSource) -> ModelSource:
    """So that a base and its fine-tune make videos of one size."""
    size = {f"data.{key}": getattr(lead.config.data, key) for key in _SIZE}
    config = source.config.with_values(size)
    config.record_stated(source.config.stated_keys())  # the size is not the user's own
    return replace(source, config=config)


def _with_data(config: Config, manifest: Manifest | None, sized: bool, options: Options) -> Config:
    """The user's own keys, over those that the run trained with."""
    path = options.data.absolute()
    stated = config.stated_keys()
    values: dict[str, Any] = {}
    validation = ValidationConfig()
    if manifest:
        saved = manifest.config
        data = validate(DataConfig, saved["data"], "data")
        validation = validate(ValidationConfig, saved.get("validation") or {}, "validation")
        resized = stated & {f"data.{key}" for key in (*_SIZE, "buckets")}
        known = any(_is_same(path, place) for place in (data.path, validation.path))
        keys = [*_CAPTIONS, *_LOSS_MASKS]
        sizing = data
        if manifest.buckets:  # Clips that are in none of its datasets are read as in validation.
            sizing = data.sized_at(path) or data.model_copy(update={"buckets": manifest.buckets})
        if sized and not resized:
            keys += [*_SIZE, "buckets"]
        if known:
            keys += _OF_ITS_FILES
        values = {f"data.{key}": getattr(sizing, key) for key in keys}
        if data.datasets and not _is_same(path, validation.path):  # each may have its own trigger
            same = (dataset for dataset in data.datasets if _is_same(path, dataset.path))
            values["data.trigger"] = next(same, data.datasets[0]).trigger
        sources = (*data.for_validation(validation.path).datasets, *data.datasets)
        if source := next((item for item in sources if _is_same(path, item.path)), None):
            values |= {f"data.{key}": getattr(source, key) for key in (*FOLDER_KEYS, "masklabel")}
        if sized and resized:  # a published model would choose its own, unlike the run
            values["data.buckets"] = None
        if data.pairs and known:
            values["data.path_column"] = data.path_column or "chosen"
    overrides = config.validation.model_dump(exclude_unset=True) if config.validation else {}
    values = {key: value for key, value in values.items() if key not in stated}
    values["validation"] = validation.model_copy(update=overrides | {"path": None, "ema": False})
    return config.with_values(values | {"data.path": str(path)})


def _is_same(path: Path, other: object) -> bool:
    with suppress(OSError):
        return isinstance(other, str) and (str(path) == other or os.path.samefile(path, other))  # noqa: PTH121
    return False
