"""Seeded kills, truncations, flipped bytes and failing writes, on one rank and two. Linux only.

Each must end in the unbroken run's curve and weights, or in one error that names the cause, with
the last good checkpoint intact.

    python benchmarks/faults.py [TRIALS [FIRST_SEED]]
"""

import contextlib
import io
import json
import multiprocessing
import os
import random
import resource
import shutil
import signal
import sys
import tempfile
import threading
import zlib
from collections import Counter
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NamedTuple

import harness

STEPS, HALFWAY = 12, 6
SETTINGS = [
    *("predictor.num_layers=2", "data.frames=5", "data.height=16", "data.width=16"),
    *("train.global_batch_size=2", "train.micro_batch_size=1", "train.decay_steps=20"),
    *("checkpoint.every=2", "checkpoint.keep=2", "checkpoint.keep_best=1", "ema.decay=0.9"),
    *("validation.every=6", "validation.max_clips=2", "validation.draws=1", "encode_once=true"),
    *("preview.every=6", "preview.batch=1", "preview.steps=1", "preview.prompts=[]"),
    *("logging.tensorboard=true", "parallel.timeout_seconds=60"),
]
KINDS = ("kill", "truncation", "flipped byte", "failing write")
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    ["mm.training.run", "transformers.models.t5.modeling_t5", "diffusers.schedulers"]
)


class Fault(NamedTuple):
    rank: int
    write: int  # it strikes at this one of the rank's writes, renames and removals
    size: int | None  # the largest file from then on, or None for a kill
    delay: float


class Ending(NamedTuple):
    status: int
    said: str
    writes: int


def one_rank(words: list[str], env: dict[str, str], fault: Fault | None, pipe: Connection) -> None:
    from mm.cli import main

    os.environ.update(env)
    writes = 0

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        nonlocal writes
        opens = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        if not (opens or event in ("os.rename", "os.remove")):
            return
        writes += 1
        if fault and writes == fault.write and fault.size is None:
            threading.Timer(fault.delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
        elif fault and writes == fault.write:
            resource.setrlimit(resource.RLIMIT_FSIZE, (fault.size or 0, resource.RLIM_INFINITY))

    sys.addaudithook(watch)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = main(words)
    pipe.send(Ending(status, said.getvalue(), writes))


def job(words: list[str], ranks: int, fault: Fault | None = None) -> list[Ending] | None:
    """None if it was killed. As under torchrun, one rank's death is the end of all."""
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(harness.free_port())}
    env |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "GLOO_SOCKET_IFNAME": "lo"}
    processes, pipes = [], []
    for rank in range(ranks):
        reading, writing = _PROCESSES.Pipe(duplex=False)
        own = env | {"RANK": str(rank), "LOCAL_RANK": str(rank)} if ranks > 1 else {}
        arguments = (words, own, fault if fault and fault.rank == rank else None, writing)
        processes.append(_PROCESSES.Process(target=one_rank, args=arguments))
        processes[-1].start()
        writing.close()
        pipes.append(reading)
    endings: dict[Any, Ending] = {}
    try:
        while waiting := [pipe for pipe in pipes if pipe not in endings]:
            ready = wait(waiting, 180)
            assert ready, "the job hangs"
            endings |= {pipe: pipe.recv() for pipe in ready}  # type: ignore[union-attr]
    except EOFError:
        assert fault and fault.size is None, "a rank ended in a traceback"
        return None
    finally:
        for process in processes:
            process.kill()
            process.join()
    return [endings[pipe] for pipe in pipes]


def intact_steps(run: Path) -> dict[int, dict[str, int]]:
    """With their tensor files' checksums, checked here and not by mm."""
    found = {}
    for manifest in run.glob("checkpoints/step-*/checkpoint.json"):
        with contextlib.suppress(ValueError, KeyError, OSError):
            files = json.loads(manifest.read_bytes())["files"]
            sums = {name: zlib.crc32(manifest.with_name(name).read_bytes()) for name in files}
            if all(sums[name] == files[name][1] for name in files):
                del sums[".metadata"]  # it holds a random id
                found[int(manifest.parent.name[5:])] = sums
    return found


def curve(run: Path) -> dict[int, tuple[Any, ...]]:
    keys = ("loss", "grad_norm", "val_loss")
    return {line["step"]: tuple(map(line.get, keys)) for line in harness.metrics(run)}


