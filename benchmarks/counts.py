"""What one training step asks of a card, for mm and for diffusers with peft, on the null driver.

These are counts, and none is a time. The contenders are those of step.py, in bf16, by default at
the preset's full size. No file of weights is needed. FLOPs include recompute. Products are
matrix products, convolutions and attention, and traffic.py says how bytes are counted. The peak is
that of all tensors, weights included.

    .venv-cuda/bin/python benchmarks/counts.py
    .venv-cuda/bin/python benchmarks/counts.py --families ltx2 --blocks 3 --kernels 20
    .venv-cuda/bin/python benchmarks/counts.py --contenders diffusers-eager mm mm-matched
"""

import argparse
import ctypes
import gc
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest.mock import patch

sys.path.append(str(Path(__file__).parents[1]))
from tests.cuda import null_driver

if not null_driver.is_active():  # The card is large enough for any peer.
    card = null_driver.environment(sm=89, mib=1 << 20)
    card["TORCHINDUCTOR_CACHE_DIR"] += "-unbuilt"  # See `main`.
    os.execve(sys.executable, sys.orig_argv, os.environ | card)

import torch
from contenders import ours, with_diffusers
from contenders.common import Work, read_trial
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from traffic import Traffic
from trials import CASES, FAMILIES, SIZES, Trial

from mm import device
from mm.common.files import GIB
from mm.nn.layers import forget_tables
from tests.cuda.probe import Counts

PEER = "diffusers-eager"
CONTENDERS = (PEER, "diffusers-compiled", "mm", "mm-eager", "mm-matched")
HEADER = "   TFLOP  products GiB  others GiB  of peer's  launches  syncs  graphs  peak GiB"
ROW = (
    "{tflop:8.1f}{product_gib:14.1f}{other_gib:12.1f}{share:11.2f}"
    "{launches:10}{syncs:7}{graphs:8}{peak_gib:10.2f}"
)


def free_the_card() -> None:
    forget_tables()
    gc.collect()
    torch.cuda.empty_cache()


def peak_gib(work: Work) -> float:
    """Of a step that is not the first, which may compile and makes the optimizer's state."""
    work()
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() / GIB


def most_selective(folder: Path, limit: float) -> int:
    """How many blocks can recompute selectively within that peak, with the others in full.

    Each adds about as much as the next, so it starts from the line between none and all.
    """

    def peak(selective: int) -> float:
        free_the_card()
        return peak_gib(ours.build(read_trial(folder), "mm", selective))

    blocks = read_trial(folder).recomputed_blocks
    if (most := peak(blocks)) <= limit:
        return blocks
    if (least := peak(0)) > limit:
        return 0
    selective = int(blocks * (limit - least) / (most - least))
    while selective and peak(selective) > limit:
        selective -= 1
    return selective


def count(folder: Path, name: str, limit: float | None) -> dict[str, Any]:
    """`limit` is the peer's peak."""
    torch.compiler.reset()
    first, selective = Counts.so_far(), []
    if name == "mm-matched":
        selective = [most_selective(folder, limit)]
    free_the_card()
    build = ours.build if name.startswith("mm") else with_diffusers.build
    work = build(read_trial(folder), name, *selective)
    work()
    torch.cuda.reset_peak_memory_stats()
    before = Counts.so_far()
    traffic = Traffic()
    with traffic.counting():
        work().tolist()  # Every trainer reads its loss.
    step = Counts.so_far().since(before)
    if step.compiled:
        sys.exit(f"{name} compiled again in its second step.")
    return {
        "tflop": traffic.flops / 1e12,
        "product_gib": traffic.product_bytes / GIB,
        "other_gib": traffic.other_bytes.total() / GIB,
        "launches": step.launches,
        "syncs": step.syncs,
        "graphs": before.since(first).compiled,
        "peak_gib": torch.cuda.max_memory_allocated() / GIB,
        "selective_blocks": selective[0] if selective else None,
        "kernels": {kernel: size / GIB for kernel, size in traffic.other_bytes.most_common()},
    }


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add, usual = parser.add_argument, ["ltx2", "h3", "hunyuan15", "vace", "wan"]
    add("--families", nargs="+", choices=FAMILIES, default=usual)
    add("--size", choices=SIZES, default="real")
    add("--blocks", type=int, help="in place of the size's own number")
    add("--case", choices=[case for case in CASES if case != "denoise"], default="lora")
    add("--contenders", nargs="+", choices=CONTENDERS, default=[PEER, "mm"])
    add("--kernels", type=int, default=0, metavar="N", help="list those that move the most")
    add("--json", type=Path, metavar="FILE")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="such as lora.rank=32")
    given = parser.parse_args()
    if "mm-matched" in given.contenders and PEER not in given.contenders:
        parser.error(f"mm-matched needs {PEER}, whose peak it keeps to.")
    given.contenders.sort(key=CONTENDERS.index)
    return given


def main() -> None:
    given, report = parse(), {}
    driver = ctypes.CDLL(null_driver.LIBRARY)
    card = type(device.select("cuda"))
    with (
        tempfile.TemporaryDirectory() as scratch,
        # mm makes these choices by timing, which means nothing here. Both sides get flash.
        patch.object(card, "choose_attention", return_value="flash"),
        patch.object(card, "bias_is_faster", return_value=True),
        # Building the compiler's kernels would take most of the time, and none of them runs.
        patch.object(CachingAutotuner, "precompile", lambda *_, **__: None),
        patch.object(CachingAutotuner, "run", lambda *_, **__: driver.null_launch()),
    ):
        for family in given.families:
            trial, folder = Trial(family, given.size, given.case), Path(scratch, family)
            trial.write(folder, ["train.device=cuda", *given.set], given.blocks, hollow=True)
            print(f"\n{' '.join(trial):24}{HEADER}")
            results = report[family] = {}
            for name in given.contenders:
                peer = results.get(PEER, {})
                found = results[name] = count(folder, name, peer.get("peak_gib"))
                share = found["other_gib"] / results.get(PEER, found)["other_gib"]
                print(f"{name:24}{ROW.format(**found, share=share)}", flush=True)
                if found["selective_blocks"] is not None:
                    print(f"    with {found['selective_blocks']} selective blocks")
                for kernel, size in list(found["kernels"].items())[: given.kernels]:
                    print(f"{size:12.2f} GiB  {kernel[:140]}")
            if given.json:
                given.json.write_text(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
