"""Whether a LoRA learns as well on a quantised base: it teaches the demo model two new colours.

Each row has the mean and the range of the held-out loss over the seeds. The samples are drawn with
the LoRA on the unquantised model, as after an export, and judged from their pixels.

    mm demo --output runs/demo
    python benchmarks/quantized_lora.py runs/demo --sheet lora.gif
"""

import argparse
import tempfile
from itertools import product
from pathlib import Path

import harness
import numpy as np

import mm
from mm.demo import balls
from mm.media.sheets import grid
from mm.media.writing import write_video

# The yellow ball with two channels swapped, which a second swap undoes.
NEW = {"pink": [0, 2, 1], "cyan": [2, 1, 0]}
CASES = list(product(NEW, balls.DIRECTIONS))
SETTINGS = {
    "no LoRA": ["train.steps=1", "train.lr=1e-12", "train.min_lr=0"],
    "bf16": [],
    **{format: [f"predictor.quantize={format}"] for format in ("int8", "fp8", "nf4")},
    "int8, adamw8bit": ["predictor.quantize=int8", "train.optimizer=adamw8bit"],
}
JOB = ["lora.rank=32", "train.precision=bf16", "train.lr=2e-3", "train.warmup_steps=10"]
JOB += ["train.global_batch_size=8", "train.micro_batch_size=8", "validation.draws=4"]


def write_clips(folder: Path, base: Path, variants: range) -> Path:
    data = mm.load_config(base / "config.json").data
    folder.mkdir()
    for (colour, direction), variant in product(CASES, variants):
        path = folder / f"{colour}-{direction}-{variant}.mp4"
        clip = balls.draw("yellow", direction, data.shapes[0], variant)[..., NEW[colour]]
        write_video(path, clip, data.rate)
        path.with_suffix(".txt").write_text(balls.caption(colour, direction))
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("base", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--sheet", type=Path, help="a video of the last seed's samples")
    a = parser.parse_args()
    shown = []
    print(f"{'':18}held-out loss (least to most)  right samples")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        job = [*harness.BASE, f"from_pretrained={a.base}", *JOB]
        job += [f"train.steps={a.steps}", f"train.decay_steps={a.steps}"]
        job += [f"data.path={write_clips(root / 'clips', a.base, range(16))}"]
        job += [f"validation.path={write_clips(root / 'held-out', a.base, range(16, 24))}"]
        for index, (name, own) in enumerate(SETTINGS.items()):
            losses, right = [], []
            for seed in range(a.seeds):
                run = mm.train(
                    job, own, f"train.seed={seed}", f"train.output_dir={root}/{index}-{seed}"
                )
                losses.append(harness.metrics(run)[-1]["val_loss"])
                model = mm.load(run, "predictor.quantize=null")
                videos = [model.generate(balls.caption(*case), seed=seed) for case in CASES]
                right += [
                    balls.judge(video[..., NEW[colour]]) == ("yellow", direction)
                    for video, (colour, direction) in zip(videos, CASES, strict=True)
                ]
            shown += [
                (video, f"{name}\n{' '.join(c)}") for video, c in zip(videos, CASES, strict=True)
            ]
            spread = f"({min(losses):.5f} to {max(losses):.5f})"
            print(
                f"{name:18}{np.mean(losses):.5f} {spread}{sum(right):8} of {len(right)}", flush=True
            )
    if a.sheet:
        write_video(
            a.sheet, grid(*zip(*shown, strict=True), len(CASES), cell=(128, 128)), model.fps
        )


if __name__ == "__main__":
    main()
