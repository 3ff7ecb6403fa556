"""Whether this machine can compile, found out before a job depends on it."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from functools import cache
from importlib.util import find_spec
from pathlib import Path


def triton_obstacle() -> str | None:
    """Triton builds a small Python extension in C before it launches any kernel."""
    if not find_spec("triton"):
        return "Triton is not installed"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    return _obstacle(compiler, "C", "probe.c")


def cpp_obstacle() -> str | None:
    """On a CPU, Inductor's kernels are Python extensions in C++."""
    compiler = os.environ.get("CXX") or shutil.which("g++") or shutil.which("clang++")
    return _obstacle(compiler, "C++", "probe.cpp")


@cache
def _obstacle(compiler: str | None, language: str, file: str) -> str | None:
    if not compiler or not shutil.which(compiler):
        return f"there is no {language} compiler. Install one, as in the package build-essential"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, file).write_text("#include <Python.h>\n")
        command = [compiler, "-c", file, "-I", sysconfig.get_config_var("INCLUDEPY")]
        if subprocess.run(command, cwd=folder, capture_output=True).returncode:
            return (
                f"{compiler} cannot build a Python extension. Install Python's headers, as in the "
                "package python3-dev"
            )
    return None
