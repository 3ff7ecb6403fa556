#!/usr/bin/env bash
# The CUDA tests, the README's one-card commands and the GPU benchmark, with random weights and no
# downloads.
#
#   ci/gpu.sh [--dry-run] [FOLDER]     keeps FOLDER/report.json up to date as it goes
#
# The dry run takes the same path on the CPU, at a tiny size and without compiling.
# PYTHON names an interpreter that has torch. What else it lacks comes from WHEELS, a folder that
# ci/wheels.py fills, by default ci/wheels. Nothing is installed into that interpreter.
# PARTS picks from "tests one-card benchmark ltx2 more-tests", to give one of them all of the time.
# CASES does the same within one-card, as in CASES="14b-lora-capped 14b-lora".
set -uo pipefail
dry=false
if [[ ${1:-} == --dry-run ]]; then dry=true && shift; fi
mkdir -p "${1:-runs/gpu}" && out=$(cd "${1:-runs/gpu}" && pwd) || exit 2
cd "$(dirname "$0")/.." || exit 2
python=${PYTHON:-.venv/bin/python}
parts=${PARTS:-tests one-card benchmark ltx2 more-tests}
export HF_HUB_OFFLINE=1 PYTHONPATH
rm -f "$out"/{tests,more_tests}.xml
rm -f "$out"/{one_card,eager,fast,denoise,compiled,ltx2,ltx2_peer,report}.json
# A part that is stopped cannot remove its own files, which are tens of GB.
TMPDIR=$(mktemp -d) && export TMPDIR || exit 2
trap 'rm -rf "$TMPDIR"' EXIT

for wheel in "${WHEELS:-ci/wheels}"/*.whl; do
    [[ ! -f $wheel ]] || "$python" -m zipfile --extract "$wheel" "$TMPDIR/site" || exit 2
done
# Compiled once here, since each process may be told to write no bytecode.
[[ ! -d $TMPDIR/site ]] || "$python" -m compileall -qq -j 0 "$TMPDIR/site"
PYTHONPATH="$PWD:$TMPDIR/site${PYTHONPATH:+:$PYTHONPATH}"
if ! "$python" -c 'import av, diffusers, hypothesis, pydantic, transformers, xdist'; then
    echo "$python lacks a package. Gather it with ci/wheels.py, where there is a network." >&2
    exit 2
fi

report() { "$python" ci/gpu_report.py "$out" "$SECONDS"; }
while sleep 5; do report; done >/dev/null 2>&1 &
reporter=$!
trap 'kill $reporter 2>/dev/null; rm -rf "$TMPDIR"' EXIT

status=0
has() { [[ " $parts " == *" $1 "* ]]; }
run_until() { # this many seconds after the script's start
    local left=$(($1 - SECONDS))
    ((left > 0)) || return 124
    timeout --kill-after 5 "$left" "$python" "${@:2}"
}
run() { run_until 520 "$@"; }

if $dry; then
    pytest=(-m pytest --quiet tests/device/test_tuned_path.py --junitxml)
    first="not cuda and not slow"
    card=(--dry-run)
    step=(benchmarks/step.py --rounds 1 --set train.device=cpu)
    wan=tiny ltx2=tiny
    ours=mm-eager
else
    # The tests' models are tiny, so many can share the card.
    pytest=(-m pytest --quiet tests/device --numprocesses auto --maxprocesses 16)
    pytest+=(--maxschedchunk 1 --tb short --show-capture no --junitxml)
    first="cuda and not exhaustive"
    card=()
    step=(benchmarks/step.py --rounds 3 --set train.device=cuda)
    wan=1.3b ltx2=real-6160
    ours=mm
fi
if has tests; then
    # It ends by 230 s, whatever the machine.
    $dry || run_until 230 -m mm doctor train.device=cuda || status=1
    ((status)) || run_until 230 "${pytest[@]}" "$out/tests.xml" -m "$first" || status=$?
    case $status in
    0) echo "First part: nothing is wrong, after $SECONDS s." ;;
    124 | 137) echo "First part: IT DID NOT FINISH in time. Look above for failures so far." ;;
    *) echo "First part: SOMETHING IS WRONG. The cause is above." ;;
    esac
    if ((status)); then report; exit 1; fi
fi
if has one-card; then
    read -ra cases <<<"${CASES:+--cases $CASES}"
    run benchmarks/one_card.py "${card[@]}" "${cases[@]}" --json "$out/one_card.json" || status=1
fi
if has benchmark; then
    # One peer at a time: three copies of the model and its optimizer would not fit the card.
    # The two runs that have targets come first.
    race=("${step[@]}" --sizes $wan --contenders)
    run "${race[@]}" $ours diffusers-eager --cases recompute --profile --json "$out/eager.json" || status=1
    run "${race[@]}" ${ours/mm/mm-fast} diffusers-eager --cases recompute --no-memory --profile --json "$out/fast.json" || status=1
    run "${race[@]}" $ours diffusers-eager --cases denoise --profile --json "$out/denoise.json" || status=1
    $dry || run "${race[@]}" $ours diffusers-compiled --cases recompute --json "$out/compiled.json" || status=1
fi
if has ltx2; then
    # Its weights fill half of the card, so each side runs alone, and draws them there.
    alone=("${step[@]}" --families ltx2 --sizes $ltx2 --cases lora --hollow --profile --contenders)
    run "${alone[@]}" $ours --json "$out/ltx2.json" || status=1
    run "${alone[@]}" diffusers-eager --json "$out/ltx2_peer.json" || status=1
fi
if has more-tests && ! $dry; then
    run "${pytest[@]}" "$out/more_tests.xml" -m "cuda and exhaustive" || status=1
fi

kill $reporter
report || status=1
echo "Wrote $out/report.json after $SECONDS s."
exit $status
