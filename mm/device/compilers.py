"""Whether this machine can compile, found out before a job depends on it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path


def triton_obstacle() -> str | None:
    """Triton builds a small Python extension in C before it launches any kernel."""
    on_windows = sys.platform == "win32"
    if not (triton := find_spec("triton")):
        return f"{'triton-windows' if on_windows else 'Triton'} is not installed"
    if on_windows:  # That package brings a compiler of its own.
        usual = shutil.which(str(Path(str(triton.origin)).parent / "runtime/tcc/tcc.exe"))
    else:
        usual = shutil.which("gcc") or shutil.which("clang")
    compiler = os.environ.get("CC") or usual
    return _obstacle(compiler, "C", "probe.c")


def cpp_obstacle() -> str | None:
    """On a CPU, Inductor's kernels are Python extensions in C++."""
    usual = "cl" if sys.platform == "win32" else shutil.which("g++") or shutil.which("clang++")
    return _obstacle(os.environ.get("CXX") or usual, "C++", "probe.cpp")


@cache
def _obstacle(compiler: str | None, language: str, file: str) -> str | None:
    if sys.platform == "win32":
        for_compiler = "Start mm from the x64 Native Tools prompt of Visual Studio"
        for_headers = "Use a Python that has its headers, as python.org's does"
    else:
        for_compiler = "Install one, as in the package build-essential"
        for_headers = "Install Python's headers, as in the package python3-dev"
    if not compiler or not shutil.which(compiler):
        return f"there is no {language} compiler. {for_compiler}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, file).write_text("#include <Python.h>\n")
        command = [compiler, "-c", file, "-I", sysconfig.get_config_var("INCLUDEPY")]
        if subprocess.run(command, cwd=folder, capture_output=True).returncode:
            return f"{compiler} cannot build a Python extension. {for_headers}"
    return None
