"""Which spans become clips, and why the others do not."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from mm.config.data import DataConfig
from mm.config.values import Shape
from mm.data import buckets
from mm.media.base import TIME_SLACK, too_short
from mm.media.span import WHOLE, Crop, Span
from mm.prepare import duplicates
from mm.prepare.analysis import Analysis, Piece
from mm.prepare.options import Options
from mm.prepare.rows import Row, Spans
from mm.prepare.sources import Source

_STILL_EVERY = 2.0  # seconds of footage for each picture, for an image model
_SAME_BAR = 0.01  # of a side


@dataclass(eq=False)
class Clip:
    source: Source
    span: Span = WHOLE
    reason: str = ""  # why it is dropped
    preview: Path | None = None
    identity: str = ""  # of its file
    colours: bytes = b""  # of its first picture
    original: "Clip | None" = None  # the clip that it duplicates
    held_out: bool | None = None  # None until it is marked or chosen

    @property
    def name(self) -> str:
        return f"{self.source.name}{self.span._replace(crop=None)}"


class Fit:
    """What the config's buckets make of a size and a length."""

    def __init__(self, data: DataConfig, shapes: Sequence[Shape] = ()) -> None:
        self.data = data
        self.shapes = buckets.with_stills(shapes or data.shapes)
        self.stills_only = all(shape[0] == 1 for shape in self.shapes)
        self.bucket = cache(self._bucket)

    def _bucket(self, height: int, width: int, seconds: float) -> tuple[int, int, int] | None:
        rows, columns, lengths = np.array([[height], [width], [seconds]], float)
        index = buckets.assign(self.shapes, rows, columns, lengths, self.data.rate)[0]
        return None if index == buckets.NONE else self.shapes[index]

    def length(self, height: int, width: int) -> float:
        bucket = self.bucket(height, width, math.inf)
        assert bucket
        return _STILL_EVERY if self.stills_only else bucket[0] / self.data.rate

    def shortness(self, seconds: float, least: float | None) -> str:
        """Why it is too short, if it is."""
        frames, rate = min((s[0] for s in self.shapes if s[0] > 1), default=1), self.data.rate
        if self.data.auto_length and frames > 1:
            least = min(1, (frames - 1) / rate) if least is None else least
            frames = self.data.shortest_clip
        if frames > 1 and (frames - 1) / rate >= seconds - 2 * TIME_SLACK:
            return too_short(seconds, frames, rate)
        return (
            f"too short: {seconds:.2f} s, under --min-seconds {least:g}"
            if least and seconds < least
            else ""
        )

    def for_clips(self, clips: Sequence[tuple[int, int, float]]) -> "Fit":
        """With the buckets that training would give clips of these sizes and seconds."""
        if not self.data.auto_size or not clips:
            return self
        return Fit(self.data, buckets.automatic(self.data, *np.array(clips, float).T))

    def upscale(self, height: int, width: int, seconds: float) -> float:
        _, rows, columns = self.bucket(height, width, seconds) or self.shapes[0]
        return max(rows / height, columns / width)


def select(
    found: Sequence[tuple[Source, Analysis | str]], rows: Sequence[Row], fit: Fit, options: Options
) -> list[Clip]:
    """Every span, and every file that gave none, in the order of the files.

    `rows` are in the dataset now. An earlier source has only the clips that they cover.
    """
    listed = Spans(rows)
    clips: list[Clip] = []
    measured: dict[int, tuple[Analysis, Piece]] = {}
    for source, analysis in found:
        if isinstance(analysis, str) or not analysis.pieces:
            reason = analysis if isinstance(analysis, str) else "it holds no frames"
            clips.append(Clip(source, source.media.span, f"unreadable: {reason}"))
            continue
        for index, (piece, crop) in enumerate(zip(analysis.pieces, _crops(analysis), strict=True)):
            span = Span(
                round(piece.start, 4), round(piece.end, 4) if analysis.seconds else math.inf, crop
            )
            clip = Clip(source, span, identity=analysis.identity, held_out=source.held_out)
            if not source.earlier:
                clip.reason = _reason(piece, fit, options)
            elif piece.damage or piece.is_dissolve or not listed.cover(source.path, span):
                continue
            if not clip.reason:
                measured[len(clips)] = analysis, piece
                clip.colours = analysis.track(piece)[0].tobytes()
            clip.preview = analysis.preview(index) if piece.shot >= 0 else None
            clips.append(clip)
    _drop_small(clips, measured, fit, options)
    usable = {index: parts for index, parts in measured.items() if not clips[index].reason}
    _drop_duplicates(clips, usable, options.min_difference)
    held = Spans(row for row in rows if row.held_out)
    for clip in clips:  # a row that this run does not make decides the side of its copies
        if (clip.source.earlier or clip.reason) and listed.cover(clip.source.path, clip.span):
            clip.held_out = clip.held_out or held.cover(clip.source.path, clip.span)
    return clips


