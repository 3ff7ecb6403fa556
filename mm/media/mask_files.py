"""Looking through a mask's file, to tell once for all of its frames how it is to be read."""

import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path

import numpy as np
from PIL import Image, ImageSequence

from mm.common.memo import settled_stamp
from mm.media.base import TIME_SLACK, Media
from mm.media.colour import has_alpha
from mm.media.images import opened
from mm.media.masks import MaskContent, brightness, content_of, pixels_of_frame, pixels_of_image
from mm.media.sequences import frame_files, is_animated
from mm.media.video import open_video

_SAMPLED_FRAMES = 8
_FROM_EDITOR = re.compile(r"clipspace-(?:painted-masked|mask)-[^/]*$")
_LOSSLESS_H264 = "High 4:4:4 Predictive"


def mask_content(media: Media) -> MaskContent:
    """Of its whole file. The last few are remembered."""
    return _content(media.whole._replace(rate=0.0), settled_stamp(media.path))


@lru_cache(maxsize=1024)
def _content(media: Media, stamp: int) -> MaskContent:
    if _FROM_EDITOR.search(media.file):
        return MaskContent("edited")
    if media.is_folder:
        return _of_folder(media)
    return _of_image(media) if media.is_image else _of_video(media)


def _of_folder(media: Media) -> MaskContent:
    def read(path: Path) -> np.ndarray:
        with opened(Media(path.as_posix())) as image:
            return pixels_of_image(image)

    files = frame_files(media)
    with opened(Media(files[0].as_posix())) as first:
        form = _form_of(first)
    sampled = (read(files[index]) for index in _spread(len(files)))
    return _judged(sampled, lambda: map(read, files), *form)


def _of_image(media: Media) -> MaskContent:
    with opened(media) as image:
        frames = ImageSequence.Iterator(image)
        count = getattr(image, "n_frames", 1) if is_animated(image) else 1

        def read(indices: Iterable[int]) -> Iterator[np.ndarray]:
            return (pixels_of_image(frames[index]) for index in indices)

        return _judged(read(_spread(count)), lambda: read(range(count)), *_form_of(image))


def _of_video(media: Media) -> MaskContent:
    def frames_from(start: float) -> Iterator[np.ndarray]:
        with open_video(media, threads=1, exact=True) as video:
            for timed in video.frames_from(start):
                if timed.time + timed.duration > start + TIME_SLACK:
                    yield pixels_of_frame(timed.frame)

    with open_video(media, threads=1, exact=True) as video:
        context = video.stream.codec_context
        is_lossless_codec = context.codec.lossless and not context.codec.lossy
        lossless = is_lossless_codec or context.profile == _LOSSLESS_H264
        alpha = has_alpha(video.first)
        if not (alpha or lossless):
            return MaskContent()
        seconds = video.seconds()
    starts = np.unique(np.linspace(0, seconds, _SAMPLED_FRAMES, endpoint=False))
    sampled = chain.from_iterable(islice(frames_from(start), 1) for start in starts.tolist())
    return _judged(sampled, lambda: frames_from(0), alpha, lossless)


def _form_of(image: Image.Image) -> tuple[bool, bool]:
    """Whether it has alpha, and whether it may be lossless."""
    return image.has_transparency_data, image.format != "JPEG"


def _spread(count: int) -> list[int]:
    return np.unique(np.linspace(0, count - 1, _SAMPLED_FRAMES).round().astype(int)).tolist()


def _judged(
    sampled: Iterator[np.ndarray],
    every: Callable[[], Iterator[np.ndarray]],
    alpha: bool,
    lossless: bool,
) -> MaskContent:
    """An object may be in view only between the sampled frames."""

    def frames() -> Iterator[np.ndarray]:
        is_blank = True
        for pixels in sampled:
            is_blank = is_blank and _is_blank(pixels)
            yield pixels
        if is_blank:
            yield from islice((p for p in every() if not _is_blank(p)), _SAMPLED_FRAMES)

    return content_of(frames(), alpha, lossless) if alpha or lossless else MaskContent()


def _is_blank(pixels: np.ndarray) -> bool:
    return not (brightness(pixels).any() or (pixels.ndim == 3 and np.ptp(pixels[..., 3])))
