"""The README's one-card commands at full size, with random weights: peak memory beside the plan's.

Each command has its own process, and no memory settings. A capped one can allocate only 24 GiB,
or 16 for the 14B model, whose step time is also given as a multiple of the uncapped one's.
The first fills the feature store, and the others share it.

    python benchmarks/one_card.py --json one_card.json
    python benchmarks/one_card.py --dry-run    # the same path on a CPU, at a tiny size
    python benchmarks/one_card.py --write-model FOLDER    # only the random Wan 1.3B pipeline
"""

import argparse
import json
import logging
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import harness
import numpy as np
import random_models
import torch

import mm
from mm import device
from mm.cli import main as mm_main
from mm.common.files import GIB, write_json
from mm.media.writing import write_video

SMALL, LORA = "wan2.1-t2v-1.3b", ["lora.rank=32", "train.lr=1e-4"]
LARGE = ["wan2.1-t2v-14b", "predictor.from_pretrained=null", *LORA]
CAPS_GIB = {"1.3b-lora-capped": 24, "14b-lora-capped": 16, "sample-capped": 24}
CASES = {
    "1.3b-lora-capped": [SMALL, *LORA],
    "14b-lora-capped": [*LARGE, "predictor.quantize=int8"],
    "14b-lora": LARGE,
    "1.3b-full": [SMALL],
    "sample-capped": [],
    "1.3b-lora": [SMALL, *LORA],
}
TINY_MODEL = ["predictor.num_layers=2", "predictor.num_attention_heads=1", "predictor.ffn_dim=32"]
TINY_MODEL += ["predictor.text_dim=32", "text_encoder.width=32"]
TINY_DATA = ["data.frames=5", "data.height=32", "data.width=32"]


def measure(name: str, root: Path, dry: bool) -> dict[str, Any]:
    here, cap = device.select("cpu" if dry else "cuda"), CAPS_GIB.get(name)
    machine = [f"train.device={here.type}"]
    if dry:  # a CPU has no limit of its own, and so no plan
        machine.append(f"train.memory_gb={cap or 80}")
    elif cap:
        whole = torch.cuda.get_device_properties(here.torch_device).total_memory
        torch.cuda.set_per_process_memory_fraction(cap * GIB / whole)
    if name.startswith("sample"):
        words = ["sample", f"{root}/{next(iter(CASES))}", "--prompt", "a fox", "--steps", "2"]
        words += ["--output", f"{root}/fox.mp4"]
    else:
        words = ["train", *CASES[name], f"from_pretrained={root}/model", f"data.path={root}/clips"]
        words += [f"data.cache_dir={root}/store", f"train.output_dir={root / name}"]
        # Two micro-batches, so that gradients are held during a forward pass as in a real step.
        words += ["train.steps=2", "train.global_batch_size=2", *(TINY_MODEL + TINY_DATA) * dry]
    plans = harness.Plans()
    logging.getLogger("mm").addHandler(plans)
    here.reset_peak_memory()
    status = mm_main([*words, *machine])
    steps = harness.metrics(root / name) if words[0] == "train" and not status else [{}]
    return {
        "status": status,
        "cap_gb": cap,
        "peak_gb": here.peak_memory() / GIB,
        "reserved_gb": None if dry else torch.cuda.max_memory_reserved() / GIB,
        "planned_gb": plans.gib,
        "plans": plans.lines,  # several, if the first step ran out of memory
        "step_seconds": steps[-1].get("step_seconds"),
    }


def slowdown(results: dict[str, Any]) -> float | None:
    """The capped 14B step over the uncapped one. The target is under 1.1."""
    pair = (results.get(name) or {} for name in ("14b-lora-capped", "14b-lora"))
    capped, free = (result.get("step_seconds") for result in pair)
    return capped / free if capped and free else None


def write_model(folder: Path, dry: bool) -> None:
    device.select("cpu" if dry else "auto")
    text = random_models.UMT5_TINY if dry else random_models.UMT5_XXL
    random_models.write_wan(folder, TINY_MODEL * dry, text, {"base_dim": 4} if dry else {})
    device.free_unused()


def write_clips(folder: Path, dry: bool) -> None:
    frames, height, width = mm.load_config(SMALL, TINY_DATA * dry).data.shapes[0]
    picture = np.random.default_rng(0).integers(0, 256, (height // 16, width // 16, 3), np.uint8)
    picture = picture.repeat(16, 0).repeat(16, 1)
    folder.mkdir()
    for name, axis in (("falling", 0), ("sliding", 1)):
        clip = np.stack([np.roll(picture, 2 * frame, axis) for frame in range(frames + 1)])
        write_video(folder / f"{name}.mp4", clip, 16)
        (folder / f"{name}.txt").write_text(f"coloured squares {name}")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--cases", nargs="+", choices=CASES, default=list(CASES))
    add("--dry-run", action="store_true")
    add("--json", type=Path, metavar="FILE")
    add("--write-model", type=Path, metavar="FOLDER")
    add("--inside", type=Path, help=argparse.SUPPRESS)
    a = parser.parse_args()
    if a.inside:
        write_json(a.inside / "result.json", measure(a.cases[0], a.inside, a.dry_run))
        return 0
    if a.write_model:
        write_model(a.write_model, a.dry_run)
        return 0
    results: dict[str, Any] = dict.fromkeys(a.cases)  # null until it has run
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        write_model(root / "model", a.dry_run)
        write_clips(root / "clips", a.dry_run)
        for name in a.cases:
            command = [sys.executable, __file__, "--inside", scratch, "--cases", name]
            start = time.perf_counter()
            status = subprocess.run(command + ["--dry-run"] * a.dry_run).returncode
            found = {"status": status} if status else json.loads((root / "result.json").read_text())
            results[name] = found | {"seconds": time.perf_counter() - start}
            print(name, json.dumps(results[name]), flush=True)
            if a.json:
                facts = {"device": device.current().describe(), "14b_slowdown": slowdown(results)}
                write_json(a.json, facts | {"cases": results})
    return any(result["status"] for result in results.values())


if __name__ == "__main__":
    sys.exit(main())
