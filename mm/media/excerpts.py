"""Files that stand for a part of another file, frame for frame, and say which part."""

import re
from collections.abc import Iterable
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import ColorRange
from PIL import Image, PngImagePlugin

from mm.media import images
from mm.media.base import Media
from mm.media.frames import Footage
from mm.media.video import Video

_NUMBER = r"(\d{1,8}\.\d{1,12})"
_TAG = re.compile(
    rf"mm: begins at {_NUMBER} s of its source, and covers {_NUMBER} to {_NUMBER} of its width "
    rf"and {_NUMBER} to {_NUMBER} of its height"
)
# Without B-frames, each packet's time is its frame's, however uneven the times are.
_OPTIONS = {"crf": "10", "preset": "veryfast", "bf": "0", "x264-params": "cpu-independent=1"}


class Excerpt(NamedTuple):
    """The part of its source that a file stands for. It is black outside these sides."""

    source_start: float = 0.0  # the time of its first frame
    left: float = 0.0  # The sides are shares of the picture's width and height.
    right: float = 1.0
    top: float = 0.0
    bottom: float = 1.0

    @classmethod
    def of(cls, media: Media, footage: Footage | None) -> "Excerpt":
        """From the file's comment. Any other file stands for all of its source."""
        comment = ""
        if isinstance(footage, Video):
            comment = footage.container.metadata.get("comment", "")
        elif footage is None:
            with images.opened(media) as image:
                comment = str(image.info.get("Comment", ""))
        return cls(*map(float, found.groups())) if (found := _TAG.fullmatch(comment)) else cls()

    @property
    def comment(self) -> str:
        return (
            f"mm: begins at {self.source_start:.12f} s of its source, and covers "
            f"{self.left:.6f} to {self.right:.6f} of its width and "
            f"{self.top:.6f} to {self.bottom:.6f} of its height"
        )


def write_still(path: Path, grey: np.ndarray, excerpt: Excerpt) -> None:
    tags = PngImagePlugin.PngInfo()
    tags.add_text("Comment", excerpt.comment)
    Image.fromarray(grey).save(path, "PNG", pnginfo=tags)


def write_video(
    path: Path, frames: Iterable[tuple[float, float, np.ndarray]], tick: Fraction, excerpt: Excerpt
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
                container.metadata["comment"] = excerpt._replace(source_start=first).comment
            frame = av.VideoFrame.from_ndarray(picture, "gray").reformat(
                format="yuv420p", src_color_range=ColorRange.JPEG, dst_color_range=ColorRange.MPEG
            )
            stamp = max(stamp + 1, round((time - first) / tick))
            frame.pts, frame.time_base = stamp, tick
            durations[stamp] = max(1, round(duration / tick))
            encode(frame)
        encode(None)
