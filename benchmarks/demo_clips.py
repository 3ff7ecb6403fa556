"""What the benchmarks on the demo's model share: held-out clips, and two measures of samples."""

from pathlib import Path

import numpy as np
import torch

from mm.demo import balls
from mm.media.base import Framing, Media
from mm.media.clips import read_frames
from mm.media.writing import write_video

SHAPE, FPS = (6, 64, 64), 6
Samples = list[tuple[tuple[str, str], np.ndarray]]  # each with the colour and direction asked for


def write_held_out(folder: Path) -> Path:
    """Four clips of each caption that the demo does not train on."""
    folder.mkdir(parents=True, exist_ok=True)
    for case in balls.CASES:
        for variant in range(100, 104):
            if not (path := folder / "{}-{}-{}.mp4".format(*case, variant)).exists():
                path.with_suffix(".txt").write_text(balls.caption(*case))
                write_video(path, balls.draw(*case, SHAPE, variant), FPS)
    return folder


def read(path: Path) -> np.ndarray:
    return read_frames(Media(str(path)), Framing(*SHAPE, FPS)) / 255


def samples_in(report: dict, folder: Path, model: int) -> Samples:
    cases = {balls.caption(*case): case for case in balls.CASES}
    return [
        (cases[row["prompt"]], read(folder / video))
        for row in report["prompts"]
        for video in row["videos"][model]
    ]


def right(samples: Samples) -> str:
    return f"{sum(balls.judge(video) == case for case, video in samples)}/{len(samples)}"


def pixel_distance(samples: Samples, demo: Path) -> float:
    """The energy distance from a caption's samples to its training clips, averaged over captions.

    Two clips are apart by the root mean square of their pixels' differences.
    """

    def apart(first: torch.Tensor, second: torch.Tensor) -> float:
        distances = torch.cdist(first, second) / first.shape[1] ** 0.5
        return distances.sum().item() / (distances.numel() - len(first) * (first is second))

    found = []
    for case in balls.CASES:
        made = [video for asked, video in samples if asked == case]
        real = list(map(read, sorted(demo.glob(f"clips/{'-'.join(case)}-*.mp4"))))
        a, b = (torch.from_numpy(np.stack(own)).flatten(1).double() for own in (made, real))
        found.append(2 * apart(a, b) - apart(a, a) - apart(b, b))
    return float(np.mean(found))
