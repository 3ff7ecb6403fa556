#!/usr/bin/env bash
# The test suite, on two workers. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
# Compiled once here, since each process that the tests start may be told to write no bytecode.
.venv/bin/python -m compileall -q mm tests/support
exec .venv/bin/python -m pytest --quiet --numprocesses 2 --dist loadgroup "$@"
