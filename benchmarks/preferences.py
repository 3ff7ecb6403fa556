"""Whether DPO moves what the demo's captions leave open: where the ball's track lies.

The pairs are the demo's own clips. Of two with one caption, the chosen one runs nearer to the top,
or to the left if it runs up or down. The offset is that of the lit pixels from the middle, across
the track, in pixels. Each model samples the same 64 prompts and seeds.

    mm demo --output runs/demo
    python benchmarks/preferences.py runs/demo --output runs/preferences
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np

import mm
from mm.demo import balls
from mm.evaluation.statistics import mean

CASES = balls.CASES * 4


def offset(video: np.ndarray, direction: str) -> float:
    across = 1 if direction in ("left", "right") else 2
    places = np.nonzero(video.max(axis=-1) > 0.45)[across]
    return float(places.mean() + 0.5 - video.shape[across] / 2)


def write_pairs(demo: Path, path: Path) -> None:
    rows, offsets = [], []
    for colour, direction in balls.CASES:
        files = sorted(demo.resolve().glob(f"clips/{colour}-{direction}-*.mp4"))
        drawn = (balls.draw(colour, direction, (6, 64, 64), n) for n in range(len(files)))
        ranked = sorted(zip((offset(clip, direction) for clip in drawn), files, strict=True))
        half = len(ranked) // 2
        for chosen, rejected in zip(ranked[:half], ranked[half:], strict=True):
            rows.append([chosen[1], rejected[1], balls.caption(colour, direction)])
            offsets.append([chosen[0], rejected[0]])
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["chosen", "rejected", "caption"], *rows])
    print("{} pairs: chosen {:+.2f}, rejected {:+.2f}".format(len(rows), *np.mean(offsets, 0)))


def sample(run: Path) -> tuple[int, np.ndarray]:
    model = mm.load(run)
    videos = [model.generate(balls.caption(*case), seed=seed) for seed, case in enumerate(CASES)]
    right = sum(balls.judge(video) == case for video, case in zip(videos, CASES, strict=True))
    return right, np.array([offset(v, case[1]) for v, case in zip(videos, CASES, strict=True)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--seeds", type=int, default=3)
    a = parser.parse_intermixed_args()
    a.output.mkdir(parents=True, exist_ok=True)
    write_pairs(a.demo, pairs := a.output / "pairs.csv")
    right, before = sample(a.demo)
    print(f"base: {right} of {len(CASES)} right, offset {before.mean():+.2f}", flush=True)
    for seed in range(a.seeds):
        train = {"seed": seed, "output_dir": a.output / f"seed-{seed}"}
        own = {"from_pretrained": a.demo, "data": {"path": pairs}, "train": train}
        run = mm.train("dpo-demo", own, a.overrides)
        lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
        right, after = sample(run)
        shift = mean(after - before, np.arange(len(CASES)))
        print(
            f"seed {seed}: first loss {lines[0]['loss']:.6f}, accuracy over the last 20 steps "
            f"{np.mean([line['accuracy'] for line in lines[-20:]]):.2f}, {right} right, "
            f"offset {after.mean():+.2f}, shift {shift.value:+.2f} ± {shift.margin:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
