"""Starting jobs as users do, and reading what they leave behind."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from tests.support import pools

ROOT = pools.ROOT
MM = [sys.executable, "-m", "mm"]


def metrics(run):
    return [json.loads(line) for line in (Path(run) / "metrics.jsonl").read_text().splitlines()]


def curve(run):
    return np.array([(line["step"], line["loss"], line["grad_norm"]) for line in metrics(run)])


def val_losses(run):
    return [line["val_loss"] for line in metrics(run) if "val_loss" in line]


def checkpoints(run):
    return sorted(path.name for path in (run / "checkpoints").iterdir())


def flip_a_bit(path, place=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if place is None else place] ^= 1
    path.write_bytes(data)


def stored_many(run, names, step=None):
    """Tensors of a checkpoint, read by torch alone."""
    folder = max(Path(run).glob(f"checkpoints/step-{f'{step:06d}' if step else '*'}"))
    entries = dcp.FileSystemReader(folder).read_metadata().state_dict_metadata
    state = {n: torch.empty(entries[n].size, dtype=entries[n].properties.dtype) for n in names}
    dcp.load(state, checkpoint_id=folder)
    return state


def stored(run, name, step=None):
    return stored_many(run, [name], step)[name]


def assert_same_curve(run, reference, tolerance=1e-4):
    np.testing.assert_allclose(curve(run), curve(reference), rtol=tolerance, atol=0)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(ranks, *arguments):
    place = ["--master-addr", "127.0.0.1", "--master-port", free_port()]
    return [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        *place,
        *arguments,
    ]


def start(command, log, env=None):
    with Path(log).open("ab") as file:
        return subprocess.Popen(
            [str(word) for word in command],
            cwd=ROOT,
            env=os.environ | (env or {}),
            stdout=file,
            stderr=file,
        )


def finish(command, expect=0, timeout=900, cwd=ROOT, env=None):
    words, env = [str(word) for word in command], os.environ | (env or {})
    with subprocess.Popen(
        words, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            output = process.communicate(timeout=timeout)[0]
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun then ends its workers; a kill would orphan them
            raise
    assert process.returncode == expect, output[-6000:]
    return output


def wait_until(condition, process, timeout=240):
    deadline = time.monotonic() + timeout
    while not condition():
        assert process.poll() is None, "the job ended first"
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.001)


def lines_written(run):
    path = Path(run) / "metrics.jsonl"
    return path.read_bytes().count(b"\n") if path.exists() else 0


def on_ranks(ranks, command, compiler="aot_eager", env=None):
    """The command's outcome on each rank. The usual compiler traces, and builds no C++."""
    env = env or {}

    def start():
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
        shared |= {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "OMP_NUM_THREADS": "1"}
        places = [{"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)]
        return pools.Pool("tests.support.worker", [shared | place | env for place in places])

    request = {"words": [str(word) for word in command], "compiler": compiler}
    return pools.ask((ranks, *env.items()), start, request)


def succeed_on_ranks(ranks, command, **options):
    outcome = on_ranks(ranks, command, **options)
    assert [rank["status"] for rank in outcome] == [0] * ranks, outcome
    return outcome


def on_card(*words, **options):
    """A command for `on_simulated`. The options are those of `simulated._perform`."""
    return {"words": [*map(str, words), "train.device=cuda"], **options}


def on_simulated(command):
    """The command's outcome on the simulated accelerator."""
    (outcome,) = pools.ask(
        "simulated", lambda: pools.Pool("tests.support.simulated", [{}]), command
    )
    return outcome


def _kept(folder, outcomes):
    folder.mkdir(parents=True)
    (folder / "outcomes.json").write_text(json.dumps(outcomes))
    return outcomes


def launch_many(ranks, folder, commands, compiler="aot_eager", env=None):
    """Each named command's outcome on each rank. The folder gets a copy of them."""
    return _kept(folder, {name: on_ranks(ranks, c, compiler, env) for name, c in commands.items()})


def simulate(folder, commands):
    """Each named command's outcome on the simulated accelerator. The folder gets a copy of them."""
    return _kept(folder, {name: on_simulated(command) for name, command in commands.items()})


class Outcomes(dict):
    """Named commands' outcomes. A command runs when a test first asks for its outcome, so the
    cases that are left out cost nothing. `needs` names the commands that must run before one."""

    def __init__(self, perform, commands, needs=None):
        self.perform, self.commands, self.needs = perform, commands, needs or {}

    def __missing__(self, name):
        for earlier in self.needs.get(name, ()):
            self[earlier]
        self[name] = self.perform(self.commands[name])
        return self[name]


def importing_from(site):
    """The environment in which a process finds the package there, and not in the checkout."""
    return {"PYTHONPATH": os.pathsep.join(map(str, [site, ROOT / "tests/support/startup"]))}


def install(scratch, site):
    """Build the wheel, through the sdist, and install it into that folder."""
    litter = shutil.ignore_patterns(".*", "__pycache__", "*.egg-info", "build", "runs", "tests")
    source = shutil.copytree(ROOT, scratch / "source", ignore=litter)
    finish([sys.executable, "-m", "build", "--outdir", scratch, source])
    shutil.rmtree(source)
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", site]
    finish([*pip, next(scratch.glob("*.whl"))])
