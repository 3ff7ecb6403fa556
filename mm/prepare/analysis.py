"""One pass over a file: its shots, split into spans, and what each looks like.

Only a few small pictures of the current span are held, so memory does not grow with the file. The
results are kept on disk, and depend on no threshold for dropping.
"""

import json
import math
import re
from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import cv2
import numpy as np

from mm.common.errors import CannotWrite, first_line
from mm.common.files import make_folder, write_json
from mm.common.memo import Memo, digest_of, settled_stamp
from mm.common.outputs import remove_files
from mm.data.contents import content_digest
from mm.media.base import TIME_SLACK, ClipError, Facts, Framing, Media
from mm.media.clips import open_footage, read_frames
from mm.media.colour import Converter
from mm.media.frames import before_end
from mm.media.probing import probe
from mm.media.span import Span
from mm.prepare import duplicates, measures, previews
from mm.prepare.cuts import CutFinder, Seen
from mm.prepare.dissolves import Dissolve, DissolveFinder

VERSION = 2  # raise it when the same file and settings start to give other results
_RESULTS, _TRACKS = "spans.json", "tracks.bin"
_OURS = re.compile(r"spans\.json|tracks\.bin|\d+\.jpg")
_DETAIL = 640 * 360  # pixels at which blur and bars are measured
_DETAIL_EVERY = 6  # of a span's pictures


class Settings(NamedTuple):
    cut_ratio: float
    cut_contrast: float
    bar_level: float


@dataclass
class Piece:
    """A span of one shot, or a still. Brightness, motion and blur are those of `measures`."""

    start: float
    end: float
    shot: int = -1
    damage: str = ""
    is_dissolve: bool = False
    lit: list[int] | None = None  # the picture without its dark margins, as a `Crop`
    crop: list[int] | None = None
    brightness: float = 0
    motion: float | None = None
    blur: float = 1
    track: tuple[int, int, int] = (0, 0, 0)  # offset, rows and columns in the file of tracks


@dataclass
class Analysis:
    folder: Path
    identity: str  # changes with the file
    height: int
    width: int
    seconds: float  # of the whole file
    bytes: int
    pieces: list[Piece] = field(default_factory=list)

    def preview(self, index: int) -> Path:
        return self.folder / f"{index}.jpg"

    def track(self, piece: Piece) -> np.ndarray:
        offset, rows, columns = piece.track
        data = np.fromfile(self.folder / _TRACKS, np.uint8, rows * columns, offset=offset)
        return data.reshape(rows, columns)


def identity_of(media: Media) -> str:
    """A digest of the whole file's content, so it survives a move and any copy."""
    return _digest(media.whole, settled_stamp(media.path))


@lru_cache(maxsize=4096)
def _digest(media: Media, stamp: int) -> str:
    """The stamp makes a changed file miss this cache."""
    return str(Memo("prepared").recall(content_digest, [(media.path, media.path, media)])[0][1])


def analyse(
    media: Media,
    folder: Path,
    settings: Settings,
    length_for: Callable[[int, int], float],
    report: Callable[[float], None],
) -> Analysis:
    """`length_for` gives a span's seconds from a height and width. `report` gets the share done."""
    facts = probe(media)
    size = probe(media.whole)[:2] if media.span.crop else facts[:2]
    length, identity = length_for(*facts[:2]), identity_of(media)
    found = Analysis(
        folder, identity, size[0], size[1], facts.file_seconds, Path(media.path).stat().st_size
    )
    key = digest_of(VERSION, identity, settings, length, media.rate)
    with suppress(OSError, ValueError, KeyError, TypeError):
        saved = json.loads((folder / _RESULTS).read_bytes())
        if saved["key"] == key and (folder / _TRACKS).stat().st_size == saved["track_bytes"]:
            found.pieces = [Piece(**piece) for piece in saved["pieces"]]
            return found
    make_folder(folder, "--output")
    remove_files(path for path in list(folder.iterdir()) if _OURS.fullmatch(path.name))
    try:
        with (folder / _TRACKS).open("wb") as tracks:
            reader = _Reader(media, facts, found, tracks, settings, length)
            reader.read_footage(report) if facts.seconds else reader.read_still()
            track_bytes = tracks.tell()
    except OSError as error:
        raise CannotWrite(folder, first_line(error)) from None
    pieces = list(map(asdict, found.pieces))
    write_json(folder / _RESULTS, {"key": key, "track_bytes": track_bytes, "pieces": pieces})
    return found


@dataclass
class _Open:
    """The span that is being read."""

    start: float
    shot: int
    end: float = 0
    damage: str = ""
    pictures: list[np.ndarray] = field(default_factory=list)
    greys: list[np.ndarray] = field(default_factory=list)
    tinies: list[np.ndarray] = field(default_factory=list)
    times: list[float] = field(default_factory=list)  # of the tinies

    def end_by(self, time: float, gap: float) -> None:
        """Forgets what it holds from this time on. Its pictures are `gap` seconds apart."""
        if time < self.end:
            self.end, kept = time, math.ceil((time - self.start) / gap)
            del self.pictures[kept:], self.greys[math.ceil(kept / _DETAIL_EVERY) :]
            kept = bisect_left(self.times, time)
            del self.tinies[kept:], self.times[kept:]


