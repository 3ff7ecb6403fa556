"""`train.memory_gb` on a CPU: the measured peak beside the budget and the estimate, and the curve.

The peak is the resident memory of a whole `mm.train`, above the idle process. That has imported
its libraries, planned the job and run a tiny one. Linux only.

    python benchmarks/budget.py [KEY=VALUE...]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import harness
import numpy as np

import mm
from mm import device
from mm.common.files import GIB, MIB
from mm.planning.cluster import Cluster
from mm.planning.plan import plan

SHAPE, BUDGETS = (8, 128, 128), (1.6, 1.0, 0.62)  # 512 tokens a clip; GiB
SIZE = {"num_layers": 16, "num_attention_heads": 3, "attention_head_dim": 64}
SIZE |= {"in_channels": 3, "out_channels": 3}
FAMILIES = {
    "wan": {"ffn_dim": 768, "patch_size": [1, 2, 2], "absolute_positions": False},
    "cogvideox": {"text_embed_dim": 512, "use_rotary_positional_embeddings": True},
    "ltx_video": {"caption_channels": 512, "cross_attention_dim": 192},
}


def settings(family: str, root: Path) -> list[object]:
    factor = 16 if family == "ltx_video" else 8  # its tokens are single latents
    return [
        *harness.BASE,
        {"predictor": {"model_id": family, **SIZE, **FAMILIES[family]}},
        {"data": dict(zip(("frames", "height", "width"), SHAPE, strict=True))},
        *(f"ae.spatial_factor={factor}", f"data.path={root}/clips", "train.recompute=null"),
        *("train.steps=3", "train.global_batch_size=8", "train.micro_batch_size=8"),
    ]


def measure(root: Path, family: str, budget: str, overrides: list[str]) -> None:
    job = [*settings(family, root), *overrides, f"train.memory_gb={budget}"]
    config, here = (
        mm.load_config(job, f"train.output_dir={root}/{family}-{budget}"),
        device.current(),
    )
    estimate = plan(config, Cluster(1, config.train.memory_gb)).estimates[0]
    tiny = ["predictor.num_layers=2", "data.frames=1", "data.height=32", "data.width=32"]
    mm.train(job, tiny, f"train.output_dir={root}/{family}-{budget}-idle")
    device.free_unused()
    here.reset_peak_memory()
    idle = here.peak_memory()
    lines = harness.metrics(mm.train(config))
    result = {
        "peak": here.peak_memory() - idle,
        "estimate": estimate.memory.peak,
        "modes": "{full}/{selective}/{none}".format_map(estimate.recompute),
        "curve": [(line["loss"], line["grad_norm"]) for line in lines],
        "seconds": lines[-1]["step_seconds"],
    }
    (root / "result.json").write_text(json.dumps(result))


def main(overrides: list[str]) -> int:
    print(
        "family     budget  estimate  measured   error  full/selective/none  s/step  curve off by"
    )
    missed = False
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        harness.clips(root / "clips", SHAPE)
        for family in FAMILIES:
            for budget in ("null", *BUDGETS):
                inside = ["--inside", scratch, family, str(budget), *overrides]
                subprocess.run([sys.executable, __file__, *inside], check=True)
                r = json.loads((root / "result.json").read_text())
                if isinstance(budget, str):
                    free = np.array(r["curve"])
                    continue
                error, drift = r["estimate"] / r["peak"] - 1, np.abs(r["curve"] / free - 1).max()
                missed |= r["peak"] > budget * GIB or abs(error) > 0.15 or drift > 1e-4
                sizes = (budget * GIB / MIB, r["estimate"] / MIB, r["peak"] / MIB)
                print(
                    "{:9}{:8.0f}{:10.0f}{:10.0f}".format(family, *sizes),
                    f"{error:+7.0%}{r['modes']:>21}{r['seconds']:8.1f}{drift:14.0e}",
                    flush=True,
                )
    return int(missed)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--inside"]:
        measure(Path(sys.argv[2]), sys.argv[3], sys.argv[4], sys.argv[5:])
    else:
        sys.exit(main(sys.argv[1:]))
