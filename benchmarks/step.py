"""mm beside its peers: training steps and denoising, on the same weights, shapes and precision.

Each contender has its own process with the same threads. On a CPU they take turns, so a noisy
machine slows all of them. On a card each does its steps in a row, and so keeps its memory.
Their first losses and gradient norms must agree, unless they skip work. A
training step is forward, backward, clipping and the optimizer. MFU counts the published model's
FLOPs less those that are skipped, without recompute, against the device's measured matmul rate.
Added memory is a step's tensors above those at rest. Peak memory is all that the process holds
during a step: on a CPU its resident size without mapped files, which needs Linux.

    python benchmarks/step.py                                  # Wan at width 384, every case
    python benchmarks/step.py --families cogvideox hunyuan ltx --cases full
    python benchmarks/step.py --families ltx2 h3 hunyuan15 vace --sizes 512-1280 --cases lora
    python benchmarks/step.py --cases lora --contenders mm-matched diffusers-eager
    python benchmarks/step.py --sizes 1.3b-1280 --cases lora lora-lean --set train.precision=bf16
    python benchmarks/step.py --sizes 13312 --cases full --contenders mm-sparse diffusers-eager
    python benchmarks/step.py --sizes 1.3b --cases recompute denoise    # for a GPU
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from typing import Any

import torch
from trials import CASES, FAMILIES, SIZES, SKIPPING, Trial

import mm
from mm import device

CONTENDERS = {
    "mm": "ours",  # compiled
    "mm-eager": "ours",
    "mm-matched": "ours",  # compiled, and recomputing enough to need no more memory than a peer
    "mm-unfolded": "ours",  # compiled, and attending to all of Wan's padding
    **dict.fromkeys(SKIPPING, "ours"),
    "diffusers-eager": "with_diffusers",
    "diffusers-compiled": "with_diffusers",
    "diffsynth-eager": "with_diffsynth",
    "diffsynth-compiled": "with_diffsynth",
}
PEER = "diffusers-eager"  # whose memory mm-matched keeps to


class Contender:
    def __init__(self, name: str, python: str, stack: ExitStack) -> None:
        command = [python, "-m", f"contenders.{CONTENDERS[name]}"]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, cwd=Path(__file__).parent, **pipes)
        self.name, self._process = name, stack.enter_context(process)

    def enters(self, trial: Trial) -> bool:
        if "diffsynth" in self.name:
            return trial.family == "wan" and "lora" not in trial.case
        if "matched" in self.name:
            return trial.case in ("recompute", "lora")
        return trial.family == "wan" or "unfolded" not in self.name

    def ask(self, *command: str | int) -> Any:
        print(json.dumps(command), file=self._process.stdin, flush=True)
        if not (answer := self._process.stdout.readline()):
            sys.exit(f"{self.name} failed.")
        return json.loads(answer)


def matmul_rate(dtype: torch.dtype) -> float:
    """The best FLOP/s of a large square matrix product."""
    here, best = device.current(), float("inf")
    size = 8192 if here.accelerator else 2048
    matrix = torch.randn(size, size, dtype=dtype, device=here.torch_device)
    for _ in range(5):
        here.synchronize()
        start = time.perf_counter()
        matrix @ matrix
        here.synchronize()
        best = min(best, time.perf_counter() - start)
    return 2 * size**3 / best


def _error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative: of denoised latents as a whole, or the worse of a loss and a gradient's norm."""
    if len(expected) == 2:
        return float((found / expected - 1).abs().max())
    return float((found - expected).norm() / expected.norm())


def match_memory(ours: Contender, folder: Path, limit: float) -> dict[str, Any]:
    """Leaves it with as many selective blocks as keep a step's added memory within the limit.

    The other blocks recompute in full. If none is left and it still needs more, its figures say so.
    """
    most = json.loads((folder / "trial.json").read_text())["recomputed_blocks"]
    for selective in reversed(range(most + 1)):
        ours.ask("reload", str(folder), ours.name, selective)
        ours.ask("time")  # This step may compile.
        if (memory := ours.ask("memory"))["added_mib"] <= limit:
            break
    print(f"{ours.name}: {selective} of {most} recomputed blocks are selective.")
    return memory | {"selective_blocks": selective}


