import logging
import os
import sys

import pytest

from mm.cli import display


@pytest.mark.parametrize("first", ["message", "progress"])
def test_a_job_goes_on_when_nobody_reads_its_messages(monkeypatch, first):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stderr", pipe)
        with display.console() as progress:
            if first == "message":
                logging.getLogger("mm").warning("Saving.")
            progress("train", 1, 1, "loss 1")
        assert os.path.samestat(os.fstat(writer), os.stat(os.devnull))  # noqa: PTH116
