"""Which of a manifest's columns hold the file, the caption, the span, the size and other files."""

import json
import math
from collections.abc import Sequence
from typing import Any

from mm.common.errors import UserError, did_you_mean
from mm.config.conditions import AUDIO_FILE, LOSS_MASK
from mm.config.datasets import DatasetConfig
from mm.data.sources.spans import SpanColumns, is_blank, parse_time
from mm.media.base import VIDEO_SUFFIXES, Facts, suffix_of
from mm.media.span import WHOLE, Span

PATHS = (
    *("file_name", "path", "video", "video_path", "image_path", "media_path"),
    *("filename", "file", "file_path", "image"),
)
CHOSEN, REJECTED = ((w, f"{w}_path", f"{w}_video") for w in ("chosen", "rejected"))
CAPTIONS = ("text", "caption", "prompt", "cap", "captions")
KEPT_MASK = "video_mask"  # The LTX-2 trainer's is white where the clip is kept.
BARE_AUDIO = "audio"  # The LTX-2 trainer's names a file. Elsewhere it holds text, or yes or no.
AUDIO_BEGINS = "audio_begins_at"
# Not the other bare words, which often hold text.
CONDITION_COLUMNS = {
    "control": ("control_path", "control_file_path", "control_video", "vace_video"),
    "mask": ("mask_path", "vace_video_mask", KEPT_MASK),
    "reference": (
        *("reference_path", "reference_video", "reference_image", "ref_media_path"),
        *("vace_reference_image", "in_context_videos"),
    ),
    LOSS_MASK: ("loss_mask_path",),
    AUDIO_FILE: ("audio_path", "input_audio", BARE_AUDIO),
}
_SIZES = {
    "height": ("height",),
    "width": ("width",),
    "resolution": ("resolution",),
    "seconds": ("duration", "seconds"),
    "frames": ("num_frames", "frames", "frame"),
    "fps": ("fps",),
}
_SOUNDS = (
    ".wav .wave .bwf .w64 .rf64 .mp3 .mp2 .mpa .flac .m4a .m4b .aac .ogg .oga .opus .weba .mka "
    ".aif .aiff .aifc .caf .au .wma .wv .ape .tta .ac3 .eac3 .ec3 .dts .amr"
)
_WITH_SOUND = VIDEO_SUFFIXES.union(_SOUNDS.split())
HELD_OUT = "held_out"
_FLAGS = dict.fromkeys(("yes", "y", "true", "1", "x"), True)
_FLAGS |= dict.fromkeys(("no", "n", "false", "0"), False)


class NoManifest(UserError):
    """The file does not list clips with captions. In a folder, it may just be something else."""

    marks_clips = False  # whether it holds clips out or names their condition files all the same


def plain(name: object) -> str:
    """`Video Path`, `video-path` and `videoPath` are one name."""
    return "".join(letter for letter in str(name).casefold() if letter not in " _-\t\xa0\ufeff")


def is_white_kept(column: str) -> bool:
    return plain(column) == plain(KEPT_MASK)


def is_remark(column: str, cell: str) -> bool:
    """Whether a cell only says something about the sound, and names no file of it."""
    return plain(column) == BARE_AUDIO and suffix_of(cell) not in _WITH_SOUND


def parse_audio_start(value: Any) -> float:
    seconds, frame = parse_time(value)
    if frame is not None:
        raise ValueError(value)
    return seconds


def as_captions(value: Any) -> list[str]:
    """Whatever a cell holds is text: "None" and "007" are captions like any other."""
    if isinstance(value, str):
        return [value.replace("\0", "")]
    if isinstance(value, list):
        return [text for item in value for text in as_captions(item)]
    if value is None or isinstance(value, dict) or (isinstance(value, float) and math.isnan(value)):
        return []
    return [json.dumps(value) if isinstance(value, bool) else str(value)]


