"""Decoding video by timestamp. Frame counts, rates and durations in headers are not trusted."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, groupby
from typing import IO, Any

import av
import numpy as np
from av.codec.context import ThreadType
from av.container import InputContainer

from mm.common.errors import first_line
from mm.media.base import MAX_SOURCE_PIXELS, TIME_SLACK, ClipError, Media, check_source_size
from mm.media.colour import Converter
from mm.media.frames import Footage, Timed
from mm.media.masks import MaskStyle

# Playlists and scripts are left out: they make FFmpeg open other files and addresses.
_FORMATS = (
    "mov,matroska,avi,gif,apng,mpeg,mpegts,mpegvideo,flv,asf,ogg,mxf,ivf,nut,dv,rm,yuv4mpegpipe,"
    "wav,mp3,flac,aac,ac3,eac3,aiff,caf,w64,au,wv,ape,tta,amr,dts"
)
_SEEK_FROM_SECONDS = 1.0  # closer to the start, decoding on is as quick
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}  # FFmpeg's own drop the alpha channel


class Video(Footage):
    def __init__(
        self,
        media: Media,
        container: InputContainer,
        threads: int,
        exact: bool,
        mask: MaskStyle | None = None,
    ) -> None:
        self.media, self.container = media, container
        self.name = name = media.name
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
        self._codec: Any = (codec := stream.codec_context)
        alpha = {key.lower(): value for key, value in stream.metadata.items()}.get("alpha_mode")
        if alpha == "1" and codec.name in _ALPHA_DECODERS:
            self._codec = av.VideoCodecContext.create(_ALPHA_DECODERS[codec.name], "r")
        # No other frame is predicted from those, so the blocks do not spread.
        hasty = {} if exact else {"skip_loop_filter": "noref"}
        self._codec.options = {"max_pixels": str(MAX_SOURCE_PIXELS), **hasty}
        self._codec.thread_type, self._codec.thread_count = ThreadType.AUTO, threads
        self.tick = float(stream.time_base or 1)
        self.usual_gap = 1 / float(stream.guessed_rate or stream.average_rate or 25)
        # AVI stores no display times, and those that FFmpeg invents can be out of order.
        self.by_order = container.format.name == "avi"

        self._decoded = self._decode()
        first = next(self._decoded, None)
        if first is None:
            raise ClipError(name, "it holds no frames")
        self.first, self.origin = first, self._stamp(first) or 0
        self.converter = Converter(first, float(stream.sample_aspect_ratio or 1), mask)
        check_source_size(name, *self.converter.displayed_size(first))
        self.revision = int(first.interlaced_frame or self._codec is not codec)

    @property
    def start_time(self) -> float:
        """When the first frame is shown, on the clock that the file's streams share."""
        return ((self.stream.start_time or 0) if self.by_order else self.origin) * self.tick

    def _decode(self) -> Iterator[av.VideoFrame]:
        for packet in self.container.demux(self.stream):
            yield from self._codec.decode(packet)

    def _stamp(self, item: av.VideoFrame | av.Packet) -> int | None:
        return item.dts if self.by_order or item.pts is None else item.pts

    def _timed(self, frames: Iterator[av.VideoFrame]) -> Iterator[Timed]:
        previous, gap = None, self.usual_gap
        for frame in frames:
            stamp = self._stamp(frame)
            time = None if stamp is None else (stamp - self.origin) * self.tick
            if time is None or (previous is not None and time <= previous):
                time = 0.0 if previous is None else previous + gap
            gap = gap if previous is None else time - previous
            previous = time
            yield Timed(time, self._duration(frame.duration, gap), frame)

    def _duration(self, ticks: int | None, fallback: float) -> float:
        return ticks * self.tick if ticks and ticks * self.tick > TIME_SLACK else fallback

    def frames_from(self, start: float) -> Iterator[Timed]:
        frames = self._seek(start)
        return _deinterlaced(frames) if self.first.interlaced_frame else frames

    def _seek(self, start: float) -> Iterator[Timed]:
        if start < _SEEK_FROM_SECONDS:
            return self._timed(chain([self.first], self._decoded))
        margin = 0.0
        while True:  # containers without an index can land late, so back off until they do not
            target = start - margin
            self.container.seek(self.origin + int(max(target, -1) / self.tick), stream=self.stream)
            self._codec.flush_buffers()
            frames = self._timed(self._decode())
            head = next(frames, None)
            if head and (head.time <= start or target < 0):
                return chain([head], frames)
            if target < 0:
                raise ClipError(self.name, "it holds no frames after a seek")
            margin = 2 * margin + 1

    def _packets(self, container: InputContainer) -> Iterator[tuple[int, int]]:
        """The stamp and duration of each frame from here on, in the order of decoding."""
        for packet in container.demux(container.streams[self.stream.index]):
            stamp = self._stamp(packet)
            if stamp is not None and not packet.is_discard and not packet.is_corrupt:
                yield stamp, packet.duration or 0

    def _all_packets(self) -> Iterator[tuple[int, int]]:
        """From a second opening: in a GIF, among others, a seek back to the start finds nothing."""
        with self.media.open() as file, open_container(file) as container:
            yield from self._packets(container)

    def seconds(self) -> float:
        """Measured from the last packets. A cut-off file has none where its header says it ends."""
        origin = (self.stream.start_time or 0) if self.by_order else self.origin
        if (stated := (self.container.duration or 0) / av.time_base) > 2:
            with suppress(av.FFmpegError):
                self.container.seek(origin + int((stated - 1) / self.tick), stream=self.stream)
                if seconds := self._end(self._packets(self.container), origin):
                    return seconds
        return self._end(self._all_packets(), origin)

    def _end(self, packets: Iterator[tuple[int, int]], origin: int) -> float:
        last = before = (origin, 0)
        for packet in packets:
            before, last = sorted([before, last, packet])[1:]
        if last[0] <= origin:
            return 0.0
        gap = (last[0] - before[0]) * self.tick if before[0] > origin else self.usual_gap
        return (last[0] - origin) * self.tick + self._duration(last[1], gap)

    def frame_rate(self) -> float:
        """The usual one, since counting the frames would read the whole file."""
        return 1 / self.usual_gap

    def times(self) -> np.ndarray:
        stamps = np.unique(np.fromiter((stamp for stamp, _ in self._all_packets()), np.int64))
        stamps = stamps if self.by_order else stamps[stamps >= self.origin]
        return (stamps - stamps[:1]) * self.tick


