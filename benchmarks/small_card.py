"""What quantising and streaming save, on a CPU. Linux only.

`card` counts a LoRA job's bytes on the simulated accelerator, with 2 and with 4 blocks of Wan 14B's
width, beside the plan. `resident` gives the peak resident memory of a whole bf16 LoRA run on a
0.8 B model, loading included. The weights are random, and overrides apply to every case.

    python benchmarks/small_card.py card [KEY=VALUE...]
    python benchmarks/small_card.py resident [KEY=VALUE...]
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import random_models

from mm import device
from mm.common.files import GIB, write_json

JOB = ["lora.rank=32", "train.precision=bf16", "train.global_batch_size=1", "data.workers=0"]
# Not `true`, which would stream none of so few blocks.
STREAMED = ["train.stream_blocks=4", "train.recompute=full", "train.offload_activations=true"]
ON_CARD = {
    "bf16, all on the device": ["train.recompute=full"],
    "bf16, streamed": STREAMED,
    "int8, streamed, in chunks": [
        *STREAMED,
        "predictor.quantize=int8",
        "train.feed_forward_chunks=4",
    ],
}
TRAIN = "import sys, mm.device; mm.train(sys.argv[1:]); print(mm.device.current().peak_memory())"


def prepare(root: Path, blocks: int, shape: tuple[int, int, int]) -> list[str]:
    """A pipeline whose encoders are small but of the real widths, and a job on it."""
    device.select("cpu")
    text = random_models.UMT5_TINY | {"d_model": 4096}
    random_models.write_wan(
        root / "model", [f"predictor.num_layers={blocks}"], text, {"base_dim": 4}
    )
    device.free_unused()
    size = [f"data.{key}={n}" for key, n in zip(("frames", "height", "width"), shape, strict=True)]
    data = [harness.clips(root / "clips", shape), "data.fps=6", "encode_once=false"]
    return [f"from_pretrained={root}/model", *JOB, *size, *data]


def card(root: Path, overrides: list[str]) -> bool:
    job = ["train", "wan2.1-t2v-14b", *prepare(root, 1, (17, 256, 416)), "train.steps=2"]
    job += ["predictor.from_pretrained=null", "train.device=cuda"]
    print(f"{'':28}blocks  planned  counted GiB")
    errors = []
    for index, (name, settings) in enumerate(ON_CARD.items()):
        for blocks in (2, 4):
            own = [f"predictor.num_layers={blocks}", f"train.output_dir={root}/{index}-{blocks}"]
            command = {"words": [*job, *settings, *own, *overrides], "reported": 16 * GIB}
            write_json(listing := root / "commands.json", {name: command})
            simulate = [sys.executable, "-m", "tests.support.simulated", str(listing)]
            subprocess.run(simulate, check=True, cwd=Path(__file__).parents[1])
            outcome = json.loads((root / "outcomes.json").read_text())[name]
            if outcome["status"]:
                sys.exit(outcome["said"])
            planned = float(re.findall(r"Memory: about ([\d.]+)", outcome["said"])[-1])
            errors.append(planned / (counted := outcome["peak"] / GIB) - 1)
            print(f"{name:28}{blocks:6}{planned:9.2f}{counted:9.2f}{errors[-1]:+8.1%}", flush=True)
    return max(map(abs, errors)) <= 0.15


def resident(root: Path, overrides: list[str]) -> bool:
    job = [*prepare(root, 17, (17, 256, 256)), "train.steps=4", "train.recompute=full"]
    print("format  peak GiB  s/step  first loss")
    found = {}
    for format in ("null", "int8", "fp8", "nf4"):
        own = [f"predictor.quantize={format}", f"train.output_dir={root / format}"]
        command = [sys.executable, "-c", TRAIN, *job, "train.device=cpu", *own, *overrides]
        peak = int(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout) / GIB
        lines = harness.metrics(root / format)
        found[format] = peak, (loss := lines[0]["loss"])
        seconds = min(line["step_seconds"] for line in lines)
        print(
            f"{format.replace('null', 'bf16'):6}{peak:10.2f}{seconds:8.1f}{loss:12.5f}", flush=True
        )
    (dense, expected), (peak, loss) = found["null"], found["int8"]
    return dense - peak >= 0.6 and abs(loss / expected - 1) <= 0.01


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=("card", "resident"))
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        harness.use_cache(Path(scratch) / "cache")
        part = card if arguments.part == "card" else resident
        sys.exit(not part(Path(scratch), arguments.overrides))
