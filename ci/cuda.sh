#!/usr/bin/env bash
# The CUDA path's tests: on a card if there is one, and on the null driver otherwise.
#
#   ci/cuda.sh [--short] [PYTEST ARGUMENTS]
#
# --short is what CI runs: on the null driver, one kind of card and no exhaustive test.
# CARDS picks the null driver's kinds, as in CARDS="89 90".
set -euo pipefail
cd "$(dirname "$0")/.."
python=.venv-cuda/bin/python
pytest=(-m pytest --quiet --numprocesses 2)
chosen="not cuda"
cards=${CARDS:-89 86 90}
if [[ ${1:-} == --short ]]; then
    shift
    chosen="not cuda and not exhaustive"
    cards=${CARDS:-89}
fi

if [[ $(uname -sm) != "Linux x86_64" ]] && ! command -v nvidia-smi >/dev/null; then
    echo "Skipping the CUDA tests: there is no card, and the null driver needs x86-64 Linux."
    exit 0
fi
make --no-print-directory --silent .venv-cuda/installed
"$python" -m compileall -q mm tests/support

if "$python" -c 'import sys, torch; sys.exit(not torch.cuda.is_available())'; then
    "$python" "${pytest[@]}" tests/device -m cuda "$@"
    exec "$python" "${pytest[@]}" tests/cuda -m "$chosen" "$@"
fi
# Jobs at full size take the same memory on every kind of card, so they run on the first alone.
sizes=()
for sm in $cards; do
    echo "On the null driver, as sm_$sm:"
    "$python" -m tests.cuda.null_driver --sm "$sm" -- \
        python "${pytest[@]}" tests/cuda -m "$chosen" "${sizes[@]}" "$@"
    sizes=(--ignore tests/cuda/test_memory.py --ignore tests/cuda/test_main_job.py)
done
