"""Decoding still images, upright and in sRGB."""

import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from mm.common.errors import first_line
from mm.media.base import MAX_SOURCE_PIXELS, ClipError, Facts, Framing, Media, check_source_size
from mm.media.colour import flatten_alpha

# Pillow knows more, but some of its readers start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "AVIF", "GIF")
_TURNED = (5, 6, 7, 8)  # EXIF orientations that swap the sides

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have our own limit


@contextmanager
def _opened(media: Media) -> Iterator[Image.Image]:
    with media.open() as file:
        try:
            with Image.open(file, formats=_FORMATS) as image:
                check_source_size(media.name, image.height, image.width)
                yield image
        except ClipError:
            raise
        except Image.DecompressionBombError:
            reason = f"it is above the limit of {MAX_SOURCE_PIXELS:,} pixels a frame"
            raise ClipError(media.name, reason) from None
        except UnidentifiedImageError:
            raise ClipError(media.name, f"it is none of {', '.join(_FORMATS)}") from None
        except (OSError, ValueError, SyntaxError) as error:
            raise ClipError(media.name, f"the image is damaged ({first_line(error)})") from None


def probe_image(media: Media) -> Facts:
    with _opened(media) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in _TURNED
        # Pillow's TIFF reader has already applied the turn to the size.
        width, height = image.size[::-1] if turned and image.format != "TIFF" else image.size
        return Facts(height, width, 0.0)


def read_image(media: Media, framing: Framing) -> np.ndarray:
    """[1, H, W, 3] bytes."""
    if framing.frames > 1:
        raise ClipError(media.name, f"it is a still image, not {framing.frames} frames")
    return fit(open_image(media), framing)


def open_image(media: Media) -> Image.Image:
    with _opened(media) as stored:
        return upright(stored)


def upright(image: Image.Image) -> Image.Image:
    return _in_srgb(ImageOps.exif_transpose(image))


def fit(image: Image.Image, framing: Framing) -> np.ndarray:
    """[1, H, W, 3] bytes."""
    height, width = framing.cover(image.height, image.width)
    scaled = np.asarray(image.resize((width, height), Image.Resampling.LANCZOS))
    return scaled[framing.window(height, width)][None].copy()


def _in_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.fromarray(flatten_alpha(np.asarray(image.convert("RGBA"))))
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(OSError, ImageCms.PyCMSError):  # viewers, too, ignore a broken profile
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image.convert("RGB")
