"""Samples a second with and without packing, on stills and short clips of many shapes.

Every run trains on the same samples in the same steps, from stored features. The pack's limit is
the tokens of `--micro` of the largest clips, so both take about the same memory. They take turns.

    python benchmarks/packing.py
"""

import argparse
import statistics
import tempfile
from itertools import product
from pathlib import Path

import harness
import numpy as np
from PIL import Image

import mm
from mm.demo import balls
from mm.media.writing import write_video

AREAS = [(128, 128), (112, 144), (144, 112), (96, 160), (160, 96), (80, 208)]
FRAMES, FPS = (1, 2, 4, 6), 6
MODELS = {
    128: {},  # the demo's
    384: {"num_layers": 4, "num_attention_heads": 3, "attention_head_dim": 128, "ffn_dim": 2240},
}


def write_data(folder: Path, each: int) -> list[tuple[int, int, int]]:
    """Half of the samples are stills."""
    folder.mkdir()
    shapes = [(frames, *area) for frames, area in product(FRAMES, AREAS)]
    for shape in shapes:
        for number in range(each * (len(FRAMES) - 1 if shape[0] == 1 else 1)):
            case = balls.CASES[number % len(balls.CASES)]
            clip, stem = (
                balls.draw(*case, shape, number),
                folder / "{}x{}x{}-{}".format(*shape, number),
            )
            stem.with_suffix(".txt").write_text(balls.caption(*case))
            if shape[0] == 1:
                Image.fromarray(np.uint8(clip[0] * 255)).save(stem.with_suffix(".png"))
            else:
                write_video(stem.with_suffix(".mp4"), clip, FPS)
    return shapes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro", type=int, nargs="+", default=[1, 4], help="sizes to compare at")
    parser.add_argument("--width", type=int, choices=MODELS, default=128)
    parser.add_argument("--each", type=int, default=2, help="clips of each shape")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("settings", nargs="*", metavar="KEY=VALUE")
    a = parser.parse_args()
    with tempfile.TemporaryDirectory() as root:
        shapes = write_data(Path(root, "clips"), a.each)
        data = {"path": f"{root}/clips", "buckets": shapes, "cache_dir": f"{root}/store"}
        job = [*harness.BASE, {"predictor": MODELS[a.width], "data": data}, "encode_once=true"]
        job += ["train.steps=6", "checkpoint.every=0", *a.settings]
        largest = max(map(mm.load_config(job).spec.tokens, shapes))
        keys = {"micro_batch_size": 1, "pack_tokens": largest}
        settings = [f"train.{key}={n * unit}" for n in a.micro for key, unit in keys.items()]
        rates: dict[str, list[float]] = {setting: [] for setting in settings}
        for turn, setting in product(range(a.rounds), settings):
            run = mm.train(job, setting, f"train.output_dir={root}/{setting}-{turn}")
            lines = harness.metrics(run)[1:]
            rates[setting].append(statistics.harmonic_mean(x["samples_per_second"] for x in lines))
            print(f"{setting:28} {rates[setting][-1]:6.1f} samples/s, loss {lines[-1]['loss']:.6f}")
    for plain, packed in zip(settings[::2], settings[1::2], strict=True):
        print(f"{packed} is {np.median(np.divide(rates[packed], rates[plain])):.2f} times {plain}")


if __name__ == "__main__":
    main()