def _deinterlaced(frames: Iterator[Timed]) -> Iterator[Timed]:
    """One picture for each frame, at the time of its first field."""
    waiting = deque[Timed]()

    def ready() -> Iterator[Timed]:
        with suppress(av.BlockingIOError, av.EOFError):
            while isinstance(frame := graph.pull(), av.VideoFrame):
                timed = waiting.popleft()
                yield timed if timed.frame.is_corrupt else timed._replace(frame=frame)

    for size, run in groupby(
        frames, lambda f: (f.frame.width, f.frame.height, f.frame.format.name)
    ):
        graph = av.filter.Graph()
        source = graph.add("buffer", "video_size={}x{}:pix_fmt={}:time_base=1".format(*size))
        bwdif = graph.add("bwdif", "mode=send_frame:deint=interlaced")
        graph.link_nodes(source, bwdif, graph.add("buffersink")).configure()
        for timed in run:
            waiting.append(timed)
            graph.push(timed.frame)
            yield from ready()
        graph.push(None)
        yield from ready()


def open_container(file: IO[bytes]) -> InputContainer:
    options = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
    return av.open(file, "r", container_options=options, metadata_errors="ignore")


@contextmanager
def open_video(
    media: Media, threads: int, exact: bool, mask: MaskStyle | None = None
) -> Iterator[Video]:
    with media.open() as file:
        try:
            with open_container(file) as container:
                yield Video(media, container, threads, exact, mask)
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
