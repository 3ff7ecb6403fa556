"""Decoding the sound that plays during a sample's frames, by timestamp."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from mm.common.errors import UserError, first_line
from mm.common.memo import settled_stamp
from mm.media.base import ClipError, Framing, Media
from mm.media.mixing import LAYOUTS, in_range, mixing_matrix, resampled
from mm.media.timestamps import LEAST_GAP, RESTART, Timeline, are_exact, corrected
from mm.media.tracks import SILENCE, Speakers, choose_tracks, default_track
from mm.media.video import open_container, open_video

LEAST_COVERED = 0.8  # of a sample's time, for its track to be used
REVISION = 1  # Raise it when the same file starts to give other sound.
_WARM_UP = 0.5  # seconds that a decoder needs after a seek to give the right samples
_MARGIN = 0.05  # seconds beyond both ends, for the resampler's filter
_MOST_WOBBLE = 2.0  # seconds


class Sound(NamedTuple):
    samples: np.ndarray  # float32 [channels, N] in -1..1
    rate: int


class _Source(NamedTuple):
    """Where a file's sound is."""

    origin: float  # the time of its first picture, or of its first sound if it has no pictures
    leader: int  # the stream to seek by. Containers index the video
    speakers: Speakers
    is_default: bool  # whether that is the default track alone


class _Piece(NamedTuple):
    """A decoded frame. Times are on the file's own clock."""

    frame: av.AudioFrame
    start: float
    end: float


@dataclass
class _Run:
    """Decoded frames with no gap between them."""

    start: float
    end: float
    rate: int
    pieces: list[np.ndarray]


def read_audio(media: Media, framing: Framing, rate: int, channels: int) -> np.ndarray | None:
    """Float32 [channels, N]: what plays during the frames that `read_frames` gives.

    None if there is no sound to learn from, for a cause that `why_no_sound` gives.
    """
    found = _sound_or_cause(media, framing, rate, channels)
    return None if isinstance(found, str) else found


def why_no_sound(media: Media, framing: Framing, rate: int, channels: int) -> str | None:
    found = _sound_or_cause(media, framing, rate, channels)
    return found if isinstance(found, str) else None


def _sound_or_cause(media: Media, framing: Framing, rate: int, channels: int) -> np.ndarray | str:
    if channels not in LAYOUTS or rate < 1:
        raise UserError(f"Cannot read {media.name} as {channels} channel(s) at {rate} Hz.")
    if not (source := _source(media)):
        return "it is a folder of frames" if media.is_folder else "it has no sound track"
    start = media.span.start + framing.start
    samples = np.zeros((channels, round(framing.frames / framing.fps * rate)), np.float32)
    # The last frame may outlast the span. What follows that is often another shot.
    seconds = min(samples.shape[1] / rate, media.span.end - start)
    covered = _read_into(samples, media, source, start, max(0, round(seconds * rate)), rate)
    if covered.sum() < LEAST_COVERED * len(covered):
        return (
            f"its track covers {covered.sum() / rate:.2f} s of the sample's {seconds:.2f} s, which "
            f"is under {LEAST_COVERED:.0%}"
        )
    return in_range(samples) if (np.abs(samples) > SILENCE).any() else "its track is silent"


def read_track(media: Media, start: float, seconds: float, rate: int) -> np.ndarray | None:
    """Float32 [2, N] from a video or a file of sound alone, up to where its track ends.

    Unlike `read_audio`, it returns silence too. None if nothing plays in that time.
    """
    if not (source := _source(media)):
        return None
    samples = np.zeros((2, sample_count(seconds, rate)), np.float32)
    covered = _read_into(samples, media, source, start, samples.shape[1], rate)
    return in_range(samples[:, : np.flatnonzero(covered)[-1] + 1]) if covered.any() else None


def sample_count(seconds: float, rate: int) -> int:
    """Rounded down, unless only floating point keeps it from a whole number."""
    return math.floor(seconds * rate + 1e-6)


def sound_seconds(media: Media) -> float | None:
    """The length of a file of sound alone. None for any other file."""
    if media.is_folder or media.is_image:
        return None
    # `open_video` explains why a file cannot be opened.
    with media.open() as file, suppress(av.FFmpegError, OSError), open_container(file) as container:
        if _is_sound_alone(container):
            track = _decodable_default(container, media)
            origin = end = _first_time(track)
            with _decoding(media):
                for packet in container.demux(track):
                    end = max(end, _time(packet, end) + _length(packet))
            return end - origin
    return None


def sound_revision(media: Media) -> int:
    """Above 0 for a file whose sound earlier releases misread, so that its latents are made again.

    They read the default track alone, and trusted every timestamp.
    """
    if not (source := _source(media)):
        return 0
    with _decoding(media):
        is_plain = source.is_default and not _timeline(media, *source.speakers)
    return 0 if is_plain else REVISION


