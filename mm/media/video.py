"""Decoding video by timestamp. Frame counts, rates and durations in headers are not trusted."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import IO, NamedTuple

import av
import numpy as np
from av.container import InputContainer

from mm.common.errors import first_line
from mm.media.base import (
    MAX_SOURCE_PIXELS,
    TIME_SLACK,
    ClipError,
    Facts,
    Framing,
    Media,
    check_source_size,
    too_short,
)
from mm.media.colour import Converter

# Playlists and scripts are left out: they make FFmpeg open other files and addresses.
_FORMATS = "mov,matroska,avi,gif,apng,mpeg,mpegts,mpegvideo,flv,asf,ogg,mxf,ivf,nut,wav,mp3,flac"
_SEEK_FROM_SECONDS = 1.0  # closer to the start, decoding on is as quick


class _Timed(NamedTuple):
    time: float  # seconds after the first frame
    duration: float
    frame: av.VideoFrame


class _Video:
    def __init__(self, name: str, container: InputContainer, threads: int) -> None:
        self.name, self.container = name, container
        cover_art = av.stream.Disposition.attached_pic
        streams = [s for s in container.streams.video if not s.disposition & cover_art]
        if not streams:
            raise ClipError(name, "it has no video stream")
        best = container.streams.best("video")
        self.stream = stream = next((s for s in streams if s is best), streams[0])
        if stream.codec_context is None:
            raise ClipError(name, "there is no decoder for its video codec")
        if stream.width and stream.height:
            check_source_size(name, stream.height, stream.width)
        stream.codec_context.options = {"max_pixels": str(MAX_SOURCE_PIXELS)}
        stream.thread_type, stream.thread_count = "AUTO", threads
        self.tick = float(stream.time_base or 1)
        self.usual_gap = 1 / float(stream.guessed_rate or stream.average_rate or 25)
        # AVI stores no display times, and those that FFmpeg invents can be out of order.
        self.by_order = container.format.name == "avi"

        self._decoded = container.decode(stream)
        first = next(self._decoded, None)
        if first is None:
            raise ClipError(name, "it holds no frames")
        self.first, self.origin = first, self._stamp(first) or 0
        self.converter = Converter(first, float(stream.sample_aspect_ratio or 1))
        check_source_size(name, *self.converter.displayed_size(first))

    def _stamp(self, item: av.VideoFrame | av.Packet) -> int | None:
        return item.dts if self.by_order or item.pts is None else item.pts

    def _timed(self, frames: Iterator[av.VideoFrame]) -> Iterator[_Timed]:
        previous, gap = None, self.usual_gap
        for frame in frames:
            stamp = self._stamp(frame)
            time = None if stamp is None else (stamp - self.origin) * self.tick
            if time is None or (previous is not None and time <= previous):
                time = 0.0 if previous is None else previous + gap
            gap = gap if previous is None else time - previous
            previous = time
            yield _Timed(time, self._duration(frame.duration, gap), frame)

    def _duration(self, ticks: int | None, fallback: float) -> float:
        return ticks * self.tick if ticks and ticks * self.tick > TIME_SLACK else fallback

    def frames_from(self, start: float) -> Iterator[_Timed]:
        """Frames in order, from one that is shown at or before `start`."""
        if start < _SEEK_FROM_SECONDS:
            return self._timed(chain([self.first], self._decoded))
        margin = 0.0
        while True:  # containers without an index can land late, so back off until they do not
            target = start - margin
            self.container.seek(self.origin + int(max(target, -1) / self.tick), stream=self.stream)
            frames = self._timed(self.container.decode(self.stream))
            head = next(frames, None)
            if head and (head.time <= start or target < 0):
                return chain([head], frames)
            if target < 0:
                raise ClipError(self.name, "it holds no frames after a seek")
            margin = 2 * margin + 1

    def seconds(self) -> float:
        """The duration, measured from the file's last packets. Zero for a single frame."""
        origin = (self.stream.start_time or 0) if self.by_order else self.origin
        stated = (self.container.duration or 0) / av.time_base
        # A cut-off file has nothing where its header says that it ends.
        for target in (stated - 1, -1) if stated > 2 else (-1,):
            try:
                self.container.seek(origin + int(target / self.tick), stream=self.stream)
            except av.FFmpegError:
                if target > 0:
                    continue
            last = before = (origin, 0)
            for packet in self.container.demux(self.stream):
                stamp = self._stamp(packet)
                if stamp is not None and not packet.is_discard and not packet.is_corrupt:
                    before, last = sorted([before, last, (stamp, packet.duration or 0)])[1:]
            if last[0] > origin:
                gap = (last[0] - before[0]) * self.tick if before[0] > origin else self.usual_gap
                return (last[0] - origin) * self.tick + self._duration(last[1], gap)
        return 0.0


@contextmanager
def _opened(media: Media, threads: int) -> Iterator[_Video]:
    with media.open() as file:
        try:
            options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
            with av.open(file, "r", container_options=options, metadata_errors="ignore") as opened:
                yield _Video(media.name, opened, threads)
        except (av.FFmpegError, OSError) as error:
            raise ClipError(media.name, _diagnose(file, error)) from None


def _diagnose(file: IO[bytes], error: Exception) -> str:
    file.seek(0)
    head = file.read(256)
    if head.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, not a video; run git lfs pull"
    if head.lstrip().lower().startswith((b"<html", b"<!doctype", b"<?xml", b"{")):
        return "it is a web page or other text, not a video; its download probably failed"
    return f"it cannot be decoded: damaged, cut off or not a video ({first_line(error)})"


def probe_video(media: Media) -> Facts:
    with _opened(media, threads=1) as video:
        height, width = video.converter.displayed_size(video.first)
        return Facts(round(height), round(width), video.seconds())


def read_video(media: Media, framing: Framing, threads: int = 0) -> np.ndarray:
    """[T, H, W, 3] bytes. Only two decoded frames are held at a time."""
    planes = np.empty((3, framing.frames, framing.height, framing.width), np.uint8)
    clip = planes.transpose(1, 2, 3, 0)  # as the scaler gives it, and as the models take it
    with _opened(media, threads) as video:
        frames = video.frames_from(framing.start)
        shown, upcoming, converted = next(frames), None, None
        for index in range(framing.frames):
            time = framing.start + index / framing.fps
            while shown.time < time - TIME_SLACK and (upcoming := upcoming or next(frames, None)):
                # The nearest frame; but a still of variable rate holds until its successor is due.
                if upcoming.time - time > min(time - shown.time, 0.5 / framing.fps) - 1e-9:
                    break
                shown, upcoming = upcoming, None
            end = shown.time + shown.duration
            if upcoming is None and time > max(shown.time + TIME_SLACK, end - TIME_SLACK):
                reason = too_short(end - framing.start, framing.frames, framing.fps)
                raise ClipError(media.name, reason)
            if shown.frame.is_corrupt:
                raise ClipError(media.name, f"its frame at {shown.time:.2f} s is damaged")
            if shown is not converted:
                picture = video.converter.convert(shown.frame, framing)
            clip[index], converted = picture, shown
    return clip
