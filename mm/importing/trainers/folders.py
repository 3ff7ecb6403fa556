"""What the TOML trainers' sources have in common, and what their folders hold."""

from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveInt

from mm.common.errors import UserError
from mm.config.datasets import DatasetConfig, DatasetOptions
from mm.config.validation import validate
from mm.data.sources import read_entries
from mm.data.sources.entry import Entry
from mm.data.sources.sidecars import contents
from mm.importing.trainers.table import Table
from mm.importing.trainers.training import set_batch
from mm.importing.trainers.translation import Translation
from mm.media.base import IMAGE_SUFFIXES, VIDEO_SUFFIXES, suffix_of

MAX_ENTRIES = 100_000  # of one source, that are looked at
Kind = Literal["images", "videos"]


def suffixes_in(folder: Path) -> set[str]:
    return set(map(suffix_of, contents(folder)[1])) if folder.is_dir() else set()


def selection(
    translation: Translation, folder: Path, kind: Kind | None, caption_extension: str
) -> dict[str, Any]:
    """The keys with which a folder gives its own files of one kind, and not its sub-folders'."""
    suffixes = suffixes_in(folder)
    held = {"images": suffixes & IMAGE_SUFFIXES, "videos": suffixes & VIDEO_SUFFIXES}
    if kind and not held[kind] and any(held.values()):
        translation.advise(
            f"{folder} is listed for its {kind}, but has none. Its other files train."
        )
        kind = None
    return {"media": kind, "recursive": False, "caption_extension": caption_extension}


def entries(source: Mapping[str, Any], limit: int = MAX_ENTRIES) -> list[Entry]:
    """Empty if the source cannot be read. Training and mm check say why."""
    options = {key: source[key] for key in ("path", *DatasetOptions.model_fields) if key in source}
    try:
        return list(islice(read_entries(validate(DatasetConfig, options)), limit))
    except UserError:
        return []


def resolution(table: Table, key: str = "resolution") -> tuple[int, int] | None:
    """Height and width, from one side or from a width and a height."""
    value = table.get(key, PositiveInt | tuple[PositiveInt, PositiveInt] | str)
    if isinstance(value, str):  # as on kohya's command line
        sides = value.lower().replace("x", ",").split(",")
        if len(sides) > 2 or not all(side.strip().isdecimal() for side in sides):
            raise table.error(key, "should be one side in pixels, or [width, height]")
        return int(sides[-1]), int(sides[0])
    if isinstance(value, int):
        return value, value
    return value and (value[1], value[0])


def size_keys(
    translation: Translation, table: Table, size: tuple[int, int] | None
) -> dict[str, Any]:
    """For kohya and musubi-tuner, whose buckets have the area of the resolution."""
    has_buckets = table.get("enable_bucket", bool, False)
    enlarges = not table.get("bucket_no_upscale", bool, False)
    if not size:
        return {}
    if has_buckets and enlarges:
        translation.leave_out(
            "Enlarging to the resolution. A folder of smaller files trains at their usual size."
        )
    translation.set("data.round_sizes", True)
    return {"height": size[0], "width": size[1], "buckets": "auto_size" if has_buckets else None}


def set_dataset_batch(translation: Translation, datasets: Sequence[Table]) -> None:
    """A dataset's batch size takes the place of the training config's."""
    sizes = {size for dataset in datasets if (size := dataset.get("batch_size", PositiveInt))}
    usual = translation.imported.settings.get("train.global_batch_size", translation.accumulation)
    if any("batch_size" not in dataset for dataset in datasets):
        sizes.add(max(1, usual // translation.accumulation))
    set_batch(translation, min(sizes, default=1), translation.accumulation)
    if len(sizes) > 1:
        translation.leave_out(
            f"A batch size for each dataset. All take the smallest, which is {min(sizes)}."
        )


def control_folder(translation: Translation, table: Table, key: str) -> Path | None:
    if folder := translation.path(table, key):
        translation.advise(
            "Control files train only a model that takes them, as VACE and LTX-2 do."
        )
    return folder


def set_caption_dropout(translation: Translation, rate: float = 0.0) -> None:
    """These trainers drop no captions unless asked, and mm drops a tenth."""
    settings = translation.imported.settings
    settings["data.caption_dropout"] = rate or settings.get("data.caption_dropout", 0.0)
