"""Whether DPO moves what the demo's captions leave open: where the ball's track lies.

The pairs are the demo's own clips. Of two with one caption, the chosen one runs nearer to the top,
or to the left if it runs up or down. The offset is that of the lit pixels from the middle, across
the track, in pixels. Each model samples the same 64 prompts and seeds.

    mm demo --output runs/demo
    python benchmarks/preferences.py runs/demo --output runs/preferences
"""

import argparse
import csv
from pathlib import Path

import demo_clips
import harness
import numpy as np

import mm
from mm.demo import balls
from mm.evaluation import wording
from mm.evaluation.candidates import candidates
from mm.evaluation.options import Options
from mm.evaluation.run import evaluate
from mm.evaluation.statistics import mean


def offset(video: np.ndarray, direction: str) -> float:
    across = 1 if direction in ("left", "right") else 2
    places = np.nonzero(video.max(axis=-1) > 0.45)[across]
    return float(places.mean() + 0.5 - video.shape[across] / 2)


def write_pairs(demo: Path, path: Path) -> None:
    rows, offsets = [], []
    for colour, direction in balls.CASES:
        files = sorted(demo.resolve().glob(f"clips/{colour}-{direction}-*.mp4"))
        drawn = (balls.draw(colour, direction, demo_clips.SHAPE, n) for n in range(len(files)))
        ranked = sorted(zip((offset(clip, direction) for clip in drawn), files, strict=True))
        half = len(ranked) // 2
        for chosen, rejected in zip(ranked[:half], ranked[half:], strict=True):
            rows.append([chosen[1], rejected[1], balls.caption(colour, direction)])
            offsets.append([chosen[0], rejected[0]])
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([["chosen", "rejected", "caption"], *rows])
    print("{} pairs: chosen {:+.2f}, rejected {:+.2f}".format(len(rows), *np.mean(offsets, 0)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--output", type=Path, required=True)
    a = parser.parse_intermixed_args()
    a.output.mkdir(parents=True, exist_ok=True)
    write_pairs(a.demo, pairs := a.output / "pairs.csv")
    runs = [a.demo]
    for seed in range(3):
        train = {"seed": seed, "output_dir": a.output / f"seed-{seed}"}
        own = {"from_pretrained": a.demo, "data": {"path": pairs}, "train": train}
        runs.append(mm.train("dpo-demo", own, a.overrides))
        first, *_, last = harness.metrics(runs[-1])
        print(f"seed {seed}: first loss {first['loss']:.6f}, last accuracy {last['accuracy']:.2f}")
    held = demo_clips.write_held_out(a.output / "held-out")
    options = Options(held, a.output / "eval", max_prompts=64, samples=1, train_clips=0)
    report, offsets = evaluate(candidates(list(map(str, runs)), options), options), []
    print("| Model | Right | Offset | Less the base's | Distance |")
    for number, model in enumerate(report["models"]):
        samples = demo_clips.samples_in(report, options.output, number)
        own = np.array([offset(video, direction) for (_, direction), video in samples])
        offsets.append(mean(own, np.arange(len(own))))
        shown = (offsets[-1], offsets[-1].minus(offsets[0]))
        cells = [
            *(model["label"], demo_clips.right(samples)),
            *(wording.with_margin(figure.value, figure.interval, "+") for figure in shown),
            wording.figure(model, "distance"),
        ]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
