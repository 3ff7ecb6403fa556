"""Processes that stay for the whole test session and run one request after another.

Importing the libraries takes far longer than a tiny job does, so tests share these processes.
A request and each answer to it are one line of JSON.
"""

import json
import os
import select
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[2]
_running = {}


class Pool:
    """One process of `module` for each of the environments. The module must call `serve`."""

    def __init__(self, module, environments):
        self.log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.processes = [
            subprocess.Popen(
                [sys.executable, "-m", module],
                cwd=ROOT,
                env=os.environ | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self.log,
                text=True,
            )
            for environment in environments
        ]

    def ask(self, request):
        """Each process's answer. If one of them ends instead, the end of the log is the error."""
        for process in self.processes:
            print(json.dumps(request), file=process.stdin, flush=True)
        answers = dict.fromkeys(process.stdout for process in self.processes)
        while waiting := [pipe for pipe, line in answers.items() if line is None]:
            for pipe in select.select(waiting, [], [])[0]:
                answers[pipe] = pipe.readline()
                if not answers[pipe]:
                    self.log.seek(0)
                    raise AssertionError(f"A process ended in {request}\n{self.log.read()[-6000:]}")
        return [json.loads(line) for line in answers.values()]

    def close(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.communicate()
        self.log.close()


def ask(key, start, request):
    """The answers of the pool with this key, which `start` makes if it is not running."""
    if key not in _running:
        _running[key] = start()
    try:
        return _running[key].ask(request)
    except BaseException:
        # After a crash or a timeout the processes are out of step, so the next test gets new ones.
        _running.pop(key).close()
        raise


def close_all():
    while _running:
        _running.popitem()[1].close()


def serve(perform):
    """Answer each request with `perform(**request)`, until the test process closes the pipe."""
    # The pipe stays open until the process ends, so that a traceback is in the log by then.
    with os.fdopen(os.dup(1), "w", closefd=False) as answers:
        os.dup2(2, 1)  # what a command prints goes to the log
        for line in sys.stdin:
            print(json.dumps(perform(**json.loads(line))), file=answers, flush=True)
