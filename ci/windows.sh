#!/usr/bin/env bash
# The commands under Wine, with Windows' own Python and wheels.
#
#   ci/windows.sh [PYTEST ARGUMENTS]
#   ci/windows.sh --python ARGUMENTS    runs that Python itself
#
# The first run installs about 2.5 GB in .venv-windows, or in the folder that WINDOWS_ENV names.
set -euo pipefail
cd "$(dirname "$0")/.."

for program in wine x86_64-w64-mingw32-ld micromamba; do
    if ! command -v "$program" >/dev/null; then
        echo "$program is not installed. The Windows tests need x86-64 Linux, micromamba, and" >&2
        echo "Debian's packages wine, wine64 and binutils-mingw-w64-x86-64 or their like." >&2
        exit 1
    fi
done

home=$(realpath --canonicalize-missing "${WINDOWS_ENV:-.venv-windows}")
py=$home/py
export WINEPREFIX=$home/prefix WINEDEBUG=-all
# Microsoft's C and C++ runtimes, which come with Python, take the place of Wine's.
runtimes=ucrtbase,msvcp140,msvcp140_1,msvcp140_2,msvcp140_atomic_wait,vcruntime140,vcruntime140_1,vcomp140,concrt140
export WINEDLLOVERRIDES="mscoree,mshtml=;$runtimes=n,b"
# Wine's drive Z: is the root folder.
export WINEPATH="Z:${py//\//\\};Z:${py//\//\\}\\Library\\bin"
# Intel's OpenMP asks for processor groups in a way that Wine does not answer.
export KMP_AFFINITY=disabled
# Wine reads the host's file names in the encoding of this locale.
export LC_ALL=C.UTF-8
# Without bytecode on the disk, each start would compile torch again.
unset PYTHONDONTWRITEBYTECODE

wanted=$(grep --no-filename -E '[a-z0-9][>=]=[0-9]' pyproject.toml ci/constraints*.txt | cksum)
if [[ $(cat "$home/installed" 2>/dev/null) != "$wanted" ]]; then
    echo "Installing Windows' Python and wheels in $home"
    mkdir -p "$home"
    if [[ ! -f $py/python.exe ]]; then
        micromamba create --quiet --yes --root-prefix "$home/mamba" --prefix "$py" \
            --platform win-64 --override-channels --channel conda-forge python=3.11
    fi
    python3 -m venv "$home/uv"
    "$home/uv/bin/pip" install --quiet uv
    # The tested versions, with the newest torch.
    grep --invert-match '^torch==' ci/constraints.txt | cat - ci/constraints-cuda.txt >"$home/constraints.txt"
    "$home/uv/bin/uv" pip install --quiet --no-cache --python "$home/uv/bin/python" \
        --target "$py/Lib/site-packages" --python-platform x86_64-pc-windows-msvc --python-version 3.11 \
        --only-binary :all: --no-binary docopt --constraint "$home/constraints.txt" \
        --requirement pyproject.toml --extra prepare hypothesis pytest pytest-timeout triton-windows
    # Wheels written in Rust draw random numbers from a library that Wine 8 lacks.
    printf 'LIBRARY bcryptprimitives.dll\nEXPORTS\nProcessPrng=advapi32.SystemFunction036\n' >"$home/random.def"
    x86_64-w64-mingw32-ld --shared -e 0 "$home/random.def" -o "$py/bcryptprimitives.dll"
    wine wineboot --init 2>/dev/null
    wine winecfg -v win10 2>/dev/null
    echo "$wanted" >"$home/installed"
fi

export WINDOWS_PYTHON=$py/python.exe
if [[ ${1:-} == --python ]]; then
    shift
    exec wine "$WINDOWS_PYTHON" "$@"
fi
exec .venv/bin/python -m pytest --quiet tests/windows/test_wine.py "$@"
