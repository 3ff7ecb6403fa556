#!/usr/bin/env bash
# The CUDA tests, the README's one-card commands and the GPU benchmark, with random weights and no
# downloads.
#
#   ci/gpu.sh [--dry-run] [FOLDER]     keeps FOLDER/report.json up to date as it goes
#
# The dry run takes the same path on the CPU, at a tiny size and without compiling.
# PYTHON names an interpreter that has mm's dependencies, pytest, pytest-xdist and hypothesis.
# PARTS picks from "tests one-card benchmark", to give one of them all of the time.
# CASES does the same within one-card, as in CASES="14b-lora-capped 14b-lora".
set -uo pipefail
dry=false
if [[ ${1:-} == --dry-run ]]; then dry=true && shift; fi
mkdir -p "${1:-runs/gpu}" && out=$(cd "${1:-runs/gpu}" && pwd) || exit 2
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-.venv/bin/python}
parts=${PARTS:-tests one-card benchmark}
export HF_HUB_OFFLINE=1 PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
rm -f "$out"/{tests.xml,one_card.json,eager.json,fast.json,compiled.json,report.json}
# A part that is stopped cannot remove its own files, which are tens of GB.
TMPDIR=$(mktemp -d) && export TMPDIR || exit 2

report() { "$python" ci/gpu_report.py "$out" "$SECONDS"; }
while sleep 5; do report; done >/dev/null 2>&1 &
reporter=$!
trap 'kill $reporter 2>/dev/null; rm -rf "$TMPDIR"' EXIT

status=0
run() { # within what is left of nine minutes
    local left=$((520 - SECONDS))
    ((left > 0)) && timeout --kill-after 5 "$left" "$python" "$@"
}

if $dry; then
    tests=(tests/device/test_tuned_path.py -m "not cuda and not slow")
    card=(--dry-run)
    race=(benchmarks/step.py --sizes tiny --rounds 1 --set train.device=cpu --contenders)
    ours=mm-eager
else
    "$python" -m mm doctor train.device=cuda || exit 1
    tests=(tests/device -m cuda --numprocesses 10 --tb short --show-capture no)
    card=()
    race=(benchmarks/step.py --sizes 1.3b --rounds 2 --set train.device=cuda --contenders)
    ours=mm
fi
# The tests' models are tiny, so they can share the card while the full-size one is being written.
if [[ $parts == *tests* ]]; then
    run -m pytest --quiet --junitxml "$out/tests.xml" "${tests[@]}" &
    testing=$!
fi
if [[ $parts == *one-card* ]]; then
    read -ra cases <<<"${CASES:+--cases $CASES}"
    run benchmarks/one_card.py "${card[@]}" "${cases[@]}" --json "$out/one_card.json" || status=1
fi
if [[ $parts == *tests* ]]; then wait "$testing" || status=1; fi
if [[ $parts == *benchmark* ]]; then
    # One peer at a time: three copies of the model and its optimizer would not fit the card.
    run "${race[@]}" $ours diffusers-eager --cases recompute denoise --profile --json "$out/eager.json" || status=1
    run "${race[@]}" ${ours/mm/mm-fast} diffusers-eager --cases recompute --no-memory --profile --json "$out/fast.json" || status=1
    $dry || run "${race[@]}" $ours diffusers-compiled --cases recompute --json "$out/compiled.json" || status=1
fi

kill $reporter
report || status=1
echo "Wrote $out/report.json after $SECONDS s."
exit $status
