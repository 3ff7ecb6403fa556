"""Masks as editors and segmenters save them, read so that white is what is marked.

Stored pixels are [H, W, 4] bytes with alpha, or [H, W] for grey of more than 8 bits.
"""

from collections import Counter
from collections.abc import Iterable
from itertools import product
from typing import Literal, NamedTuple

import numpy as np
from av import VideoFrame
from av.video.reformatter import Interpolation
from PIL import Image

# What white means: inpainting generates it or keeps it, or the loss counts there.
Meaning = Literal["generate", "keep", "loss"]
# What the opaque part is: paint of one colour or of several, any picture, or a picture that
# ComfyUI's mask editor saved.
Opaque = Literal["paint", "paints", "picture", "edited"]

_ONE_COLOUR = 16  # levels by which compression may vary it
_PAINTS = 8  # more colours than these make a picture
_NEARLY_ALL, _LEAST_SUBJECT = 0.999, 0.03  # of the opaque part
_EDGE = 4  # pixels
_SAMPLED_PIXELS = 1 << 16
# Objects' numbers stay below these levels. Anything brighter in a loss mask is a weight.
_NUMBERS_BELOW = {"generate": 128, "keep": 128, "loss": 32}
_FIRST_NUMBER_BELOW = 32  # A mask with no such dark area is a soft one.
_EXACT = Interpolation.POINT | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT


def pixels_of_image(image: Image.Image) -> np.ndarray:
    if image.mode.startswith("I"):
        return np.asarray(image)
    if image.mode == "F":
        return np.asarray(image) * 65535
    return np.asarray(image.convert("RGBA"))


def pixels_of_frame(frame: VideoFrame) -> np.ndarray:
    if frame.format.name == "gray":  # A conversion might take it for limited range.
        return pixels_of_image(Image.fromarray(frame.to_ndarray()))
    is_deep_grey = frame.format.name.startswith("gray")
    return frame.reformat(
        format="gray16le" if is_deep_grey else "rgba",
        src_color_range=frame.color_range,
        interpolation=_EXACT,
    ).to_ndarray()


