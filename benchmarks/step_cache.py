"""What the step cache costs a trained model's samples, and the time that it saves.

The first block always runs, so the model is a deeper one than the demo's:

mm demo --output runs/deep predictor.num_layers=10 predictor.num_attention_heads=3 \\
    predictor.ffn_dim=192 train.global_batch_size=8 train.micro_batch_size=8 \\
    train.steps=1000 train.decay_steps=1000
python benchmarks/step_cache.py runs/deep

Half of the captions choose the threshold: the largest at which every sample keeps 40 dB. The other
half, with other seeds, compare it with a fixed interval and with fewer steps, at equal work.
"""

import argparse
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import demo_clips
import numpy as np
import torch
from PIL import Image

import mm
from mm.demo import balls
from mm.nn.transformer import Transformer
from mm.sampling.pipeline import Pipeline

STEPS = 30
THRESHOLDS = (0.02, 0.05, 0.1, 0.15, 0.2, 0.3)
INTERVALS = range(2, 9)
LEAST_PSNR = 40
# Each half has every colour and every direction twice.
TUNING = [case for n, case in enumerate(balls.CASES) if (n + n // 4) % 2]
REPORTED = [case for case in balls.CASES if case not in TUNING]

Job = tuple[tuple[str, str], int]  # a colour and a direction, and a seed


class Way(NamedTuple):
    step_cache: float = 1
    steps: int = STEPS


@dataclass
class Result:
    videos: list[np.ndarray] = field(default_factory=list)
    blocks: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)

    def psnr(self, reference: "Result") -> np.ndarray:
        """Of each sample."""
        errors = np.stack(self.videos) - np.stack(reference.videos)
        return -10 * np.log10(np.square(errors).mean(axis=(1, 2, 3, 4)).clip(min=1e-10))


class Bench:
    def __init__(self, model: Pipeline) -> None:
        self.model = model
        self._blocks = 0
        predictor = model._predictors[0]
        assert isinstance(predictor, Transformer)
        self.depth = len(predictor.row_blocks())
        for block in predictor.row_blocks().values():
            block.register_forward_hook(self._count)
        model.generate("warm up", steps=2)

    def _count(self, *_: object) -> None:
        self._blocks += 1

    def in_turns(self, ways: Sequence[Way], jobs: Sequence[Job]) -> dict[Way, Result]:
        """The time is the process's, for all of `generate`."""
        results = {way: Result() for way in ways}
        for case, seed in jobs:
            for way, result in results.items():
                self._blocks = 0
                start = time.process_time()
                video = self.model.generate(balls.caption(*case), seed=seed, **way._asdict())
                result.seconds.append(time.process_time() - start)
                result.videos.append(video)
                result.blocks.append(self._blocks)
        return results


def show(title: str, results: dict[Way, Result], jobs: Sequence[Job]) -> None:
    whole = results[Way()]
    print(f"\n{title}, {len(jobs)} samples")
    print("step cache  steps  blocks  speed (quartiles)  mean PSNR  worst PSNR    right")
    for way, result in results.items():
        speeds = np.divide(whole.seconds, result.seconds)
        speed = "{:.2f} ({:.2f}-{:.2f})".format(*np.quantile(speeds, [0.5, 0.25, 0.75]))
        psnr = result.psnr(whole)
        mean, worst = ("", "") if result is whole else (f"{psnr.mean():.1f}", f"{psnr.min():.1f}")
        cases = [case for case, _ in jobs]
        right = demo_clips.right(list(zip(cases, result.videos, strict=True)))
        print(
            f"{way.step_cache:<10g}{way.steps:7}{np.mean(result.blocks):8.1f}{speed:>19}"
            f"{mean:>11}{worst:>12}{right:>9}"
        )


def write_sheet(path: Path, results: dict[Way, Result], sample: int) -> None:
    """A row for each line of the table: the frames, and their errors magnified eight times."""
    reference = results[Way()].videos[sample]
    videos = (result.videos[sample] for result in results.values())
    rows = [np.hstack([*video, *(8 * np.abs(video - reference))]) for video in videos]
    Image.fromarray((255 * np.vstack(rows).clip(0, 1)).astype(np.uint8)).save(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("demo", type=Path)
    parser.add_argument("overrides", nargs="*", help="such as train.precision=bf16")
    parser.add_argument("--samples", type=int, default=4, help="of each reported caption")
    parser.add_argument("--sheet", type=Path, help="a PNG of the threshold's worst sample")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    bench = Bench(mm.load(arguments.demo, "train.device=cpu", *arguments.overrides))

    jobs = [(case, 1000 + n) for n, case in enumerate(TUNING)]
    tuning = bench.in_turns([Way(), *map(Way, THRESHOLDS)], jobs)
    show("Tuning", tuning, jobs)
    good = [t for t in THRESHOLDS if tuning[Way(t)].psnr(tuning[Way()]).min() >= LEAST_PSNR]
    chosen = Way(max(good, default=THRESHOLDS[0]))

    work = np.mean(tuning[chosen].blocks)
    intervals = bench.in_turns(list(map(Way, INTERVALS)), jobs[:1])
    equal = min(intervals, key=lambda way: abs(intervals[way].blocks[0] - work))
    fewer = Way(steps=round(work / bench.depth))
    jobs = [(case, seed) for seed, case in enumerate(REPORTED * arguments.samples)]
    results = bench.in_turns([Way(), chosen, equal, fewer, Way(2)], jobs)
    show("Other captions and seeds", results, jobs)
    if arguments.sheet:
        write_sheet(arguments.sheet, results, results[chosen].psnr(results[Way()]).argmin())


if __name__ == "__main__":
    main()