def harm(run: Path, kind: str, rng: random.Random) -> Path:
    """Half of the time in a checkpoint, and otherwise in any other kind of file."""
    files = sorted(p for p in run.rglob("*") if p.is_file() and p.stat().st_size)
    places = sorted({path.relative_to(run).parts[0] for path in files} - {"checkpoints"})
    place = "checkpoints" if rng.random() < 0.5 else rng.choice(places)
    path = rng.choice([path for path in files if path.relative_to(run).parts[0] == place])
    data = bytearray(path.read_bytes())
    if kind == "truncation":
        del data[rng.randrange(len(data)) :]
    else:
        data[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
    path.write_bytes(data)
    return path


class Trials:
    def __init__(self, root: Path, data: list[str], ranks: int) -> None:
        self.ranks, self.run, self.halfway = ranks, root / "run", root / f"halfway-{ranks}"
        self.words = ["train", *harness.BASE, *SETTINGS, *data, f"train.output_dir={self.run}"]
        shutil.rmtree(self.run, ignore_errors=True)
        self.finish(HALFWAY)
        self.run.rename(self.halfway)
        self.writes = [ending.writes for ending in self.finish()]
        self.curve, self.weights = curve(self.run), intact_steps(self.run)[STEPS]

    def train(self, fault: Fault | None = None, steps: int = STEPS) -> list[Ending] | None:
        return job([*self.words, f"train.steps={steps}"], self.ranks, fault)

    def finish(self, steps: int = STEPS) -> list[Ending]:
        endings = self.train(steps=steps)
        assert endings and not endings[0].status, endings
        return endings

    def attempt(self, kind: str, rng: random.Random) -> str:
        shutil.rmtree(self.run)
        fault, harmed, cause = None, None, "File too large"
        if kind in ("kill", "failing write"):
            rank = rng.randrange(self.ranks)
            size = None if kind == "kill" else rng.choice([0, 10 ** rng.randrange(2, 7)])
            fault = Fault(rank, rng.randint(1, self.writes[rank]), size, rng.random() ** 4 / 20)
        else:
            shutil.copytree(self.halfway, self.run, symlinks=True)
            cause = (harmed := harm(self.run, kind, rng)).name
        endings = self.train(fault)
        outcome = "the unbroken curve"
        if endings and any(ending.status for ending in endings):
            errors = {ending.said.partition("mm: error")[2] for ending in endings} - {""}
            assert all(ending.status for ending in endings) and len(errors) == 1, endings
            assert cause in (error := errors.pop()) and "Traceback" not in endings[0].said, error
            outcome = "one true error"
        if fault and (path := self.run / "metrics.jsonl").exists():
            # One save may have been under way when the next was due.
            due = 2 * (path.read_bytes().count(b"\n") // 2) - 4
            assert max(intact_steps(self.run), default=0) >= due, "a checkpoint is lost"
        if harmed and outcome == "one true error":
            assert max(intact_steps(self.run)) >= HALFWAY - 2, "a checkpoint is lost"
            harmed.unlink()  # as the error advises
        self.finish()
        assert intact_steps(self.run)[STEPS] == self.weights, "the weights differ"
        first = HALFWAY + 1 if cause == "metrics.jsonl" else 1  # its harmed lines are not ours
        found = curve(self.run)
        assert all(found.get(s) == self.curve[s] for s in range(first, STEPS + 1)), "another curve"
        return outcome


def main(count: int = 100, first_seed: int = 0) -> int:
    # Killed processes leave semaphores, which Python clears up with a warning each.
    os.environ.update(OMP_NUM_THREADS="1", PYTHONWARNINGS="ignore:resource_tracker")
    tally = Counter[tuple[str, int, str]]()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        harness.use_cache(root / "cache")
        data = [harness.clips(root / "clips", (5, 16, 16)), f"validation.path={root}/clips"]
        data += ["data.on_overlap=keep"]
        trials = [Trials(root, data, ranks) for ranks in (1, 2)]
        for seed in range(first_seed, first_seed + count):
            kind, own = KINDS[seed % 4], trials[seed // 4 % 2]
            try:
                outcome = own.attempt(kind, random.Random(seed))
            except AssertionError as error:
                print(f"Seed {seed}, {kind}, {own.ranks} rank(s): {error}", flush=True)
                outcome = "FAILED"
            tally[kind, own.ranks, outcome] += 1
    for (kind, ranks, outcome), times in sorted(tally.items()):
        print(f"{kind}, {ranks} rank(s): {times} ended in {outcome}")
    return any(outcome == "FAILED" for _, _, outcome in tally)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
