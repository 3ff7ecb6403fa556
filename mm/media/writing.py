"""Writing frames as .mp4, .gif, .png or .npy."""

import io
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import IO

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace, Interpolation
from PIL import Image

from mm.common.errors import CannotWrite, UserError, first_line
from mm.common.files import replacing
from mm.common.outputs import Ledger

_BT709 = 1  # FFmpeg's code for its matrix, primaries and transfer alike


def as_bytes(frames: np.ndarray) -> np.ndarray:
    return frames if frames.dtype == np.uint8 else (frames * 255).round().astype(np.uint8)


def _mp4(file: IO[bytes], frames: np.ndarray, fps: float) -> None:
    _, height, width, _ = frames.shape
    even = ((0, 0), (0, height % 2), (0, width % 2), (0, 0))  # as 4:2:0 needs
    with av.open(file, "w", format="mp4") as container:
        rate = Fraction(fps).limit_denominator(1001)
        # Without cpu-independent, x264 can encode the same small frames differently each time.
        options = {"crf": "16", "x264-params": "cpu-independent=1"}
        stream = container.add_stream("libx264", rate, options=options)
        stream.height, stream.width = height + height % 2, width + width % 2
        stream.pix_fmt = "yuv420p"
        codec = stream.codec_context
        codec.colorspace = codec.color_primaries = codec.color_trc = _BT709
        codec.color_range = ColorRange.MPEG
        for picture in np.pad(as_bytes(frames), even, mode="edge"):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(picture), "rgb24").reformat(
                format="yuv420p",
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
                interpolation=Interpolation.BILINEAR | Interpolation.ACCURATE_RND,
            )
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _gif(file: IO[bytes], frames: np.ndarray, fps: float) -> None:
    first, *rest = (Image.fromarray(picture) for picture in as_bytes(frames))
    # GIF counts in hundredths of a second. Rounding the times, not the gaps, keeps the speed.
    gaps = np.diff(np.round(np.arange(len(frames) + 1) * 100 / fps)).clip(min=2) * 10
    duration = gaps.astype(int).tolist() if rest else 0
    first.save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)


def gif_bytes(frames: np.ndarray, fps: float) -> bytes:
    _gif(buffer := io.BytesIO(), frames, fps)
    return buffer.getvalue()


def _png(file: IO[bytes], frames: np.ndarray, fps: float) -> None:
    """One frame is an ordinary picture; more make an animated PNG."""
    first, *rest = (Image.fromarray(picture) for picture in as_bytes(frames))
    first.save(file, "PNG", save_all=bool(rest), append_images=rest, duration=1000 / fps)


def _npy(file: IO[bytes], frames: np.ndarray, fps: float) -> None:
    np.save(file, (frames / 255 if frames.dtype == np.uint8 else frames).astype(np.float32))


_WRITERS: dict[str, Callable[[IO[bytes], np.ndarray, float], None]] = {
    ".mp4": _mp4,
    ".gif": _gif,
    ".png": _png,
    ".npy": _npy,
}


def check_output(path: Path) -> None:
    if path.suffix.lower() not in _WRITERS or path.is_dir():
        raise UserError(f"The output {path} must be a file that ends in {', '.join(_WRITERS)}.")


def write_video(path: Path, frames: np.ndarray, fps: float, ledger: Ledger | None = None) -> None:
    """Frames are [T, H, W, 3], as bytes or as floats in 0..1. The file is whole or absent.

    A file that the user has not named needs its folder's ledger.
    """
    check_output(path)
    try:  # in memory first, since the encoders garble or swallow a disk's errors
        _WRITERS[path.suffix.lower()](buffer := io.BytesIO(), frames, fps)
    except av.FFmpegError as error:
        raise CannotWrite(path, first_line(error)) from None
    with (ledger.replacing if ledger else replacing)(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())
