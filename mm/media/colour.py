"""Decoded frames of any pixel format, as upright 8-bit RGB at the sample's size."""

import struct
from typing import NamedTuple

import numpy as np
from av import VideoFrame
from av.video.reformatter import ColorRange, Colorspace, Interpolation, VideoReformatter
from PIL import Image

from mm.media.base import Framing
from mm.media.masks import MaskStyle, pixels_of_frame
from mm.media.span import Crop

BACKGROUND = 255  # shows through transparent pixels
_UNTAGGED, _BT2020_PRIMARIES, _PQ, _HLG = 2, 9, 16, 18  # FFmpeg's codes, from ITU-T H.273
# Bilinear widens with the ratio, so it does not alias. Without exact rounding, the fast
# converters darken the picture by a level or two.
_SCALER = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_BT2020_TO_BT709 = np.array(
    [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32
)
_REFERENCE_WHITE_NITS = 203
_ALL = (slice(None), slice(None))


class Orientation(NamedTuple):
    """From the stored picture to the displayed one: transpose first, then flip."""

    transpose: bool = False
    flip_rows: bool = False
    flip_columns: bool = False

    @classmethod
    def of(cls, frame: VideoFrame) -> "Orientation":
        # The matrix itself, because an angle cannot say that a front camera mirrored the picture.
        matrix = frame.side_data.get("DISPLAYMATRIX")
        if matrix is None:
            return cls()
        a, b, _, c, d, *_ = struct.unpack("9i", bytes(matrix))
        return cls(True, b < 0, c < 0) if abs(b) > abs(a) else cls(False, d < 0, a < 0)

    def apply(self, picture: np.ndarray) -> np.ndarray:
        picture = picture.swapaxes(0, 1) if self.transpose else picture
        return picture[:: -1 if self.flip_rows else 1, :: -1 if self.flip_columns else 1]


class Converter:
    """Converts the frames of one video, reusing the scaler."""

    def __init__(
        self, first: VideoFrame, pixel_aspect: float, mask: MaskStyle | None = None
    ) -> None:
        self._mask = mask
        self.orientation, self.pixel_aspect = Orientation.of(first), pixel_aspect
        self._scaler, self._grey_scaler = VideoReformatter(), VideoReformatter()

    def displayed_size(self, frame: VideoFrame) -> tuple[float, float]:
        size = (frame.height, frame.width * self.pixel_aspect)
        return size[::-1] if self.orientation.transpose else size

    def convert(self, frame: VideoFrame, framing: Framing, crop: Crop | None = None) -> np.ndarray:
        """[H, W, 3] bytes."""
        height, width = self.displayed_size(frame)
        covering = framing.cover(*(crop.size if crop else (height, width)))
        if not crop:
            return self.scaled(frame, covering, framing.window(*covering))
        # Cut before the last scaling, and round inwards, so that nothing outside bleeds in.
        scale = min(1, 2 * covering[0] / crop.size[0])
        size = max(1, round(height * scale)), max(1, round(width * scale))
        part = crop.within((round(height), round(width)), size)
        picture = Image.fromarray(np.ascontiguousarray(self.scaled(frame, size, part)))
        fitted = picture.resize(covering[::-1], Image.Resampling.BILINEAR)
        return np.asarray(fitted)[framing.window(*covering)]

    def grey(self, frame: VideoFrame, size: tuple[int, int]) -> np.ndarray:
        """[H, W] bytes: the displayed picture's luma, with black at 0."""
        height, width = size[::-1] if self.orientation.transpose else size
        scaled = self._grey_scaler.reformat(
            frame,
            width,
            height,
            "gray",
            src_color_range=frame.color_range,
            dst_color_range=ColorRange.JPEG,
            interpolation=Interpolation.AREA,
            threads=1,
        )
        return np.ascontiguousarray(self.orientation.apply(scaled.to_ndarray()))

    def scaled(
        self, frame: VideoFrame, size: tuple[int, int], part: tuple[slice, slice] = _ALL
    ) -> np.ndarray:
        """These rows and columns of the displayed picture, at a height and width."""
        height, width = size[::-1] if self.orientation.transpose else size
        if self._mask and self._mask.applies(has_alpha(frame)):
            frame = VideoFrame.from_ndarray(self._mask.apply(pixels_of_frame(frame)), "rgb24")
        hdr = frame.color_trc in (_PQ, _HLG)
        wide = hdr or frame.color_primaries == _BT2020_PRIMARIES
        alpha = has_alpha(frame)
        scaled = self._scaler.reformat(
            frame,
            width,
            height,
            "rgb48le" if wide else "rgba" if alpha else "gbrp",
            src_colorspace=_assumed_matrix(frame, wide),
            src_color_range=frame.color_range,
            interpolation=_SCALER,
            threads=1,
        )
        whole = scaled.to_ndarray() if wide or alpha else _from_planes(scaled)
        picture = self.orientation.apply(whole)[part]
        if wide:
            return _to_bt709(picture.astype(np.float32) / 65535, frame.color_trc)
        return flatten_alpha(picture) if alpha else picture


def has_alpha(frame: VideoFrame) -> bool:
    return frame.format.has_palette or any(c.is_alpha for c in frame.format.components)


def _from_planes(frame: VideoFrame) -> np.ndarray:
    """[H, W, 3] that stays planar in memory. FFmpeg scales to planes in under half the time."""
    green, blue, red = (
        np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)[:, : plane.width]
        for plane in frame.planes
    )
    return np.stack([red, green, blue]).transpose(1, 2, 0)


def _assumed_matrix(frame: VideoFrame, wide: bool) -> int | None:
    """The colour matrix that players assume for untagged video; None if the frame has a tag."""
    if frame.colorspace != _UNTAGGED or frame.format.is_rgb:
        return None
    if wide:
        return Colorspace.BT2020
    high_definition = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
    return Colorspace.ITU709 if high_definition else Colorspace.ITU601


def flatten_alpha(rgba: np.ndarray) -> np.ndarray:
    opacity = rgba[..., 3:].astype(np.uint16)
    return ((rgba[..., :3] * opacity + BACKGROUND * (255 - opacity) + 127) // 255).astype(np.uint8)


def _to_bt709(signal: np.ndarray, transfer: int) -> np.ndarray:
    """From BT.2020 RGB in 0..1. HDR highlights roll off into the standard range."""
    hdr = transfer in (_PQ, _HLG)
    if hdr:
        light = (_pq_nits(signal) if transfer == _PQ else _hlg_nits(signal)) / _REFERENCE_WHITE_NITS
    else:
        light = signal**2.4
    light = np.maximum(light @ _BT2020_TO_BT709.T, 0)
    if hdr:
        # One gain for all three channels keeps the hue. Below half of white nothing changes.
        peak = np.maximum(light.max(axis=-1, keepdims=True), 0.5)
        light *= (1 - 0.25 / peak) / peak
    return (np.minimum(light, 1) ** (1 / 2.4) * 255 + 0.5).astype(np.uint8)


def _pq_nits(signal: np.ndarray) -> np.ndarray:
    root = signal ** (32 / 2523)
    return 1e4 * (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (8192 / 1305)


def _hlg_nits(signal: np.ndarray) -> np.ndarray:
    """On the reference display of 1,000 nits."""
    bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
    scene = np.where(signal <= 0.5, signal**2 / 3, bright)
    luminance = scene @ np.array([0.2627, 0.6780, 0.0593], np.float32)
    return 1000 * scene * luminance[..., None] ** 0.2
