"""`logging.profile_step`: a trace of one step, for Perfetto or chrome://tracing."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from mm.common.errors import CannotWrite, UserError
from mm.common.outputs import Ledger, scratch_folder
from mm.device import current

log = logging.getLogger(__name__)


@contextmanager
def traced(run: Path, step: int, rank: int) -> Iterator[None]:
    with torch.profiler.profile(record_shapes=True) as profiler:
        yield
        current().synchronize()
    ledger = Ledger(run)
    path = ledger.place_for(run / f"profile/step-{step:06d}-rank-{rank}.json")
    try:
        with scratch_folder(run, "train.output_dir") as folder, ledger.replacing(path) as scratch:
            # The profiler only prints its failures, and leaves what it got as far as.
            try:
                profiler.export_chrome_trace(str(trace := folder / "trace.json"))
                json.loads(trace.read_text(errors="replace"), strict=False)
            except (ValueError, RuntimeError, FileNotFoundError):
                raise CannotWrite(path, "it came out incomplete, as on a full disk") from None
            trace.replace(scratch)
    except UserError as error:
        log.warning("The trace is not saved. %s", error)
    else:
        log.info("Wrote the trace %s.", path)
