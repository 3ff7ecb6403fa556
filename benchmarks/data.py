"""Clip reading beside plain PyAV.

python benchmarks/data.py
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import av
import numpy as np

FRAMES, HEIGHT, WIDTH, FPS = 33, 240, 416, 16


def write_video(path: Path, seconds: int, height: int, width: int) -> Path:
    """Two seconds of moving texture, repeated without encoding them again."""
    texture = np.random.default_rng(0).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    texture = texture.repeat(8, 0).repeat(8, 1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", "g": "60", "bf": "0"})
        stream.height, stream.width = height, width
        pictures = (
            av.VideoFrame.from_ndarray(np.roll(texture, 3 * i, 1), "rgb24") for i in range(60)
        )
        packets = [p for picture in [*pictures, None] for p in stream.encode(picture)]
        for index in range(30 * seconds):
            source = packets[index % 60]
            packet = av.Packet(bytes(source))
            packet.stream = stream
            packet.time_base = source.time_base
            packet.is_keyframe = source.is_keyframe
            packet.pts = packet.dts = index
            container.mux(packet)
    return path


def plain_loop(path: Path, start: float) -> np.ndarray:
    """Decode in order, resize only the wanted frames, and stop when there are enough."""
    frames = []
    with av.open(str(path)) as container:
        container.streams.video[0].thread_type = "AUTO"
        for frame in container.decode(video=0):
            if frame.time >= start + len(frames) / FPS:
                frames.append(frame.to_ndarray(width=WIDTH, height=HEIGHT, format="rgb24"))
                if len(frames) == FRAMES:
                    break
    return np.stack(frames).astype(np.float32) / 127.5 - 1


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def reading(root: Path) -> None:
    from mm.data import read_clip

    cases = {
        "start of a 720p clip": (write_video(root / "short.mp4", 4, 720, 1280), 0, 21),
        "late in 10 minutes of 360p": (write_video(root / "long.mp4", 600, 360, 640), 590, 3),
    }
    for name, (path, start, rounds) in cases.items():
        ours = partial(
            read_clip, path, frames=FRAMES, height=HEIGHT, width=WIDTH, fps=FPS, start=start
        )
        pairs = [(seconds(ours), seconds(partial(plain_loop, path, start))) for _ in range(rounds)]
        own, plain = map(statistics.median, zip(*pairs, strict=True))
        print(f"{name}: mm {own * 1e3:.0f} ms, plain PyAV {plain * 1e3:.0f} ms, {plain / own:.2f}x")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        reading(Path(scratch))