def _source(media: Media) -> _Source | None:
    if media.is_folder or media.is_image:
        return None
    with _decoding(media):
        return _find_source(media.whole, settled_stamp(media.path))


@lru_cache(maxsize=4096)
def _find_source(media: Media, stamp: int) -> _Source | None:
    def found(container: InputContainer, origin: float, leader: int) -> _Source:
        default = _decodable_default(container, media)
        speakers = choose_tracks(container)
        return _Source(origin, leader, speakers, speakers == {default.index: None})

    with media.open() as file, suppress(av.FFmpegError, OSError), open_container(file) as container:
        if not container.streams.audio:
            return None
        if _is_sound_alone(container):
            track = default_track(container)
            with _decoding(media):
                return found(container, _first_time(track), track.index)
    with open_video(media, threads=1, exact=False) as video:
        if len(video.container.streams.audio) == 1:
            return found(video.container, video.start_time, video.stream.index)
        origin, leader = video.start_time, video.stream.index
    with media.open() as file, open_container(file) as container:  # from its first packet again
        return found(container, origin, leader)


def _is_sound_alone(container: InputContainer) -> bool:
    cover_art = av.stream.Disposition.attached_pic
    streams = container.streams
    return bool(streams.audio) and all(video.disposition & cover_art for video in streams.video)


def _decodable_default(container: InputContainer, media: Media) -> av.AudioStream:
    track = default_track(container)
    if track.codec_context is None:
        raise ClipError(media.name, "there is no decoder for its audio codec")
    return track


@contextmanager
def _decoding(media: Media) -> Iterator[None]:
    try:
        yield
    except ClipError as error:  # It may name the whole file, and not this span.
        raise ClipError(media.name, error.reason) from None
    except (av.FFmpegError, OSError) as error:
        raise ClipError(media.name, f"its sound cannot be decoded ({first_line(error)})") from None


def _read_into(
    samples: np.ndarray, media: Media, source: _Source, start: float, count: int, rate: int
) -> np.ndarray:
    """Fill the first `count` samples from `start` seconds on, and mark those that a track has."""
    covered = np.zeros(count, bool)
    start += source.origin
    for stream, matrix in _matrices(source.speakers, len(samples)).items():
        track = np.zeros_like(samples)
        with _decoding(media):
            pieces = _pieces(media, source, stream, start, start + count / rate)
            _place(_runs(pieces, len(samples), matrix), start, rate, track, covered)
        samples += track
    return covered


def _matrices(speakers: Speakers, channels: int) -> dict[int, np.ndarray | None]:
    """By stream, its columns of the mix. None leaves that to the layout of its frames."""
    feeds = [(stream, name) for stream, names in speakers.items() for name in names or ()]
    if not feeds:
        return dict.fromkeys(speakers)
    streams = np.array([stream for stream, _ in feeds])
    is_used = np.array([name is not None for _, name in feeds])
    matrix = np.zeros((channels, len(feeds)), np.float32)
    matrix[:, is_used] = mixing_matrix([name for _, name in feeds if name], channels)
    return {stream: matrix[:, streams == stream] for stream in speakers}


def _place(
    runs: list[_Run], start: float, rate: int, samples: np.ndarray, covered: np.ndarray
) -> None:
    """Write the runs into `samples`, which begin at `start`, as far as `covered` reaches."""
    for run in runs:
        joined = np.concatenate(run.pieces, axis=1)
        true_rate = round(joined.shape[1] / (run.end - run.start))  # Its clock may drift.
        piece = resampled(joined, true_rate, rate)
        at = round((run.start - start) * rate)
        first, stop = max(0, at), min(len(covered), at + piece.shape[1])
        if first < stop:
            samples[:, first:stop] = piece[:, first - at : stop - at]
            covered[first:stop] = True


def _pieces(media: Media, source: _Source, stream: int, start: float, end: float) -> list[_Piece]:
    """The frames that play in that time. Only inexact timestamps make it read the whole track."""
    pieces = _as_stamped(media, source, stream, start, end)
    stamps, lengths = np.array([_stamp_and_length(p.frame) for p in pieces]).reshape(-1, 2).T
    if not are_exact(stamps, lengths) and (timeline := _timeline(media, stream)):
        wobble = min(_MOST_WOBBLE, np.nanmax(np.abs(timeline.starts - timeline.stamps)))
        pieces = _retimed(_as_stamped(media, source, stream, start, end, wobble), timeline)
    return [p for p in pieces if p.end > start - _MARGIN and p.start < end + _MARGIN]


