"""Reading one video or image, whichever it is."""

import os

import numpy as np
import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.config.shapes import check_size
from mm.media.base import Facts, Framing, Media
from mm.media.images import probe_image, read_image
from mm.media.video import probe_video, read_video


def probe(media: Media) -> Facts:
    return probe_image(media) if media.is_image else probe_video(media)


def read_frames(media: Media, framing: Framing) -> np.ndarray:
    """[T, H, W, 3] bytes."""
    return read_image(media, framing) if media.is_image else read_video(media, framing)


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
    pixels = read_frames(Media(os.fspath(path)), Framing(frames, height, width, fps, start))
    # Not as_floats: on the host, its temporaries take several times as long.
    clip = np.divide(pixels.transpose(3, 0, 1, 2), np.float32(127.5), order="C")
    clip -= 1
    return torch.from_numpy(clip)
