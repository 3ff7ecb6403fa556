"""How many cuts, dissolves and flashes `mm prepare` tells rightly, beside PySceneDetect.

    python benchmarks/cuts.py

The shots are the generated clips of ComfyUI's workflow templates, played at 25 fps. Each is joined
to another in each way. Clips in which PySceneDetect finds a cut of their own are left out.
"""

import io
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

import av
import cv2
import numpy as np
from PIL import Image, ImageSequence
from scenedetect import AdaptiveDetector

from mm.media.frames import Timed
from mm.prepare.cuts import CutFinder
from mm.prepare.dissolves import DissolveFinder
from mm.prepare.options import Options

RATE, MARGIN = 25, 10
Join = Callable[[np.ndarray, np.ndarray], np.ndarray]


def load_clips() -> list[np.ndarray]:
    with tempfile.TemporaryDirectory() as folder:
        pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "--only-binary=:all:"]
        wanted = "comfyui-workflow-templates-media-video==0.3.101"
        subprocess.run([*pip, "--dest", folder, wanted], check=True, capture_output=True)
        with zipfile.ZipFile(next(Path(folder).glob("*.whl"))) as wheel:
            names = sorted(name for name in wheel.namelist() if name.endswith(".webp"))
            images = [Image.open(io.BytesIO(wheel.read(name))) for name in names]
    return [
        np.stack(
            [frame.convert("RGB").resize((128, 72)) for frame in ImageSequence.Iterator(image)]
        )
        for image in images
        if getattr(image, "n_frames", 1) >= 40
    ]


def scenedetect_splits(pictures: np.ndarray) -> bool:
    detector = AdaptiveDetector(Options.cut_ratio, 0, 2, Options.cut_contrast)
    frames = enumerate(cv2.cvtColor(picture, cv2.COLOR_RGB2BGR) for picture in pictures)
    return any(detector.process_frame(number, frame) for number, frame in frames)


def mm_splits(pictures: np.ndarray) -> bool:
    settings = Options.cut_ratio, Options.cut_contrast
    frames = (av.VideoFrame.from_ndarray(picture, "rgb24") for picture in pictures)
    timed = (Timed(number / RATE, 1 / RATE, frame) for number, frame in enumerate(frames))
    dissolves = DissolveFinder(*settings)
    for seen in CutFinder(*settings)(timed):
        if seen.starts_shot or (seen.is_new and dissolves.add(seen.timed.time, seen.grey)):
            return True
    return bool(dissolves.search())


def cut(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    return np.concatenate([first[:MARGIN], second[:MARGIN]])


def grey_cut(gain: float, offset: float) -> Join:
    return lambda *shots: gain * cut(*shots).mean(-1, keepdims=True).repeat(3, -1) + offset


def dissolve(count: int, to_black: bool = False) -> Join:
    def join(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        frames = count + MARGIN
        second = np.zeros_like(second) if to_black else second
        share = np.linspace(0, 1, count + 2, dtype=np.float32)[1:-1, None, None, None]
        blend = first[MARGIN:frames] * (1 - share) + second[:count] * share
        return np.concatenate([first[:MARGIN], blend, second[count:frames]])

    return join


def wipe(count: int, axis: int) -> Join:
    def join(first: np.ndarray, second: np.ndarray) -> np.ndarray:
        pictures = np.concatenate([first[: MARGIN + count], second[count : count + MARGIN]])
        for frame in range(count):
            edge = pictures.shape[axis + 1] * (frame + 1) // (count + 1)
            uncovered = np.s_[:, :edge] if axis else np.s_[:edge]
            pictures[MARGIN + frame][uncovered] = second[frame][uncovered]
        return pictures

    return join


def flash(*strengths: float) -> Join:
    def join(shot: np.ndarray, _: np.ndarray) -> np.ndarray:
        pictures = shot[: 2 * MARGIN].astype(np.float32)
        for frame, strength in enumerate(strengths, MARGIN):
            pictures[frame] = (1 + strength / 2) * pictures[frame] + 90 * strength
        return pictures

    return join


CASES = {  # and whether it should be split
    "cut": (cut, True),
    "cut, grey at 70% contrast": (grey_cut(0.7, 30), True),
    "cut, grey at 25% of the light": (grey_cut(0.25, 0), True),
    "dissolve of 0.5 s": (dissolve(12), True),
    "dissolve of 1 s": (dissolve(25), True),
    "fade of 1 s": (dissolve(25, to_black=True), True),
    "wipe of 0.5 s, across": (wipe(12, axis=1), True),
    "wipe of 1 s, down": (wipe(25, axis=0), True),
    "flash of one frame": (flash(1), False),
    "flash that fades over four": (flash(1, 0.6, 0.3, 0.1), False),
    "one shot": (lambda shot, _: shot, False),
}

if __name__ == "__main__":
    cv2.setNumThreads(0)
    clips = [clip for clip in load_clips() if not scenedetect_splits(clip)]
    order = np.random.default_rng(1).permutation(len(clips))
    pairs = list(zip(order, np.roll(order, 1), strict=True))
    print(f"Right, of {len(clips)}: mm, PySceneDetect")
    for name, (join, splits) in CASES.items():
        films = [join(clips[a], clips[b]).clip(0, 255).astype(np.uint8) for a, b in pairs]
        right = [list(map(find, films)).count(splits) for find in (mm_splits, scenedetect_splits)]
        print(f"{name:32}", *right)
