"""What the multi-process benchmarks share: made-up inputs, and launching themselves."""

import json
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from mm.demo import balls

# No weights but t5-small's: the demo's encoders, under a predictor of any size.
BASE = ["demo", "train.device=cpu", "logging.tensorboard=false", "data.workers=0"]


def clips(folder: Path, shape: tuple[int, int, int]) -> str:
    folder.mkdir(exist_ok=True)
    balls.write_clips(folder, shape, fps=6, variants=1)
    return f"data.path={folder}"


def use_cache(folder: Path) -> None:
    """In place of the user's, but for the hub's downloads."""
    from huggingface_hub.constants import HF_HOME

    os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=str(folder))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def launch(ranks: int, *arguments: object) -> None:
    """Run a script on this machine's loopback, with one thread a rank."""
    place = ["--nproc-per-node", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    command = [sys.executable, "-m", "torch.distributed.run", *place, *arguments]
    env = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run([str(word) for word in command], env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)


def metrics(run: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


class Plans(logging.Handler):
    """Collects the lines in which mm announces its memory settings."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if (line := record.getMessage()).startswith("Memory: about"):
            self.lines.append(line)

    @property
    def gib(self) -> float | None:
        return float(self.lines[-1].split()[2]) if self.lines else None
