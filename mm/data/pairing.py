"""How each row's control, mask, reference, loss mask and sound files line up with its clip."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mm.config.conditions import AUDIO_FILE, FILE_SLOTS, REFERENCE_SLOTS
from mm.data.index import SIZES, SLOTS, bit_of, parse_named
from mm.data.sources.columns import is_white_kept
from mm.data.sources.entry import NamedFile
from mm.media.alignment import Timing, is_askew, stretch_to
from mm.media.base import TIME_SLACK, Media
from mm.media.excerpts import Excerpt
from mm.media.span import WHOLE, Crop, Span

_SOURCE_START = SIZES.index("source_start")
_SIDES = slice(SIZES.index("left"), SIZES.index("bottom") + 1)
_MAKE_AGAIN = "Run mm prepare again with the flag that made it"
_SAME_LENGTH = 0.1  # seconds by which two versions of one recording may differ


@dataclass
class Pairing:
    """The named files of a listing. Only those of the kinds in use were opened."""

    kinds: tuple[str, ...]  # in use
    named: Any  # for each row, its packed files
    bits: np.ndarray  # for each row, the `bit_of` each kind that it names
    marks: np.ndarray  # for each row, a checksum of the names in use, or 0
    items: np.ndarray  # the opened files in order, numbered as `SLOTS` says
    sizes: np.ndarray  # for each of those, the fields of `SIZES`

    @property
    def takes_several(self) -> bool:
        """Whether a row may have several references, each of a length of its own."""
        return REFERENCE_SLOTS[1] in self.kinds

    def names(self, kind: str) -> np.ndarray:
        """For each row, whether it names a condition of this kind."""
        found = (self.bits & bit_of(kind)) > 0
        if kind not in FILE_SLOTS:
            rows = np.flatnonzero(found).tolist()
            found[rows] = [kind in self.files(row) for row in rows]
        return found

    def files(self, row: int) -> dict[str, NamedFile]:
        """Of every kind, in use or not."""
        return parse_named(self.named[row].as_py()) if self.bits[row] else {}

    def size(self, row: int, kind: str | None = None) -> list[float]:
        """Of the row's file of that kind, or of its clip's whole file. Zeros if unreadable."""
        place = np.searchsorted(self.items, item := item_of(row, kind))
        opened = place < len(self.items) and self.items[place] == item
        return self.sizes[place].tolist() if opened else [0.0] * self.sizes.shape[1]

    def aligned(self, row: int, clip: Media) -> dict[str, Media]:
        """The files in use, each with the span and crop that show what `clip` shows."""
        files = self.files(row) if self.kinds else {}
        kinds = (kind for kind in FILE_SLOTS if kind in self.kinds and kind in files)
        return {kind: self._aligned(row, kind, files[kind], clip) for kind in kinds}

    def _aligned(self, row: int, kind: str, file: NamedFile, clip: Media) -> Media:
        if kind == AUDIO_FILE:
            return file.media._replace(span=clip.span._replace(crop=None))
        media = file.media._replace(white_is_kept=is_white_kept(file.column))
        size = self.size(row, kind)
        clip_size = self.size(row)
        if media.is_folder:  # one picture for each of the clip's frames
            media = media._replace(rate=clip.rate or clip_size[3] or media.rate)
        if self.takes_several and kind in REFERENCE_SLOTS:
            return _beside(media, size, clip, clip_size)
        timing, clip_timing = _timings(np.array(size), np.array(clip_size))
        if timing.needs_clock_of(clip_timing, media.is_folder):
            media = media._replace(clock=clip.whole)
        # A reference may have any proportions, unless it is another version of the clip.
        if kind != "reference" or timing.is_frame_for_frame(clip_timing):
            media = media._replace(stretch=stretch_to(size, clip_size) or 1.0)
        if (crop := clip.span.crop) and size[0] and clip_size[0]:
            crop = _scaled(crop, clip_size, size)
        if size[2]:
            begins = 0.0 if kind == "reference" else size[_SOURCE_START]
            start, end = (max(0.0, time - begins) for time in clip.span[:2])
            return media._replace(span=clip.span._replace(start=start, end=end, crop=crop))
        return media._replace(span=WHOLE if kind == "reference" else Span(crop=crop))

    def revision(self, row: int, kind: str, media: Media) -> int | list[object]:
        """For the name of its stored latents. It is a number if release 0.2 read the file alike."""
        size = self.size(row, kind)
        timing, clip_timing = _timings(np.array(size), np.array(self.size(row)))
        changes = {
            "mask": kind == "mask" and size[SIZES.index("mask_revision")],
            "retimed": media.clock and timing.drift_from(clip_timing) > TIME_SLACK,
            "stretched": media.stretch != 1,
            "inverted": media.white_is_kept,
        }
        revision = int(size[SIZES.index("revision")])
        names = [name for name, applies in changes.items() if applies]
        return [revision, *names] if names else revision

    def explain(self, row: int, kind: str, reason: str) -> str:
        file = self.files(row)[kind]
        return f"bad {file.column}: {file.media.file}: {reason}"

    def problems(
        self, unreadable: dict[int, str], starts: np.ndarray, clip_of: Callable[[int], Media]
    ) -> dict[int, str]:
        """Why rows are unusable, given why some places in `items` are, and when each row starts."""
        rows, slots, clips = self._with_clips()
        sides = self.sizes[:, :2]
        found = {}
        askew = is_askew(sides.T, clips.T)
        is_reference = _is_reference(slots)
        is_sound = (self.sizes[:, 2] > 0) & (sides[:, 0] == 0)
        for place in np.flatnonzero(is_sound & ~(is_reference & self.takes_several)).tolist():
            found[place] = "it has no video stream"
        for place in np.flatnonzero(askew & ~is_reference).tolist():
            height, width = sides[place]
            if stretch_to((height, width), clips[place]):
                continue
            found[place] = (
                f"{width:.0f}x{height:.0f} has other proportions than the clip's "
                f"{clips[place, 1]:.0f}x{clips[place, 0]:.0f}"
            )
        begins = self.sizes[:, _SOURCE_START]
        is_late = (begins > starts[rows] + TIME_SLACK) & (slots > 0) & ~is_reference
        for place in np.flatnonzero(is_late).tolist():
            found[place] = f"it begins at {begins[place]:.2f} s, after the clip does. {_MAKE_AGAIN}"
        covered = self.sizes[:, _SIDES]
        is_partial = (covered != Excerpt()[1:]).any(axis=1) & (sides[:, 0] > 0)
        for place in np.flatnonzero(is_partial & (slots > 0) & ~is_reference).tolist():
            if not _covers(covered[place], clip_of(int(rows[place])).span.crop, clips[place]):
                found[place] = (
                    f"it was made for another crop, and is black outside it. {_MAKE_AGAIN}"
                )
        is_audio = slots == item_of(0, AUDIO_FILE)
        found = {place: why for place, why in found.items() if not is_audio[place]}
        is_folder = self.sizes[:, SIZES.index("is_folder")] > 0
        for place in np.flatnonzero(is_audio & ((self.sizes[:, 2] == 0) | is_folder)).tolist():
            found[place] = "it holds no sound"
        return self._by_row(rows, slots, found | unreadable)

    def too_short(self, last_shown: np.ndarray) -> dict[int, str]:
        """The rows with a file that ends before that row's value, in seconds of the file."""
        rows, slots, clips = self._with_clips()
        _, _, seconds, rate, _, is_folder, *_ = self.sizes.T
        follows = (is_folder > 0) & (clips[:, 3] > 0)  # it plays at its clip's rate
        seconds = np.divide(seconds * rate, clips[:, 3], out=seconds.copy(), where=follows)
        timing, clip_timing = _timings(self.sizes.T, clips.T)
        retimed = timing.needs_clock_of(clip_timing, is_folder > 0)
        np.divide(clips[:, 2] * timing.frames, clip_timing.frames, out=seconds, where=retimed)
        seconds += np.where(_is_reference(slots), 0, self.sizes[:, _SOURCE_START])
        needed = last_shown[rows]
        short = (seconds > 0) & (needed > seconds - TIME_SLACK)
        short &= seconds < clips[:, 2] - TIME_SLACK  # a manifest may overstate the clip's length
        short &= slots != item_of(0, AUDIO_FILE)  # Its clip trains without sound then.
        if self.takes_several:
            short &= ~_is_reference(slots)
        reasons = {
            place: f"too short: it ends at {seconds[place]:.2f} s, and the clip needs a frame at "
            f"{needed[place]:.2f} s"
            for place in np.flatnonzero(short).tolist()
        }
        return self._by_row(rows, slots, reasons)

    def _with_clips(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each item: its row, its slot, and the size of its clip's file."""
        rows, slots = np.divmod(self.items, SLOTS)
        return rows, slots, self.sizes[np.searchsorted(self.items, rows * SLOTS)]

    def _by_row(self, rows: np.ndarray, slots: np.ndarray, why: dict[int, str]) -> dict[int, str]:
        found = {}
        for place, reason in sorted(why.items(), reverse=True):  # so that a row's first one stays
            row, slot = int(rows[place]), slots[place]
            found[row] = self.explain(row, FILE_SLOTS[slot - 1], reason) if slot else reason
        return found


def item_of(row: int, kind: str | None) -> int:
    return row * SLOTS + (1 + FILE_SLOTS.index(kind) if kind else 0)


def _timings(size: np.ndarray, clip_size: np.ndarray) -> tuple[Timing, Timing]:
    """From the fields of `SIZES`, along the first axis. A folder plays at its clip's rate."""
    stored = slice(SIZES.index("frames"), SIZES.index("written_frames"))
    clip_timing = Timing(*clip_size[stored])
    has_as_many = size[stored.start] == clip_timing.frames
    timing = Timing(*np.where(has_as_many, size[stored], size[stored.stop :]))
    clip_rate = clip_size[SIZES.index("rate")]
    follows = (size[SIZES.index("is_folder")] > 0) & (clip_rate > 0)
    period = np.divide(1, clip_rate, out=np.array(timing.period), where=follows)
    return timing._replace(period=period), clip_timing


def _covers(sides: np.ndarray, crop: Crop | None, clip_size: Sequence[float]) -> bool:
    """Whether an excerpt's sides hold the whole of a clip's crop."""
    height, width = clip_size[:2]
    left, right, top, bottom = np.round(sides * [width, width, height, height])
    crop = crop or Crop(0, int(width), 0, int(height))
    return left <= crop.left and crop.right <= right and top <= crop.top and crop.bottom <= bottom


def _is_reference(slots: np.ndarray) -> np.ndarray:
    return np.isin(slots, [item_of(0, slot) for slot in REFERENCE_SLOTS])


def _beside(media: Media, size: Sequence[float], clip: Media, clip_size: Sequence[float]) -> Media:
    """One of several references is used from its start, unless it lasts as long as the clip's file.

    It is then taken for another version of that file, and shows the same span and crop.
    """
    seconds = size[2] * size[3] / media.rate if media.is_folder else size[2]
    if not seconds or abs(seconds - clip_size[2]) > _SAME_LENGTH:
        return media
    crop = _scaled(clip.span.crop, clip_size, size) if clip.span.crop and size[0] else None
    return media._replace(span=Span(clip.span.start, min(clip.span.end, seconds), crop))


def _scaled(crop: Crop, size: Sequence[float], new: Sequence[float]) -> Crop:
    def lines(first: int, stop: int, axis: int) -> tuple[int, int]:
        first, stop = (math.floor(line * new[axis] / size[axis] + 0.5) for line in (first, stop))
        first = min(first, int(new[axis]) - 1)
        return first, max(stop, first + 1)

    return Crop(*lines(crop.left, crop.right, 1), *lines(crop.top, crop.bottom, 0))
