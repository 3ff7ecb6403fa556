"""The size at which a model samples, and the settings with which it reads the real clips."""

import os
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from mm.common.errors import UserError
from mm.common.runs import names_checkpoint
from mm.config.data import DataConfig
from mm.config.datasets import FOLDER_KEYS, SIZE_KEYS, DatasetConfig, DatasetOptions
from mm.config.schema import ValidationConfig
from mm.config.validation import validate
from mm.evaluation.deployment import SIZE
from mm.loading.config import Config
from mm.loading.source import ModelSource
from mm.loading.trained import Trained
from mm.weights.checkpoint import Manifest

_CAPTIONS = ("trigger", "trigger_anywhere", "default_caption", "caption_lines", "spans", "window")
_LOSS_MASKS = ("use_loss_masks", "masklabel")
_OF_ITS_FILES = ("path_column", "caption_column", "media_root", "encoding")


def size_of(run: Trained) -> dict[str, Any]:
    return dict(zip(SIZE, (*run.manifest.shape, run.manifest.config["data"]["fps"]), strict=True))


def video_size(run: Trained, base: ModelSource) -> dict[str, Any]:
    """A run's size. One that trained on stills gets its base's length, and at most its area."""
    size = size_of(run)
    if size["frames"] > 1:
        return size
    spec = base.config.spec
    shapes = [base.config.data.shapes[0]]
    if names_checkpoint(parent := run.predictor.from_pretrained) and run.predictor.is_cached():
        shapes.append(Trained.open(str(parent)).manifest.shape)
    bounds = run.manifest.config["data"]
    shapes.append((bounds["frames"], bounds["height"], bounds["width"]))
    shapes.append(spec.predictor.usual_clip(spec.ae.spatial_factor)[0])
    frames, height, width = next((shape for shape in shapes if shape[0] > 1), run.manifest.shape)
    if size["height"] * size["width"] > height * width:
        size |= {"height": height, "width": width}
    return size | {"frames": frames}


def at_size(source: ModelSource, size: dict[str, Any], stated: Collection[str]) -> ModelSource:
    """So that a base and its fine-tune make videos of one size. The `stated` keys stay."""
    values = {f"data.{key}": value for key, value in size.items() if f"data.{key}" not in stated}
    config = source.config.with_values(values)
    config.record_stated(source.config.stated_keys())  # the size is not the user's own
    return replace(source, config=config)


def own_clips(run: Trained | None) -> list[DatasetConfig]:
    """The datasets that validate a run, or else those that it trains on.

    Where some have a trigger, the others show something else than its subject, and are left out.
    """
    if not run:
        raise UserError("--data is missing. Only where a run is compared can it be left out.")
    data, validation = _sections(run.manifest)
    datasets = data.model_copy(update={"path": validation.path or data.path}).datasets
    datasets = [dataset for dataset in datasets if dataset.loss_weight != 0] or datasets
    datasets = [dataset for dataset in datasets if dataset.trigger] or datasets
    if validation.path not in (None, data.path):  # Other clips may have the training clips' names.
        datasets = data.for_validation(validation.path).datasets
    # A folder may be listed once for each size.
    distinct = {repr(dataset.reading_options): dataset for dataset in reversed(datasets)}
    chosen = [dataset for dataset in datasets if any(dataset is kept for kept in distinct.values())]
    if missing := [dataset.path for dataset in chosen if not Path(dataset.path).parent.exists()]:
        raise UserError(f"The run's clips are no longer at {missing[0]}. Give them as --data.")
    return [dataset.model_copy(update={"weight": None}) for dataset in chosen]


def _sections(manifest: Manifest) -> tuple[DataConfig, ValidationConfig]:
    saved = manifest.config
    validation = validate(ValidationConfig, saved.get("validation") or {}, "validation")
    return validate(DataConfig, saved["data"], "data"), validation


def with_data(
    config: Config,
    manifest: Manifest | None,
    sized: bool,
    stated: Collection[str],
    clips: Path | list[DatasetConfig],
) -> Config:
    """The `stated` keys, over those that the run trained with.

    With `sized`, clips are read at the run's sizes. They are `--data`, or a run's `own_clips`.
    """
    path = clips.absolute() if isinstance(clips, Path) else Path(clips[0].path)
    values: dict[str, Any] = {}
    validation = ValidationConfig()
    resized = any(f"data.{key}" in stated for key in (*SIZE, "buckets"))
    if manifest:
        data, validation = _sections(manifest)
        known = any(_is_same(path, place) for place in (data.path, validation.path))
        keys = [*_CAPTIONS, *_LOSS_MASKS]
        sizing = data
        if manifest.buckets:  # Clips that are in none of its datasets are read as in validation.
            sizing = data.sized_at(path) or data.model_copy(update={"buckets": manifest.buckets})
            if isinstance(clips, list) and data.sized_at(path):  # These bring their own sizes.
                sizing = data
        if sized and not resized:
            keys += [*SIZE, "buckets"]
        if known:
            keys += _OF_ITS_FILES
        values = {f"data.{key}": getattr(sizing, key) for key in keys}
        if data.datasets and not _is_same(path, validation.path):  # each may have its own trigger
            same = (dataset for dataset in data.datasets if _is_same(path, dataset.path))
            with_trigger = (dataset for dataset in data.datasets if dataset.trigger)
            fallback = next(with_trigger, data.datasets[0])
            values["data.trigger"] = next(same, fallback).trigger
        sources = (*data.for_validation(validation.path).datasets, *data.datasets)
        if source := next((item for item in sources if _is_same(path, item.path)), None):
            values |= {f"data.{key}": getattr(source, key) for key in (*FOLDER_KEYS, "masklabel")}
        if sized and resized:  # a published model would choose its own, unlike the run
            values["data.buckets"] = None
        if data.pairs and known:
            values["data.path_column"] = data.path_column or "chosen"
    overrides = config.validation.model_dump(exclude_unset=True) if config.validation else {}
    listed: str | list[DatasetConfig] = str(path)
    if isinstance(clips, list):
        listed = [_as_read(dataset, clips[0], sized and not resized, stated) for dataset in clips]
        if len(clips) > 1:  # One dataset's folders of masks and controls are not the others'.
            values |= {f"data.{key}": None for key in (*FOLDER_KEYS, "masklabel")}
    values = {key: value for key, value in values.items() if key not in stated}
    values["validation"] = validation.model_copy(update=overrides | {"path": None, "ema": False})
    return config.with_values(values | {"data.path": listed})


def _as_read(
    dataset: DatasetConfig, first: DatasetConfig, sized: bool, stated: Collection[str]
) -> DatasetConfig:
    """Without the keys that `data` gives it: the user's, and the trigger that each model has."""
    dropped = [key for key in DatasetOptions.model_fields if f"data.{key}" in stated]
    if dataset.trigger == first.trigger:
        dropped.append("trigger")
    if not sized:
        dropped += [*SIZE_KEYS, "every_length"]
    update: dict[str, Any] = dict.fromkeys([*dropped, "pairs"])
    if dataset.pairs:
        update["path_column"] = dataset.path_column or "chosen"
    return dataset.model_copy(update=update)


def _is_same(path: Path, other: object) -> bool:
    with suppress(OSError):
        return isinstance(other, str) and (str(path) == other or os.path.samefile(path, other))  # noqa: PTH121
    return False
