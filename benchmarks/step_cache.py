"""What the step cache costs the demo's samples, and the time that it saves.

mm demo --output runs/demo
python benchmarks/step_cache.py runs/demo
"""

import argparse
import time
from pathlib import Path

import demo_clips
import numpy as np

import mm
from mm.demo import balls

CASES = [case for case in balls.CASES for _ in range(8)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path)
    demo = parser.parse_args().demo
    model, first = mm.load(demo), None
    print(f"{'step cache':12}{'right':>9}{'pixel distance':>16}{'PSNR to first':>15}{'ms':>6}")
    for every in (1, 2, 3):
        model.generate("warm up", step_cache=every)
        start, prompts = time.perf_counter(), enumerate(balls.caption(*case) for case in CASES)
        videos = np.stack([model.generate(text, seed=n, step_cache=every) for n, text in prompts])
        milliseconds = 1e3 * (time.perf_counter() - start) / len(CASES)
        samples = list(zip(CASES, videos, strict=True))
        psnr = "" if first is None else f"{-10 * np.log10(np.mean((videos - first) ** 2)):.1f}"
        first = videos if first is None else first
        right, distance = demo_clips.right(samples), demo_clips.pixel_distance(samples, demo)
        print(f"{every:<12}{right:>9}{distance:16.4f}{psnr:>15}{milliseconds:6.0f}")


if __name__ == "__main__":
    main()
