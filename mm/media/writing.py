"""Writing frames as .mp4, .gif, .png or .npy, and their sound in the .mp4 or as .wav."""

import io
import struct
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import IO

import av
import numpy as np
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, Interpolation
from PIL import Image

from mm.common.errors import CannotWrite, UserError, first_line
from mm.common.files import replacing
from mm.common.outputs import Ledger
from mm.common.progress import working
from mm.media.audio import Sound
from mm.media.mixing import LAYOUTS, as_frame, in_range, resampled

_BT709 = 1  # FFmpeg's code for its matrix, primaries and transfer alike
_AAC_RATES = (8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 64000, 88200, 96000)
_WAV_FLOATS = 3  # its format tag


def as_bytes(frames: np.ndarray) -> np.ndarray:
    return frames if frames.dtype == np.uint8 else (frames * 255).round().astype(np.uint8)


def _aac_packets(container: OutputContainer, sound: Sound, seconds: float) -> list[av.Packet]:
    """Adds a track that lasts as long as the frames."""
    rate = next((rate for rate in _AAC_RATES if rate >= sound.rate), _AAC_RATES[-1])
    samples = resampled(in_range(sound.samples), sound.rate, rate)[:, : round(seconds * rate)]
    samples = np.pad(samples, ((0, 0), (0, max(1, round(seconds * rate)) - samples.shape[1])))
    stream = container.add_stream("aac", rate, layout=LAYOUTS[len(samples)])
    stream.bit_rate = len(samples) * min(128_000, 4 * rate)
    frame = as_frame(samples, rate)
    # From 0, so that the encoder's priming gets negative times and an edit list hides it.
    frame.pts, frame.time_base = 0, Fraction(1, rate)
    return [*stream.encode(frame), *stream.encode()]


def _mp4(file: IO[bytes], frames: np.ndarray, fps: float, sound: Sound | None = None) -> None:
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
        if sound is not None:
            container.mux(_aac_packets(container, sound, len(frames) / fps))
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


def _wav(file: IO[bytes], sound: Sound) -> None:
    channels, count = sound.samples.shape
    data, block = sound.samples.T.astype("<f4").tobytes(), 4 * channels
    form = struct.pack(
        "<HHIIHHH", _WAV_FLOATS, channels, sound.rate, sound.rate * block, block, 32, 0
    )
    chunks = {b"fmt ": form, b"fact": struct.pack("<I", count), b"data": data}
    body = b"".join(name + struct.pack("<I", len(data)) + data for name, data in chunks.items())
    file.write(b"RIFF" + struct.pack("<I", 4 + len(body)) + b"WAVE" + body)


_WRITERS: dict[str, Callable[[IO[bytes], np.ndarray, float], None]] = {
    ".mp4": _mp4,
    ".gif": _gif,
    ".png": _png,
    ".npy": _npy,
}


def check_output(path: Path, has_sound: bool = False) -> None:
    suffixes = [*_WRITERS, *[".wav"] * has_sound]
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise UserError(f"The output {path} must be a file that ends in {', '.join(suffixes)}.")


@working("Writing the video")
def write_video(
    path: Path,
    frames: np.ndarray,
    fps: float,
    ledger: Ledger | None = None,
    sound: Sound | None = None,
) -> None:
    """Frames are [T, H, W, 3], as bytes or as floats in 0..1. The file is whole or absent.

    An .mp4 also holds the sound, and a .wav holds nothing else. The other formats leave it out.
    A file that the user has not named needs its folder's ledger.
    """
    check_output(path, sound is not None)
    suffix, buffer = path.suffix.lower(), io.BytesIO()
    if sound and not (sound.samples.ndim == 2 and len(sound.samples) in LAYOUTS and sound.rate > 0):
        shape = list(sound.samples.shape)
        raise CannotWrite(path, f"its sound is {shape} at {sound.rate} Hz, not [1 or 2, samples]")
    try:  # in memory first, since the encoders garble or swallow a disk's errors
        if sound and suffix == ".wav":
            _wav(buffer, sound)
        elif suffix == ".mp4":
            _mp4(buffer, frames, fps, sound)
        else:
            _WRITERS[suffix](buffer, frames, fps)
    except av.FFmpegError as error:
        raise CannotWrite(path, first_line(error)) from None
    with (ledger.replacing if ledger else replacing)(path) as scratch:
        scratch.write_bytes(buffer.getbuffer())
