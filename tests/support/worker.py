"""One rank of a pool, which runs the `mm` commands that `runs.on_ranks` sends it."""

import contextlib
import faulthandler
import io
import os
import sys
from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist

import mm
from mm.cli import main
from mm.data import loader
from mm.device.cpu import Cpu
from mm.encoders.frozen import Encoders
from mm.transforms import offload
from tests.support import ascend, gradients, heap, pools


def count_calls(owner, name, calls):
    original = getattr(owner, name)

    def counted(*args):
        calls.append(name)
        return original(*args)

    setattr(owner, name, counted)


def predict(run, data, output):
    torch.save(mm.predict(run, data, batch_size=2), f"{output}{dist.get_rank()}.pt")
    return 0


def perform(calls, words, compiler):
    print("starting", *words, flush=True)
    calls.clear()
    heap.settle()
    # A deadlock fails with its place.
    faulthandler.dump_traceback_later(600 if compiler == "inductor" else 180, exit=True)
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as said:
        if "train.device=npu" in words:
            ascend.install(patch, calls)
        if "train.compile=true" in words:
            torch.compiler.reset()
            whole = not any(word.startswith("train.pack_tokens") for word in words)
            patch.setattr(
                torch, "compile", partial(torch.compile, backend=compiler, fullgraph=whole)
            )
        function = {"predict": predict, "gradients": gradients.record}.get(words[0])
        status = function(*words[1:]) if function else main(words)
    faulthandler.cancel_dump_traceback_later()
    return {
        "status": status,
        "said": said.getvalue(),
        "calls": Counter(calls),
        "groups": dist.get_pg_count(),
    }


if __name__ == "__main__":
    if sys.platform == "linux":  # with more ranks than cores, gloo's threads then spin less
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    calls = []
    count_calls(Encoders, "encode_clip", calls)
    count_calls(Encoders, "encode_caption", calls)
    count_calls(loader, "read_frames", calls)
    count_calls(Cpu, "pinned_like", calls)
    offload._SMALLEST = int(os.environ.get("SMALLEST_OFFLOADED", offload._SMALLEST))
    dist.init_process_group("gloo")
    pools.serve(partial(perform, calls))
    dist.destroy_process_group()
