"""Videos written with plain PyAV, whose pixels say when they are shown and which way is up."""

from fractions import Fraction

import av
import numpy as np
from PIL import Image

CORNERS = ((210, 50, 40), (40, 190, 60), (50, 60, 200))  # top left, top right, bottom left


def scene(seconds, height=48, width=64):
    """Three coloured quarters, and a fourth whose grey is a clock."""
    picture = np.full((height, width, 3), round(20 + 80 * seconds) % 256, np.uint8)
    picture[: height // 2, : width // 2] = CORNERS[0]
    picture[: height // 2, width // 2 :] = CORNERS[1]
    picture[height // 2 :, : width // 2] = CORNERS[2]
    return picture


def assert_shows_scene(clip, fps=8, start=0.0, colour_slack=5):
    """For read_clip's [3, T, H, W]. The clock may be off by 60 ms."""
    frames = (clip.permute(1, 2, 3, 0).numpy() + 1) * 127.5
    _, height, width, _ = frames.shape
    quarters = frames[:, [height // 4, 3 * height // 4]][:, :, [width // 4, 3 * width // 4]]
    quarters = quarters.reshape(-1, 4, 3)
    assert np.abs(quarters[:, :3] - CORNERS).max() <= colour_slack
    expected = (20 + 80 * (start + np.arange(len(frames)) / fps)) % 256
    assert np.abs(quarters[:, 3].mean(-1) - expected).max() <= 5


def encode(
    path,
    times=None,
    *,
    rate=24,
    draw=scene,
    codec="libx264",
    pixels="yuv420p",
    matrix=("ITU601", 6),
    full_range=False,
    offset=0,
    options=None,
    muxer=None,
    prepare=None,
):
    times = np.arange(0, 2, 1 / float(rate)) if times is None else times
    path.parent.mkdir(parents=True, exist_ok=True)
    quality = {
        "libx264": {"crf": "8", "x264-params": "cpu-independent=1"},  # the same bytes every time
        "libx265": {"crf": "8", "x265-params": "log-level=none"},
    }
    with av.open(f"file:{path}", "w", options=muxer or {}) as container:
        stream = container.add_stream(codec, rate, quality.get(codec, {}) | (options or {}))
        first = draw(0)
        stream.height, stream.width, stream.pix_fmt = *first.shape[:2], pixels
        stream.bit_rate = 0 if codec in quality else 4_000_000
        if "yuv" in pixels:
            stream.codec_context.colorspace = matrix[1]
            stream.codec_context.color_range = 2 if full_range else 1
        if prepare:
            prepare(stream)
        source = "rgba" if first.shape[2] == 4 else "rgb48le" if first.itemsize == 2 else "rgb24"
        for seconds in times:
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(draw(seconds)), source)
            frame = frame.reformat(
                format=pixels,
                dst_colorspace=matrix[0] if "yuv" in pixels else None,
                dst_color_range=("JPEG" if full_range else "MPEG") if "yuv" in pixels else None,
            )
            frame.pts, frame.time_base = round((offset + seconds) * rate), 1 / Fraction(rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_clip(path, seed, seconds=1.5, size=(48, 64), caption=None, **options):
    """Drifting random blocks, and a caption whose length depends on the seed."""
    blocks = np.random.default_rng(seed).integers(0, 256, (size[0] // 8, size[1] // 8, 3), np.uint8)
    picture = blocks.repeat(8, 0).repeat(8, 1)
    times = np.arange(0, seconds, 1 / 8)
    encode(path, times, rate=8, draw=lambda t: np.roll(picture, round(16 * t), 1), **options)
    path.with_suffix(".txt").write_text(caption or f"clip {seed}" + " drifts" * (seed % 4))
    return path


def write_stills(folder, count):
    for index in range(count):
        Image.fromarray(scene(index, 48, 48)).save(folder / f"still{index}.png")
        (folder / f"still{index}.txt").write_text(f"still {index}")


def write_dataset(folder, count):
    for index in range(count):
        write_clip(folder / f"clip{index}.mp4", index)
    return folder


def write_pairs(path, clips, pairs=((0, 1), (2, 3), (4, 5), (0, 3), (5, 1))):
    rows = (f"{clips}/clip{a}.mp4,{clips}/clip{b}.mp4,pair {a}{' and' * b}\n" for a, b in pairs)
    path.write_text("chosen,rejected,caption\n" + "".join(rows))
    return path


def damage(path):
    """Overwrite the later frames. The header and the first frame still look fine."""
    with av.open(str(path)) as container:
        spans = [(p.pos, p.size) for p in container.demux(video=0) if p.size]
    data = bytearray(path.read_bytes())
    for position, size in spans[3:]:
        data[position : position + size] = b"\xff" * size
    path.write_bytes(data)
