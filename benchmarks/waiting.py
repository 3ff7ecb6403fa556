"""How long a user waits: for a plan, for a command's first words, and on a busy machine.

    python benchmarks/waiting.py plan     # a job that fits, beside the same model where none does
    python benchmarks/waiting.py words    # from each command's start to its first line
    python benchmarks/waiting.py busy     # the demo's steps, alone and beside busy processes

`busy` keeps one training process with mm's own way of waiting and one for each GOMP_SPINCOUNT, and
lets them run in turns. The first count is GNU's default, and 0 is OMP_WAIT_POLICY=PASSIVE. It needs
an otherwise idle machine, and the thread count left at its default.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from mm.device.openmp import WAIT_VARIABLES

MM = [sys.executable, "-m", "mm"]
LORA = "lora.rank=32"
# Each preset's job that fits 80 GiB, and then those that do not fit their card and host.
PLANS = {
    "wan2.2-t2v-a14b": [([LORA], 80, 256), ([LORA], 16, 32), ([], 12, 24)],
    "ltx-2.3": [([LORA], 80, 256), ([LORA], 16, 32), ([], 12, 24)],
}
COMMANDS = {
    "train": ["demo", "data.path=clips"],
    "sample": ["model", "--prompt", "a", "--output", "a.mp4"],
    "eval": ["model", "--data", "clips", "--output", "report"],
    "import": ["workflow.json", "--output", "config.yaml"],
    "prepare": ["footage", "--output", "dataset"],
    "check": ["data.path=clips"],
    "encode": ["demo", "data.path=clips"],
    "export": ["run", "--output", "exported"],
    "plan": ["demo", "--devices", "1", "--memory-gb", "16"],
    "search": ["vae", "--compression", "48"],
    "doctor": [],
    "demo": [],
}
GNU_DEFAULT = "300000"  # spins
OURS = "mm"


@contextmanager
def started(command: Sequence[object], **options: Any) -> Iterator[subprocess.Popen[str]]:
    with subprocess.Popen(list(map(str, command)), text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def plans(_: argparse.Namespace) -> None:
    for preset, jobs in PLANS.items():
        fitting = 0.0
        for keys, card, host in jobs:
            words = [preset, *keys, "--devices=1", f"--memory-gb={card}", f"--host-gb={host}"]
            start, cpu = time.perf_counter(), sum(os.times()[2:4])
            done = subprocess.run([*MM, "plan", *words], capture_output=True, text=True, check=True)
            seconds, cpu = time.perf_counter() - start, sum(os.times()[2:4]) - cpu
            fitting = fitting or seconds
            print(f"{seconds:5.1f} s ({cpu:.1f} of CPU), {seconds / fitting:.2f}x:", *words)
            _, _, advice = done.stdout.partition("would fit:\n")
            print(advice.partition("These are")[0], end="", flush=True)


def first_words(_: argparse.Namespace) -> None:
    for name, words in COMMANDS.items():
        with tempfile.TemporaryDirectory() as folder:
            start = time.perf_counter()
            with started([*MM, name, *words], cwd=folder, stderr=subprocess.PIPE) as process:
                line = process.stderr.readline()
                print(f"{time.perf_counter() - start:.2f} s  {name:8}{line}", end="")


def train_in_turns(arguments: argparse.Namespace) -> None:
    """For each line of input, trains the demo for that many seconds and prints what it took."""
    import harness

    import mm

    def usage(step: int) -> list[float]:
        used = resource.getrusage(resource.RUSAGE_SELF)
        return [step, time.perf_counter(), time.process_time(), used.ru_nvcsw]

    first: list[float] = []
    seconds = 0.0

    def progress(task: str, done: int, total: int, note: str = "") -> None:
        nonlocal first, seconds
        if task != "train" or done < 3:  # The first steps warm the caches.
            return
        if first and time.perf_counter() - first[1] < seconds:
            return
        taken = [now - before for now, before in zip(usage(done), first, strict=False)]
        print(json.dumps(taken), flush=True)
        seconds = float(input())
        first = usage(done)

    clips = harness.clips(arguments.folder / "clips", mm.load_config("demo").data.shapes[0])
    keys = ["train.device=cpu", "train.steps=100000", f"train.output_dir={arguments.folder}/run"]
    mm.train("demo", clips, keys, progress=progress)


def busy(arguments: argparse.Namespace) -> None:
    plain = {key: value for key, value in os.environ.items() if key not in WAIT_VARIABLES}
    settings = {spins: plain | {"GOMP_SPINCOUNT": spins} for spins in arguments.spins}
    settings[OURS] = plain
    turns = defaultdict[tuple[str, int], list[list[float]]](list)
    with tempfile.TemporaryDirectory() as root, ExitStack() as stack:
        trainers = {}
        for name, env in settings.items():
            (folder := Path(root, name)).mkdir()
            command = [sys.executable, __file__, "train", "--folder", folder]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            trainers[name] = stack.enter_context(started(command, env=env, **pipes))
            json.loads(trainers[name].stdout.readline())
        for load in arguments.loads * arguments.rounds:
            with ExitStack() as others:
                for _ in range(load):
                    others.enter_context(started([sys.executable, "-c", "while True: pass"]))
                for name, trainer in trainers.items():
                    if name == OURS:
                        time.sleep(1.1)  # It has to see that the other trainers have stopped.
                    print(arguments.seconds, file=trainer.stdin, flush=True)
                    turns[name, load].append(json.loads(trainer.stdout.readline()))
        same = same_losses([Path(root, name, "run") for name in settings])

    def speeds(name: str, load: int) -> list[float]:
        return [steps / seconds for steps, seconds, *_ in turns[name, load]]

    print(" spins  busy  steps/s (least, most)  of alone  of the first alone  CPU ms  sleeps")
    for name, load in sorted(turns, key=lambda key: list(settings).index(key[0])):
        each = speeds(name, load)
        alone, first = (median(speeds(n, arguments.loads[0])) for n in (name, arguments.spins[0]))
        steps, _, cpu, sleeps = map(sum, zip(*turns[name, load], strict=True))
        print(
            f"{name:>6}{load:6}{median(each):9.2f} ({min(each):5.2f},{max(each):5.2f})"
            f"{median(each) / alone:10.0%}{median(each) / first:20.0%}"
            f"{1000 * cpu / steps:8.0f}{sleeps / steps:8.0f}"
        )
    print("CPU time and sleeps are for a step. The losses are", "equal." if same else "NOT equal.")


def same_losses(runs: Sequence[Path]) -> bool:
    """Over the steps that every run has logged."""
    import harness

    curves = ([row["loss"] for row in harness.metrics(run)] for run in runs)
    return {len(set(losses)) for losses in zip(*curves, strict=False)} == {1}


PARTS = {"plan": plans, "words": first_words, "busy": busy, "train": train_in_turns}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("part", choices=PARTS, help="`train` is what `busy` starts")
    add("--spins", nargs="+", default=[GNU_DEFAULT, "10000", "1000", "0"])
    add("--loads", nargs="+", type=int, default=[0, 1, 0, 1, 4], help="busy processes in a round")
    add("--rounds", type=int, default=2)
    add("--seconds", type=float, default=2, help="of a turn")
    add("--folder", type=Path, help="for `train`")
    chosen = parser.parse_args()
    PARTS[chosen.part](chosen)
