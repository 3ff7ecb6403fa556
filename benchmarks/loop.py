"""What `mm train` spends outside the model and the optimizer, and whether its memory grows.

It trains from stored features at width 384 and 1,280 tokens, with TensorBoard on. Linux only.

    python benchmarks/loop.py [KEY=VALUE...]
"""

import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import harness
from trials import Trial

import mm
from mm.device import current
from mm.optim.adamw import AdamW
from mm.parallel.network import Network
from mm.training.encode import encode

STEPS = 10  # and then ten times as many
SETTINGS = [
    "predictor.attention_head_dim=128",
    *("data.frames=5", "data.height=256", "data.width=256", "data.workers=2"),
    *("train.global_batch_size=1", "train.micro_batch_size=1", f"train.steps={10 * STEPS}"),
    *("load_video_features=true", "load_text_features=true"),
    *("logging.tensorboard=true", "checkpoint.every=0"),
]


def main(overrides: list[str]) -> None:
    busy, marks = [0.0], {}

    def clocked(work: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any, **options: Any) -> Any:
            start = time.perf_counter()
            result = work(*arguments, **options)
            busy[0] += time.perf_counter() - start
            return result

        return run

    for owner, name in ((Network, "forward_backward"), (AdamW, "step")):
        setattr(owner, name, clocked(getattr(owner, name)))

    def progress(task: str, done: int, total: int, note: str = "") -> None:
        if task == "train":
            marks[done] = (time.perf_counter(), busy[0], current().peak_memory())

    with tempfile.TemporaryDirectory() as scratch:
        root, model = Path(scratch), {"predictor": Trial("wan", "1280", "full").architecture()}
        place = [f"data.cache_dir={root}/store", f"train.output_dir={root}/run"]
        clips = harness.clips(root / "clips", (5, 256, 256))
        config = mm.load_config(harness.BASE, model, SETTINGS, place, clips, overrides)
        encode(config)
        mm.train(config, progress=progress)
    wall, model_time, _ = (b - a for a, b in zip(marks[1], marks[10 * STEPS], strict=True))
    print(f"step {wall / (10 * STEPS - 1):.3f} s, {1 - model_time / wall:.2%} outside the model")
    print(", ".join(f"peak {marks[n][2] / 2**20:.0f} MiB at step {n}" for n in (STEPS, 10 * STEPS)))


if __name__ == "__main__":
    main(sys.argv[1:])
