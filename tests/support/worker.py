"""Runs many `mm` commands in one torchrun launch, since launching costs more than they do."""

import contextlib
import faulthandler
import io
import json
import os
import sys
from collections import Counter
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import mm
from mm.cli import main
from mm.data import loader
from mm.device.cpu import Cpu
from mm.encoders.frozen import Encoders
from mm.transforms import offload
from tests.support import ascend, heap


def count_calls(owner, name, calls):
    original = getattr(owner, name)

    def counted(*args):
        calls.append(name)
        return original(*args)

    setattr(owner, name, counted)


def predict(run, data, output):
    torch.save(mm.predict(run, data, batch_size=2), f"{output}{dist.get_rank()}.pt")
    return 0


if __name__ == "__main__":
    if sys.platform == "linux":  # with more ranks than cores, gloo's threads then spin less
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    listing, calls, results = Path(sys.argv[1]), [], {}
    count_calls(Encoders, "encode_clip", calls)
    count_calls(Encoders, "encode_caption", calls)
    count_calls(loader, "read_frames", calls)
    count_calls(Cpu, "pinned_like", calls)
    backend = sys.argv[2]
    offload._SMALLEST = int(os.environ.get("SMALLEST_OFFLOADED", offload._SMALLEST))
    dist.init_process_group("gloo")
    for name, command in json.loads(listing.read_text()).items():
        print("starting", name, flush=True)
        calls.clear()
        heap.settle()
        faulthandler.dump_traceback_later(
            600 if backend == "inductor" else 180, exit=True
        )  # a deadlock fails with its place
        with (
            pytest.MonkeyPatch.context() as patch,
            contextlib.redirect_stderr(io.StringIO()) as said,
        ):
            if "train.device=npu" in command:
                ascend.install(patch, calls)
            if "train.compile=true" in command:
                torch.compiler.reset()
                whole = not any(word.startswith("train.pack_tokens") for word in command)
                patch.setattr(
                    torch, "compile", partial(torch.compile, backend=backend, fullgraph=whole)
                )
            status = predict(*command[1:]) if command[0] == "predict" else main(command)
        results[name] = {"status": status, "said": said.getvalue(), "calls": Counter(calls)}
        results[name]["groups"] = dist.get_pg_count()
    listing.with_name(f"rank{dist.get_rank()}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