def _over_black(rgba: np.ndarray) -> np.ndarray:
    return ((rgba[..., :3] * rgba[..., 3:].astype(np.uint16) + 127) // 255).astype(np.uint8)


def brightness(pixels: np.ndarray) -> np.ndarray:
    """[H, W] from 0 to 255: the brightest channel, with transparency as black."""
    if pixels.ndim == 2:
        return pixels / np.float32(257)
    red, green, blue = np.moveaxis(_over_black(pixels), -1, 0)
    return np.maximum(np.maximum(red, green), blue)


class MaskStyle(NamedTuple):
    """How every frame of one file is turned into a mask."""

    marked: Literal["bright", "opaque", "transparent"] = "bright"
    white_above: int | None = None  # for objects that have numbers or colours
    inverted: bool = False  # left to the caller, after scaling

    def applies(self, has_alpha: bool) -> bool:
        """Otherwise the frame is decoded like any other picture."""
        return has_alpha or self.marked != "bright" or self.white_above is not None

    def apply(self, pixels: np.ndarray) -> np.ndarray:
        """[H, W, 3] bytes."""
        if self.white_above is not None:
            grey = np.where(brightness(pixels) > self.white_above, 255, 0)
        elif self.marked == "bright" or pixels.ndim == 2:
            grey = brightness(pixels)
        else:
            grey = pixels[..., 3] if self.marked == "opaque" else 255 - pixels[..., 3]
        return np.repeat(grey.astype(np.uint8)[..., None], 3, axis=-1)


class MaskContent(NamedTuple):
    """What a file holds, judged from several frames together."""

    opaque: Opaque | None = None  # None if its transparency has no shape
    highest_number: float | None = None  # as a brightness, if it has dark, flat objects on black
    coloured_objects: bool = False

    @property
    def revision(self) -> int:
        """Above 0 if release 0.2 may have read it otherwise. See `Facts`."""
        if self.opaque in ("picture", "edited"):
            return 1
        return int(self.style("generate").white_above is not None)

    def style(self, meaning: Meaning) -> MaskStyle:
        """A picture's missing part is to be generated, and the part that is there is to be learnt.

        In ComfyUI's editor, the missing part is the one that the user painted, whatever for.
        """
        if self.opaque == "picture" and meaning == "loss":
            return MaskStyle("opaque")
        if self.opaque in ("picture", "edited"):
            return MaskStyle("transparent")
        inverted = meaning == "keep"
        if self.opaque == "paint":
            return MaskStyle("opaque", None, inverted)
        if self.coloured_objects:
            return MaskStyle("bright", _ONE_COLOUR, inverted)
        if self.highest_number is not None and self.highest_number < _NUMBERS_BELOW[meaning]:
            return MaskStyle("bright", 0, inverted)
        return MaskStyle("bright", None, inverted)


def content_of(frames: Iterable[np.ndarray], has_alpha: bool, lossless: bool) -> MaskContent:
    """From stored pixels. Most masks are decided by the first frame that marks anything."""
    votes = Counter[Opaque]()
    highest = 0.0
    has_black = False
    count = lit = flat = 0
    has_sharp_number = False
    coloured = False
    for pixels in frames:
        count += 1
        if has_alpha and pixels.ndim == 3 and np.ptp(pixels[..., 3]) > _ONE_COLOUR:
            votes[_what_is_opaque(pixels)] += 1
        levels = brightness(pixels)
        highest = max(highest, float(levels.max()))
        has_black = has_black or not levels.all()
        coloured = coloured or (lossless and _has_coloured_objects(pixels, levels))
        lit += int(np.count_nonzero(levels))
        flat += _flat_pixels(levels, levels > 0)
        if highest < max(_NUMBERS_BELOW.values()):
            has_sharp_number = has_sharp_number or _has_sharp_number(levels)
        elif not has_alpha:
            break
    # Noise on black differs from pixel to pixel, and objects do not.
    has_objects = (has_black and 2 * flat > lit) or (count == 1 and highest <= 1)
    are_numbers = 0 < highest < _FIRST_NUMBER_BELOW or has_sharp_number
    numbered = lossless and has_objects and are_numbers
    opaque = votes.most_common(1)[0][0] if votes else None
    return MaskContent(opaque, highest if numbered else None, coloured)


def _flat_pixels(levels: np.ndarray, among: np.ndarray) -> int:
    """How many equal their neighbours to the right and below."""
    inner = levels[:-1, :-1]
    same = (inner == levels[:-1, 1:]) & (inner == levels[1:, :-1])
    return int(np.count_nonzero(same & among[:-1, :-1]))


def _has_sharp_number(levels: np.ndarray) -> bool:
    """A ramp or a feathered edge has dark areas too, but most of its steps are not from black."""
    if not _flat_pixels(levels, (levels > 0) & (levels < _FIRST_NUMBER_BELOW)):
        return False

    def steps(values: np.ndarray) -> int:
        return sum(int(np.count_nonzero(np.diff(values, axis=axis))) for axis in (0, 1))

    return 2 * steps(levels > 0) > steps(levels)


def _has_coloured_objects(pixels: np.ndarray, levels: np.ndarray) -> bool:
    """As in the palettes of DAVIS and Pascal VOC, whose first object is dark red."""
    dim = (levels > _ONE_COLOUR) & (levels < 255 - _ONE_COLOUR)
    if pixels.ndim == 2 or 2 * _flat_pixels(levels, dim) <= np.count_nonzero(dim):
        return False
    return bool(np.ptp(pixels[dim][:, :3], axis=-1).max() > _ONE_COLOUR)


def _sampled(rgba: np.ndarray, where: np.ndarray) -> np.ndarray:
    colours = rgba[where][:, :3]
    return colours[:: 1 + len(colours) // _SAMPLED_PIXELS].astype(np.int32)


def _away_from_edges(area: np.ndarray) -> np.ndarray:
    """Compression disturbs the colours there. A thin area is left as it is."""
    inner = area.copy()
    for shift in product((-_EDGE, 0, _EDGE), repeat=2):
        inner &= np.roll(area, shift, (0, 1))
    return inner if inner.any() else area


def _is_detailed(colours: np.ndarray) -> bool:
    _, counts = np.unique(colours @ [1 << 16, 1 << 8, 1], return_counts=True)
    return bool(np.sort(counts)[-_PAINTS:].sum() < 0.9 * len(colours))


def _what_is_opaque(rgba: np.ndarray) -> Opaque:
    opacity = rgba[..., 3]
    is_solid = opacity >= int(opacity.max()) - 2
    solid = _sampled(rgba, is_solid)
    inner = _sampled(rgba, _away_from_edges(is_solid))
    if (inner.min(axis=1) >= 255 - 2 * _ONE_COLOUR).mean() > _NEARLY_ALL:
        return "paint"
    # Nobody paints all round the edge in a colour. That is a plain picture with a hole in it.
    edge = np.concatenate([is_solid[0], is_solid[-1], is_solid[:, 0], is_solid[:, -1]])
    if edge.mean() > 0.75:
        return "picture"
    usual = np.median(solid, axis=0)
    is_usual = np.abs(solid - usual).max(axis=1) <= _ONE_COLOUR
    is_plain = (np.abs(inner - usual).max(axis=1) <= 2 * _ONE_COLOUR).mean() > _NEARLY_ALL
    if usual.max() > 192 and is_usual.mean() > 0.9 and is_plain:
        return "paint"
    # A small subject on a plain backdrop is a picture too. On black, it may be a soft mask.
    subject = inner[np.abs(inner - usual).max(axis=1) > _ONE_COLOUR]
    has_subject = usual.max() > _ONE_COLOUR and len(subject) > _LEAST_SUBJECT * len(inner)
    if _is_detailed(solid) or (has_subject and _is_detailed(subject)):
        return "picture"
    return "paint" if is_usual.mean() > 0.99 else "paints"
