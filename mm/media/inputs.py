"""A picture or video that a user gives to sampling: a file, a folder of frames, or an array."""

import math
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from mm.common.errors import UserError, first_line
from mm.media.alignment import Timing, stretch_to
from mm.media.audio import read_audio
from mm.media.base import TIME_SLACK, Framing, Media, check_source_size
from mm.media.clips import channels_first, frame_times, read_frames, times_beside
from mm.media.images import fit, open_image, upright
from mm.media.masks import MaskStyle, content_of, pixels_of_image
from mm.media.probing import probe

Source = str | os.PathLike[str] | Image.Image | np.ndarray


class Input:
    """An array has no frame rate, so its frames are taken one for one."""

    def __init__(self, source: Source, name: str, fps: float, is_mask: bool = False) -> None:
        """`name` is what the user calls it. A mask's file is left to `read_condition_file`."""
        self._stretch = 1.0
        self.name, self._fps = name, fps
        self.picture: Image.Image | None = None  # if it is a still, uncropped
        self._array: np.ndarray | None = None
        self.media: Media | None = None  # unless it is an array or a PIL image
        if isinstance(source, Image.Image):
            style = _style_of([pixels_of_image(source)]) if is_mask else None
            self.picture, self.frames = upright(source, style), 1
            self.size = self.picture.height, self.picture.width
            return
        if not isinstance(source, np.ndarray):
            self.name = f"{name} {os.fspath(source)}"
            if Path(source).suffix.lower() != ".npy":
                self._open(Path(source))
                return
            source = self._load(Path(source))
        self._array = self._checked(source)
        if is_mask and self._array.dtype == np.uint8 and self._array.shape[3] == 1:
            grey = self._array[..., 0]
            if _style_of(frame.astype(np.uint16) * 257 for frame in grey).white_above is not None:
                self._array = self._array > 0
        self.frames, self.size = len(self._array), (self._array.shape[1], self._array.shape[2])

    def _open(self, path: Path) -> None:
        media = Media(f"{path}/", rate=self._fps) if path.is_dir() else Media(str(path))
        facts = probe(media)
        self.media, self.size = media, (facts.height, facts.width)
        self.frames = self._frames_in(facts.seconds)
        if media.is_image and not facts.seconds:
            self.picture = open_image(media)

    def _load(self, path: Path) -> np.ndarray:
        try:
            return np.lib.format.open_memmap(path, "r")  # which never unpickles
        except (OSError, ValueError, EOFError) as error:
            raise UserError(f"{self.name} cannot be read: {first_line(error)}") from None

    def _checked(self, array: np.ndarray) -> np.ndarray:
        if array.ndim == 2 or (array.ndim == 3 and array.shape[2] != 3):
            array = array[..., None]  # grey, as a mask is
        array = array[None] if array.ndim == 3 else array
        known = array.dtype.kind in "fb" or array.dtype == np.uint8
        if array.ndim != 4 or array.shape[3] not in (1, 3) or not array.size or not known:
            raise UserError(
                f"{self.name} should be [frames, height, width, 3], as floats in 0..1 or as bytes, "
                f"and is {list(array.shape)} of {array.dtype}."
            )
        check_source_size(self.name, *array.shape[1:3])
        return array

    def line_up_with(self, clip: "Input") -> None:
        """As a control or a mask does with its clip in training, if it was made from this one."""
        self._stretch = stretch_to(self.size, clip.size) or 1.0
        if not self.media:
            return
        self.media = self.media._replace(stretch=self._stretch)
        if not clip.media or self.picture or clip.picture:
            return
        clip_times = frame_times(clip.media)
        times = times_beside(self.media, len(clip_times))
        if Timing.of(times).needs_clock_of(Timing.of(clip_times)):
            self.media = self.media._replace(clock=clip.media)
            self.frames = clip.frames
            if len(times) < len(clip_times):
                self.frames = self._frames_in(clip_times[len(times)])

    def _frames_in(self, seconds: float) -> int:
        return max(1, math.ceil((seconds - TIME_SLACK) * self._fps))

    def framing(self, frames: int, height: int, width: int, last: bool = False) -> Framing:
        if frames > self.frames:
            raise UserError(
                f"{self.name} has {self.frames} frame(s) at {self._fps:g} fps, and {frames} are "
                "needed. Give a longer one, or lower --frames."
            )
        start = (self.frames - frames) / self._fps if last else 0.0
        return Framing(frames, height, width, self._fps, start, stretch=self._stretch)

    def read(self, frames: int, height: int, width: int, last: bool = False) -> Tensor:
        """Its first frames or its `last`, centre-cropped: [3, frames, H, W] in -1..1."""
        framing = self.framing(frames, height, width, last)
        if self._array is not None:
            return _fitted(self._values((self.frames - frames) * last, frames), framing)
        if self.picture:
            return channels_first(fit(self.picture, framing)) / 127.5 - 1
        assert self.media
        return channels_first(read_frames(self.media, framing)) / 127.5 - 1

    def sound(self, frames: int, rate: int, channels: int) -> Tensor | None:
        framing = Framing(frames, 1, 1, self._fps)
        samples = read_audio(self.media, framing, rate, channels) if self.media else None
        return None if samples is None else torch.from_numpy(samples)

    def _values(self, start: int, frames: int) -> Tensor:
        assert self._array is not None
        values = np.array(self._array[start : start + frames], np.float32)
        values /= 255 if self._array.dtype == np.uint8 else 1
        if not (np.abs(values - 0.5) <= 0.55).all():
            raise UserError(f"{self.name} has values that are not within 0 to 1.")
        return channels_first(values).expand(3, -1, -1, -1) * 2 - 1


def _style_of(frames: Iterable[np.ndarray]) -> MaskStyle:
    return content_of(frames, has_alpha=True, lossless=True).style("generate")


def _fitted(pixels: Tensor, framing: Framing) -> Tensor:
    if (size := framing.cover(*pixels.shape[2:])) != pixels.shape[2:]:
        pixels = F.interpolate(pixels, size, mode="bicubic", antialias=True).clamp(-1, 1)
    return pixels[(..., *framing.window(*size))]