def _size(clip: Clip, analysis: Analysis) -> tuple[int, int]:
    return clip.span.crop.size if clip.span.crop else (analysis.height, analysis.width)


def _crops(analysis: Analysis) -> Iterator[Crop | None]:
    """A dark scene hides the edge of the bars, so it takes those that most of the file has."""
    counts = Counter(tuple(piece.crop) for piece in analysis.pieces if piece.crop and piece.lit)
    spans = len([piece for piece in analysis.pieces if not piece.is_dissolve])
    usual = Crop(*counts.most_common(1)[0][0]) if counts and 2 * counts.total() >= spans else None
    slack = _SAME_BAR * max(analysis.height, analysis.width)
    for piece in analysis.pieces:
        within = (
            usual
            and piece.lit
            and all(
                (value - bar) * sign >= -slack
                for value, bar, sign in zip(piece.lit, usual, (1, -1, 1, -1), strict=True)
            )
        )
        yield Crop(*piece.crop) if piece.crop else usual if within else None


def _reason(piece: Piece, fit: Fit, options: Options) -> str:
    seconds = piece.end - piece.start
    if piece.damage:
        return f"damaged: {piece.damage}"
    if piece.is_dissolve:
        return f"dissolve: it blends two pictures, wipes or fades, at {options.said('cut_ratio')}"
    if piece.brightness < options.min_brightness:
        return f"black: brightness {piece.brightness:g}, under {options.said('min_brightness')}"
    if seconds and (short := fit.shortness(seconds, options.min_seconds)):
        return short
    if piece.motion is not None and piece.motion < options.min_motion and not fit.stills_only:
        return f"frozen: motion {piece.motion:g}, under {options.said('min_motion')}"
    if piece.blur > options.max_blur:
        return f"blurred: edges {piece.blur:.1f} pixels wide, over {options.said('max_blur')}"
    return ""


def _drop_small(
    clips: list[Clip], measured: Mapping[int, tuple[Analysis, Piece]], fit: Fit, options: Options
) -> None:
    sizes = {
        index: (*_size(clips[index], analysis), round(piece.end - piece.start, 3))
        for index, (analysis, piece) in measured.items()
    }
    fit = fit.for_clips(list(sizes.values()))
    for index, (height, width, seconds) in sizes.items():
        upscale = fit.upscale(height, width, seconds)
        if upscale > options.max_upscale and not clips[index].source.earlier:
            enlarged = f"{width}x{height} would be enlarged {upscale:.1f} times"
            clips[index].reason = f"too small: {enlarged}, over {options.said('max_upscale')}"


def _drop_duplicates(
    clips: list[Clip], measured: Mapping[int, tuple[Analysis, Piece]], limit: float
) -> None:
    def worth(index: int) -> tuple[float, ...]:
        """What is in the dataset or has condition files; the most pixels; the least compressed."""
        analysis, source = measured[index][0], clips[index].source
        pixels = round(math.log(math.prod(_size(clips[index], analysis))) * 10)
        rate = analysis.bytes / (analysis.seconds or 1)
        return not source.earlier, not source.names_files, -pixels, -rate, index

    def track(index: int) -> np.ndarray:
        return measured[index][0].track(measured[index][1])

    shots = {i: (clips[i].source.key, piece.shot) for i, (_, piece) in measured.items()}
    for cells in {piece.track[2] for _, piece in measured.values()}:  # footage, and stills
        ranked = sorted(
            (i for i, (_, piece) in measured.items() if piece.track[2] == cells), key=worth
        )
        for index, original in duplicates.find(track, ranked, shots, limit).items():
            copy, kept = clips[index], clips[original]
            copy.original = kept
            if copy.source.earlier or copy.source.names_files:  # those files fit no other clip
                continue
            copy.reason = f"duplicate: within --min-difference {limit:g} of {kept.name}"
            if copy.source.captions and not kept.source.captions:
                rows = [row._replace(captions=copy.source.captions) for row in kept.source.rows]
                kept.source = kept.source._replace(rows=rows)
