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
from mm.media.masks import MaskStyle, pixels_of_image

# Pillow knows more, but some of its readers start other programs.
_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "TIFF", "AVIF", "GIF")
_HEIC = (b"ftypheic", b"ftypheix", b"ftyphevc", b"ftypmif1", b"ftypmsf1")
_TURNED = (5, 6, 7, 8)  # EXIF orientations that swap the sides

warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)  # we have our own limit


@contextmanager
def opened(media: Media) -> Iterator[Image.Image]:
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
            file.seek(4)
            heic = file.read(8) in _HEIC
            kind = "HEIC, which mm cannot read" if heic else f"none of {', '.join(_FORMATS)}"
            raise ClipError(media.name, f"it is {kind}. Convert it to JPEG or PNG") from None
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            raise ClipError(media.name, f"the image is damaged ({first_line(error)})") from None


def probe_image(media: Media) -> Facts:
    with opened(media) as image:
        turned = image.getexif().get(ExifTags.Base.Orientation) in _TURNED
        # Pillow's TIFF reader has already applied the turn to the size.
        width, height = image.size[::-1] if turned and image.format != "TIFF" else image.size
        return Facts(height, width, 0.0, revision=int(image.mode == "F"))


def read_image(media: Media, framing: Framing, mask: MaskStyle | None = None) -> np.ndarray:
    """[1, H, W, 3] bytes."""
    if framing.frames > 1:
        raise ClipError(media.name, f"it is a still image, not {framing.frames} frames")
    image = open_image(media, mask)
    if crop := media.span.crop:
        image = image.crop((crop.left, crop.top, crop.right, crop.bottom))
    return fit(image, framing)


def open_image(media: Media, mask: MaskStyle | None = None) -> Image.Image:
    with opened(media) as stored:
        if stored.mode == "F" and not (np.abs(np.asarray(stored) - 0.5) <= 0.55).all():
            raise ClipError(media.name, "its floating-point values are not within 0 to 1")
        return upright(stored, mask)


def upright(image: Image.Image, mask: MaskStyle | None = None) -> Image.Image:
    turned = ImageOps.exif_transpose(image)
    if mask and mask.applies(turned.has_transparency_data):
        return Image.fromarray(mask.apply(pixels_of_image(turned)))
    return _in_srgb(turned)


def fit(image: Image.Image, framing: Framing) -> np.ndarray:
    """[1, H, W, 3] bytes."""
    height, width = framing.cover(image.height, image.width)
    scaled = np.asarray(image.resize((width, height), Image.Resampling.LANCZOS))
    return scaled[framing.window(height, width)][None].copy()


def _in_srgb(image: Image.Image) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip to white
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode == "F":  # 0 to 1, which `convert` would turn black
        image = Image.fromarray((np.asarray(image) * 255).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.fromarray(flatten_alpha(np.asarray(image.convert("RGBA"))))
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(OSError, ImageCms.PyCMSError):  # viewers, too, ignore a broken profile
            source, srgb = io.BytesIO(profile), ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, source, srgb, outputMode="RGB") or image
    return image.convert("RGB")