class Columns:
    """The role of each column, by its name. Rows of one JSON file may have different columns."""

    def __init__(self, names: Sequence[str], dataset: DatasetConfig) -> None:
        self.names, self.dataset = names, dataset
        usual_paths = CHOSEN if dataset.pairs else PATHS
        self.paths = self._find([dataset.path_column] if dataset.path_column else usual_paths)
        self.rejected = self._find(REJECTED) if dataset.pairs else []
        self.captions = self._find([dataset.caption_column] if dataset.caption_column else CAPTIONS)
        self._sizes = {key: found[0] for key, n in _SIZES.items() if (found := self._find(n))}
        self.held_out = self._find([HELD_OUT])
        self.audio_begins = self._find([AUDIO_BEGINS])
        taken = {*self.paths, *self.captions}  # data.path_column may name one of these
        self.conditions = {
            kind: found
            for kind, usual in CONDITION_COLUMNS.items()
            if (found := [index for index in self._find(usual) if index not in taken])
        }
        self._spans = SpanColumns([] if dataset.spans is False else list(map(plain, names)))

    def of_condition(self, name: str) -> list[int]:
        """The columns of a conditioner's own kind. One that names files may lack its `_path`."""
        return self._find([name]) or self._find([name.removesuffix("_path")])

    def _find(self, requested: Sequence[str]) -> list[int]:
        if len(requested) == 1 and requested[0] in self.names:  # an exact name beats look-alikes
            return [index for index, name in enumerate(self.names) if name == requested[0]]
        plains = {plain(name) for name in requested}
        return [index for index, name in enumerate(self.names) if plain(name) in plains]

    @property
    def complete(self) -> bool:
        """A default caption stands in only where no column could be the caption's."""
        defaulted = self.dataset.default_caption is not None and not self.dataset.caption_column
        files = self.paths and (self.rejected or not self.dataset.pairs)
        return bool(files and (self.captions or (defaulted and len(self.used) == len(self.names))))

    @property
    def has_unused_tags(self) -> bool:
        return bool(set(self._find(["tags"])) - set(self.captions)) and not self.held_out

    @property
    def used(self) -> list[int]:
        used = {*self.paths, *self.rejected, *self.captions, *self._sizes.values(), *self.held_out}
        return sorted(used.union(self._spans.used, self.audio_begins, *self.conditions.values()))

    def explain(self, manifest: object) -> NoManifest:
        kind, usual = ("caption", CAPTIONS) if self.paths else ("path", PATHS)
        asked = getattr(self.dataset, f"{kind}_column")
        expected = f"named {asked}" if asked else f"for the {kind} ({', '.join(usual)})"
        has = ", ".join(str(name)[:40] for name in self.names[:20])
        if self.dataset.pairs and not (self.paths and self.rejected):
            return NoManifest(
                f"{manifest} needs the columns chosen, rejected and caption. It has: {has}."
            )
        pairs = " For pairs, set recipe=dpo." if not self.paths and self._find(REJECTED) else ""
        error = NoManifest(
            f"{manifest} has no column {expected}. Its columns are: {has}."
            f"{did_you_mean(asked, self.names) if asked else ''} Name one with data.{kind}_column."
            f"{pairs}"
        )
        named = (self.names[index] for found in self.conditions.values() for index in found)
        names_files = any(plain(name) != BARE_AUDIO for name in named)
        error.marks_clips = bool(self.paths and (names_files or self.held_out))
        return error

    def pick(self, kind: str, indices: list[int], row: Sequence[Any], manifest: object) -> Any:
        """A row may use either of two plausible columns, as for videos and images, but not both."""
        if len(indices) == 1:
            return row[indices[0]]
        filled = [index for index in indices if row[index] not in (None, "", [])]
        if len(filled) > 1:
            first, second = (self.names[index] for index in filled[:2])
            raise UserError(
                f"{manifest}: both {first} and {second} could be the {kind} column. "
                f"Choose with data.{kind}_column={first} or data.{kind}_column={second}."
            )
        return row[filled[0]] if filled else None

    def span(self, row: Sequence[Any]) -> Span:
        """Like `is_held_out`, it raises `ValueError` with a reason to skip the row."""
        return self._spans.read(row) if self._spans.used else WHOLE

    def is_held_out(self, row: Sequence[Any]) -> bool:
        if not self.held_out or is_blank(value := row[self.held_out[0]]):
            return False
        if (flag := _FLAGS.get(str(value).strip().lower())) is None:
            raise ValueError(f"bad row: {HELD_OUT} is {str(value)[:40]!r}, and should be yes or no")
        return flag

    def audio_start(self, row: Sequence[Any]) -> float | None:
        if not self.audio_begins or is_blank(value := row[self.audio_begins[0]]):
            return None
        try:
            return parse_audio_start(value)
        except ValueError:
            raise ValueError(
                f"bad row: {AUDIO_BEGINS} is {str(value)[:40]!r}, and should be seconds"
            ) from None

    def rate(self, row: Sequence[Any]) -> float | None:
        try:
            rate = float(row[self._sizes["fps"]]) if "fps" in self._sizes else 0
        except (TypeError, ValueError):
            return None
        return rate if 0 < rate < 1e6 else None

    def stated(self, row: Sequence[Any], is_image: bool, span: Span) -> Facts | None:
        """The size and length that the row claims, if it gives all of them."""
        at = self._sizes
        try:
            if span.crop:
                height, width = map(float, span.crop.size)
            elif "height" in at:
                height, width = float(row[at["height"]]), float(row[at["width"]])
            else:
                size = row[at["resolution"]]
                height, width = float(size["height"]), float(size["width"])
            start, end = (0.0, 0.0) if is_image else self._stated_times(row, span)
            if is_image and any(
                float(row[at[k]] or 0) > 1 for k in ("frames", "seconds") if k in at
            ):
                return None  # it may be animated
        except (KeyError, TypeError, ValueError, ZeroDivisionError):
            return None
        sound = 1 <= height < 1e6 and 1 <= width < 1e6 and (is_image or 0 < end - start < 1e7)
        return Facts(int(height), int(width), end - start, start) if sound else None

    def _stated_times(self, row: Sequence[Any], span: Span) -> tuple[float, float]:
        at, (start, end) = self._sizes, span[:2]
        if span.counts_frames:
            rate = float(row[at["fps"]])
            start, end = (
                time if frame is None else (time * round(rate) + frame) / rate
                for time, frame in ((start, span.start_frame), (end, span.end_frame))
            )
        if end < math.inf:
            return start, end
        if "seconds" in at:
            return start, float(row[at["seconds"]])
        return start, float(row[at["frames"]]) / float(row[at["fps"]])
