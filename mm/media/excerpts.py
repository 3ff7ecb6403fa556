"""Videos that stand for a part of another file, frame for frame, and say where in it they begin."""

import re
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange

from mm.media.frames import Footage
from mm.media.video import Video

_TAG = re.compile(r"mm: begins at (\d{1,8}\.\d{1,12}) s of its source")
# Without B-frames, each packet's time is its frame's, however uneven the times are.
_OPTIONS = {"crf": "10", "preset": "veryfast", "bf": "0", "x264-params": "cpu-independent=1"}


def source_start(footage: Footage | None) -> float:
    """The time in its source of an excerpt's first frame. Zero for any other file."""
    comment = footage.container.metadata.get("comment", "") if isinstance(footage, Video) else ""
    return float(found[1]) if (found := _TAG.fullmatch(comment)) else 0.0


def write_excerpt(
    path: Path, frames: Iterable[tuple[float, float, np.ndarray]], tick: Fraction
) -> None:
    """Each frame is its time in the source, its duration, and grey bytes with even sides.

    With the source's own `tick`, the times stay exact, so a reader chooses the same frames in both.
    """
    with path.open("wb") as file, av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", options=_OPTIONS)
        stream.time_base = stream.codec_context.time_base = tick
        stream.pix_fmt = "yuv420p"
        stream.codec_context.color_range = ColorRange.MPEG
        durations: dict[int | None, int] = {}

        def encode(frame: av.VideoFrame | None) -> None:
            for packet in stream.encode(frame):
                packet.duration = durations.pop(packet.pts)
                container.mux(packet)

        first, stamp = 0.0, -1
        for time, duration, picture in frames:
            if stamp < 0:
                first = time
                stream.height, stream.width = picture.shape
                container.metadata["comment"] = f"mm: begins at {first:.12f} s of its source"
            frame = av.VideoFrame.from_ndarray(picture, "gray").reformat(
                format="yuv420p", src_color_range=ColorRange.JPEG, dst_color_range=ColorRange.MPEG
            )
            stamp = max(stamp + 1, round((time - first) / tick))
            frame.pts, frame.time_base = stamp, tick
            durations[stamp] = max(1, round(duration / tick))
            encode(frame)
        encode(None)
