"""Reading one video or image, whichever it is."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.common.memo import settled_stamp
from mm.config.shapes import check_size
from mm.media import images
from mm.media.alignment import Retimed, with_repeats
from mm.media.base import Framing, Media, suffix_of
from mm.media.frames import Footage, read_footage
from mm.media.masks import MaskStyle
from mm.media.sequences import Animation, FrameFolder, is_animated
from mm.media.video import open_video


@contextmanager
def open_footage(
    media: Media, threads: int = 0, exact: bool = True, mask: MaskStyle | None = None
) -> Iterator[Footage | None]:
    """None for a still image. With no `threads`, the decoder takes all cores.

    Unless `exact`, it saves time by leaving some frames slightly blocky.
    """
    if media.is_folder:
        yield FrameFolder(media, mask)
    elif media.is_image:
        with images.opened(media) as image:
            yield Animation(image, mask) if is_animated(image) else None
    else:
        with open_video(media, threads, exact, mask) as video:
            yield video


def frame_times(media: Media) -> np.ndarray:
    """When each frame of its whole file is shown. The last few files are remembered."""
    return _frame_times(media.whole, settled_stamp(media.path))


@lru_cache(maxsize=256)
def _frame_times(media: Media, stamp: int) -> np.ndarray:
    with open_footage(media, threads=1) as footage:
        return footage.times() if footage else np.zeros(1)


def times_beside(media: Media, clip_frames: int = 0) -> np.ndarray:
    """Its frames' times as a tool wrote them, to be compared with a clip of this many frames.

    GIF and WebP store a run of equal frames as one longer frame.
    """
    times = frame_times(media)
    if len(times) in (1, clip_frames) or not (media.is_image or suffix_of(media.file) == ".gif"):
        return times
    return with_repeats(times, _seconds(media.whole, settled_stamp(media.path)))


@lru_cache(maxsize=256)
def _seconds(media: Media, stamp: int) -> float:
    with open_footage(media, threads=1) as footage:
        return footage.seconds() if footage else 0.0


def read_frames(media: Media, framing: Framing, mask: MaskStyle | None = None) -> np.ndarray:
    """[T, H, W, 3] bytes."""
    framing = framing._replace(stretch=media.stretch)
    with open_footage(media, mask=mask) as footage:
        if footage and media.clock:
            own_times = times_beside(media, len(times := frame_times(media.clock)))
            footage = Retimed(footage, frame_times(media), own_times, times)
        if footage:
            return read_footage(footage, media, framing)
    return images.read_image(media, framing, mask)


def channels_first(frames: np.ndarray) -> Tensor:
    return torch.from_numpy(frames).permute(3, 0, 1, 2)


def read_clip(
    path: str | os.PathLike[str],
    *,
    frames: int,
    height: int,
    width: int,
    fps: float = 16,
    start: float = 0,
) -> Tensor:
    """Float [3, T, H, W] in -1..1, centre-cropped and never stretched.

    Frame i is the one shown `start + i / fps` seconds into the clip. Raises `mm.UserError`, with
    the file's name and the cause, if the file cannot give them all.
    """
    check_size((frames, height, width), ("frames", "height", "width"))
    if not (0 < fps < np.inf and 0 <= start < 1e9):
        raise UserError(f"fps={fps} must be above 0, and start={start} must be 0 or more.")
    media = Media(f"{Path(path)}/", rate=fps) if os.path.isdir(path) else Media(os.fspath(path))  # noqa: PTH112
    pixels = read_frames(media, Framing(frames, height, width, fps, start))
    # Not as_floats: on the host, its temporaries take several times as long.
    clip = np.divide(pixels.transpose(3, 0, 1, 2), np.float32(127.5), order="C")
    clip -= 1
    return torch.from_numpy(clip)