def _as_stamped(
    media: Media, source: _Source, stream: int, start: float, end: float, slack: float = 0.0
) -> list[_Piece]:
    """The frames stamped in that time or within `slack` of it, and a few more on both sides."""
    lead = 2 * _WARM_UP + slack
    while True:  # a seek can land late, so back off until it does not
        with media.open() as file, open_container(file) as container:
            if sought := start - lead > source.origin:
                leader = container.streams[source.leader]
                container.seek(int((start - lead) / (leader.time_base or 1)), stream=leader)
            packets = container.demux(container.streams[stream])
            if not sought or _time(next(packets), math.inf) <= start - slack - _WARM_UP:
                frames = _decoded(packets, start - slack)
                return list(_timed(frames, source.origin, end + slack + _MARGIN))
        lead *= 4


def _timed(frames: Iterator[av.AudioFrame], origin: float, end: float) -> Iterator[_Piece]:
    """Up to and with the first frame that starts after `end`."""
    due = None
    for frame in frames:
        time = _time(frame, origin if due is None else due)
        if due is not None and (abs(time - due) < LEAST_GAP or time < due - RESTART):
            time = due
        due = time + frame.samples / frame.sample_rate
        yield _Piece(frame, time, due)
        if time >= end:
            return


def _timeline(media: Media, stream: int) -> Timeline | None:
    return _find_timeline(media.whole, stream, settled_stamp(media.path))


@lru_cache(maxsize=128)
def _find_timeline(media: Media, stream: int, stamp: int) -> Timeline | None:
    """It decodes the track, since a container takes a packet's length from the same timestamps."""
    found: list[tuple[float, float]] = []
    with media.open() as file, open_container(file) as container:
        for packet in container.demux(container.streams[stream]):
            with suppress(av.FFmpegError):  # Damage matters only where it is read.
                frames = (frame for frame in packet.decode() if isinstance(frame, av.AudioFrame))
                found += map(_stamp_and_length, frames)
    stamps, lengths = np.array(found).reshape(-1, 2).T
    return corrected(stamps, lengths)


def _retimed(pieces: list[_Piece], timeline: Timeline) -> list[_Piece]:
    """Timestamps can repeat, so the pieces are put where most of theirs match the timeline's."""
    stamps = np.array([_time(piece.frame, math.nan) for piece in pieces])
    stamped = np.flatnonzero(~np.isnan(stamps))
    if not len(stamped):
        return pieces
    middle = stamped[len(stamped) // 2]
    numbers = np.flatnonzero(timeline.stamps == stamps[middle])[:, None]
    numbers = numbers + np.arange(len(pieces)) - middle
    if not len(numbers):
        return pieces
    best = (timeline.stamps.take(numbers, mode="clip") == stamps).sum(axis=1).argmax()
    return [
        _Piece(piece.frame, timeline.starts[number], timeline.ends[number])
        for piece, number in zip(pieces, numbers[best], strict=True)
        if 0 <= number < len(timeline.starts)
    ]


def _time(item: av.Packet | av.AudioFrame, default: float) -> float:
    return default if item.pts is None or not item.time_base else float(item.pts * item.time_base)


def _first_time(track: av.AudioStream) -> float:
    return float((track.start_time or 0) * (track.time_base or 0))


def _length(packet: av.Packet) -> float:
    return float((packet.duration or 0) * (packet.time_base or 0))


def _stamp_and_length(frame: av.AudioFrame) -> tuple[float, float]:
    return _time(frame, math.nan), frame.samples / frame.sample_rate


def _decoded(packets: Iterator[av.Packet], start: float) -> Iterator[av.AudioFrame]:
    time, begun = math.inf, False
    for packet in packets:
        time = _time(packet, time)
        length = _length(packet)
        begun = begun or not length or time + length >= start - _WARM_UP
        if begun:
            try:
                yield from packet.decode()
            except av.InvalidDataError:
                if time + length > start:  # before it, a seek may have split a packet
                    raise


def _runs(pieces: list[_Piece], channels: int, given: np.ndarray | None) -> list[_Run]:
    runs: list[_Run] = []
    kind = None
    for frame, start, end in pieces:
        if kind != (kind := (frame.format.name, frame.layout.name, frame.sample_rate)):
            to_floats = av.AudioResampler("flt")  # broadcasts change their layout midway
            matrix = mixing_matrix([channel.name for channel in frame.layout.channels], channels)
            if given is not None and given.shape == matrix.shape:
                matrix = given
        if not (runs and runs[-1].end == start and runs[-1].rate == frame.sample_rate):
            runs.append(_Run(start, start, frame.sample_rate, []))
        runs[-1].end, frame.pts = end, None
        for floats in to_floats.resample(frame):
            # Before any filter, which would spread one bad value over its neighbours.
            interleaved = in_range(floats.to_ndarray()).reshape(floats.samples, -1)
            runs[-1].pieces.append(matrix @ interleaved.T)
    return runs