class _Reader:
    def __init__(
        self,
        media: Media,
        facts: Facts,
        found: Analysis,
        tracks: IO[bytes],
        settings: Settings,
        length: float,
    ) -> None:
        self.span = Span(facts.start, facts.start + facts.seconds, media.span.crop)
        self.media, self.found, self.tracks = media, found, tracks
        self.settings, self.length, self.size = settings, length, (found.height, found.width)
        self.gap, self.shot = previews.gap_for(length), 0
        self.small, self.detail = (previews.shrunk(self.size, a) for a in (previews.AREA, _DETAIL))

    def read_still(self) -> None:
        picture = np.ascontiguousarray(
            read_frames(self.media.whole, Framing(1, *self.detail, 1))[0]
        )
        small = cv2.resize(picture, self.small[::-1], interpolation=cv2.INTER_AREA)
        self._close(_Open(0, 0, pictures=[small], greys=[_grey(picture)]))

    def read_footage(self, report: Callable[[float], None]) -> None:
        """Damage costs the seconds around it, and not the rest of the file."""
        start = good = self.span.start
        skip, damage = 1.0, ""
        while start < self.span.end - TIME_SLACK:
            try:
                part = None
                for part in self._parts(start, report):
                    if damage:
                        self.found.pieces.append(Piece(good, part.start, damage=damage))
                    if isinstance(part, Dissolve):
                        self._leave_out(part)
                    else:
                        self._close(part)
                    good, skip, damage = part.end, 1.0, ""
                if not isinstance(part, Dissolve):
                    break
                start = good
            except ClipError as error:
                damage, start, skip = error.reason, max(start, good) + skip, 2 * skip
        if damage:
            self.found.pieces.append(Piece(good, self.span.end, damage=damage))

    def _parts(self, start: float, report: Callable[[float], None]) -> Iterator[_Open | Dissolve]:
        """The spans from `start` on, up to and with the first dissolve.

        A dissolve is known only seconds after it, so spans wait until none can reach into them,
        and what follows it must be read again.
        """
        cuts, dissolves = CutFinder(*self.settings[:2]), DissolveFinder(*self.settings[:2])
        spans, failure, dissolve = deque[_Open](), None, None
        try:
            with open_footage(self.media.whole, exact=False) as footage:
                assert footage, "it has a length"
                frames = before_end(footage.frames_from(start), self.span)
                for seen in cuts(f for f in frames if f.time + f.duration / 2 > start):
                    time = seen.timed.time
                    if self._add(self._span_for(seen, spans), seen, footage.converter):
                        report((time - self.span.start) / (self.span.end - self.span.start))
                        cuts.allow_for_bars(self._picture_share(spans[-1].greys[-1]))
                    if seen.is_new and (dissolve := dissolves.add(time, seen.grey)):
                        break
                    while len(spans) > 1 and spans[0].end <= dissolves.settled:
                        yield spans.popleft()
        except ClipError as error:
            failure = error
        dissolve = dissolve or dissolves.search()
        for span in spans:
            span.end_by(dissolve.start if dissolve else math.inf, self.gap)
            if span.start < span.end:
                yield span
        if dissolve:
            yield dissolve
        elif failure:
            raise failure

    def _span_for(self, seen: Seen, spans: deque[_Open]) -> _Open:
        """The last span, or a new one after it, which now reaches to this frame's end."""
        time, duration, _ = seen.timed
        if seen.starts_shot:
            self.shot += 1
        if not spans or seen.starts_shot or time > spans[-1].start + self.length - TIME_SLACK:
            if spans:
                spans[-1].end = time
            spans.append(_Open(time, self.shot))
        spans[-1].end = min(time + duration, self.span.end)
        return spans[-1]

    def _leave_out(self, dissolve: Dissolve) -> None:
        shown = self.media._replace(span=Span(*dissolve, self.span.crop))
        previews.make(self.found.preview(len(self.found.pieces)), shown)
        self.found.pieces.append(Piece(*dissolve, self.shot, is_dissolve=True))
        self.shot += 1

    def _add(self, span: _Open, seen: Seen, converter: Converter) -> bool:
        """Whether the frame was looked at in detail."""
        time, _, frame = seen.timed
        if frame.is_corrupt:
            span.damage = f"its frame at {time:.2f} s is damaged"
        if not span.times or time - span.times[-1] > 0.7 / duplicates.RATE:
            span.tinies.append(converter.orientation.apply(seen.tiny))
            span.times.append(time)
        if time - span.start < len(span.pictures) * self.gap - TIME_SLACK:
            return False
        if in_detail := not len(span.pictures) % _DETAIL_EVERY:
            span.greys.append(converter.grey(frame, self.detail))
        span.pictures.append(np.ascontiguousarray(converter.scaled(frame, self.small)))
        return in_detail

    def _picture_share(self, grey: np.ndarray) -> float:
        bars = measures.dark_margins([grey[::4, ::4]], self.settings.bar_level, self.size)[1]
        return math.prod(bars.size) / math.prod(self.size)

    def _close(self, span: _Open) -> None:
        piece, size = Piece(span.start, span.end, span.shot, span.damage), self.size
        if not (crop := self.span.crop):
            lit, bars = measures.dark_margins(span.greys, self.settings.bar_level, size)
            piece.lit, crop = list(lit), bars if bars.size != size else None
        piece.crop = list(crop) if crop else None

        def cut(pictures: list[np.ndarray]) -> list[np.ndarray]:
            return [
                picture[crop.within(size, picture.shape)] if crop else picture
                for picture in pictures
            ]

        pictures = cut(span.pictures)
        piece.brightness, piece.motion = measures.light_and_motion(pictures)
        piece.blur = min(map(measures.blur, cut(span.greys)))
        track = (
            duplicates.track_of(cut(span.tinies), span.times)
            if span.times
            else duplicates.still_track(pictures[0])
        )
        piece.track = (self.tracks.tell(), len(track), track.shape[1])
        self.tracks.write(track.tobytes())
        previews.write(self.found.preview(len(self.found.pieces)), pictures, self.gap)
        self.found.pieces.append(piece)


def _grey(picture: np.ndarray) -> np.ndarray:
    return cv2.cvtColor(picture, cv2.COLOR_RGB2GRAY)