def race(
    field: list[Contender], folder: Path, dtype: torch.dtype, given: argparse.Namespace
) -> tuple[dict[str, dict[str, Any]], float]:
    """The ratio is each round's time over the first contender's, so drift cancels out.

    Also returns the best matmul rate that was seen between the rounds.
    """
    results: dict[str, dict[str, Any]] = {}
    slack, expected = 1e-4 if dtype == torch.float32 else 5e-2, None
    for contender in field:
        contender.ask("load", str(folder), contender.name)
        answer = contender.ask("time")
        first = torch.tensor(answer["values"])
        if not (given.hollow or contender.name in SKIPPING):
            expected = first if expected is None else expected
            if not (error := _error(first, expected)) <= slack:
                sys.exit(f"{contender.name} computes something else: it is off by {error:.1e}.")
        results[contender.name] = contender.ask("memory") if given.memory else {}
        results[contender.name]["first_step"] = answer["seconds"]
    for contender in (contender for contender in field if "matched" in contender.name):
        limit = results[PEER]["added_mib"]
        results[contender.name] |= match_memory(contender, folder, limit)
    times, rate = [], matmul_rate(dtype)
    if not given.rounds:
        times = [[result["first_step"] for result in results.values()]]
    elif device.current().accelerator:
        series = [contender.ask("series", given.rounds) for contender in field]
        times = [list(row) for row in zip(*series, strict=True)]
    else:
        for _ in range(given.rounds):
            times.append([contender.ask("time")["seconds"] for contender in field])
            rate = max(rate, matmul_rate(dtype))
    for index, result in enumerate(results.values()):
        own = [row[index] for row in times]
        result |= {"median": statistics.median(own), "min": min(own), "max": max(own)}
        result["ratio"] = statistics.median(row[index] / row[0] for row in times)
    return results, rate


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add, usual = parser.add_argument, ["mm", "mm-eager", "diffusers-eager", "diffusers-compiled"]
    add("--families", nargs="+", choices=FAMILIES, default=["wan"])
    add("--sizes", nargs="+", choices=SIZES, default=["1280", "4608"], help="in tokens")
    add("--cases", nargs="+", choices=CASES, default=[c for c in CASES if c != "lora-lean"])
    add("--contenders", nargs="+", choices=CONTENDERS, default=usual)
    add("--diffsynth", metavar="PYTHON", default=sys.executable, help="the one that has DiffSynth")
    add("--blocks", type=int, help="in place of the size's own number")
    add("--hollow", action="store_true", help="no file of weights, and so no results to compare")
    add("--rounds", type=int, default=9, help="0 times the first step, so do not compile")
    add("--no-memory", dest="memory", action="store_false", help="spares each contender two steps")
    add("--profile", action="store_true", help="also the time in each kind of kernel")
    add("--json", type=Path, metavar="FILE")
    add("--set", nargs="+", default=[], metavar="KEY=VALUE", help="such as train.device=cpu")
    given = parser.parse_args()
    if "mm-matched" in given.contenders and not (PEER in given.contenders and given.memory):
        parser.error(f"mm-matched needs {PEER} and its memory.")
    return given


def main() -> None:
    a = parse()
    train = mm.load_config(a.set).train
    here = device.select(train.device)
    precision = here.configure(train).precision or "fp32"
    report: list[dict[str, Any]] = []
    head = {"device": here.describe(), "torch": torch.__version__, "precision": precision}
    print(", ".join(head.values()))
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        everyone = [
            Contender(n, a.diffsynth if "diffsynth" in n else sys.executable, stack)
            for n in a.contenders
        ]
        for trial in map(Trial._make, product(a.families, a.sizes, a.cases)):
            if trial.family != "wan" and trial.case == "denoise":
                continue
            trial.write(folder := root / f"{trial.family}-{trial.size}", a.set, a.blocks, a.hollow)
            here.release_memory()
            field = [contender for contender in everyone if contender.enters(trial)]
            results, rate = race(field, folder, device.DTYPES[precision], a)
            print(
                f"\n{' '.join(trial):24} median s   min s   max s  ratio   MFU  added MiB  peak MiB"
            )
            for name, r in results.items():
                flops = trial.flops(folder, name)
                r["mfu"], r["tflops"] = flops / r["median"] / rate, flops / r["median"] / 1e12
                figures = "{median:9.3f}{min:8.3f}{max:8.3f}{ratio:7.2f}{mfu:6.0%}"
                figures += "{added_mib:11.0f}{peak_mib:10.0f}" * a.memory
                print(f"{name:24}{figures.format(**r)}", flush=True)
            for contender in field if a.profile else ():
                profile = results[contender.name]["profile"] = contender.ask("profile")
                shares = (f"{kind} {seconds:.3f} s" for kind, seconds in profile["kinds"].items())
                print(f"{contender.name}: {', '.join(shares)}")
            print(f"matmul rate {rate / 1e12:.3f} TFLOP/s")
            report.append(trial._asdict() | {"matmul_tflops": rate / 1e12, "contenders": results})
            if a.json:  # after each trial, in case time runs out
                a.json.write_text(json.dumps(head | {"trials": report}, indent=2))


if __name__ == "__main__":
    main()
