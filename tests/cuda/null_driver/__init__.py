"""A CUDA driver that computes nothing, under which torch's CUDA build runs without a card.

It is preloaded in place of the driver, the runtime, cuBLAS, cuSOLVER, cuDNN and NCCL.
docs/devices.md says what that shows. A call that the C++ files lack succeeds and writes
nothing, so suspect such a call first when a new torch crashes here.
"""

import ctypes
import hashlib
import os
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

SOURCES = Path(__file__).parent
LIBRARY = "libcuda.so.1"
REPLACED = re.compile(r"(__cuda|cuda|cublas|cudnn|cusolver|nccl|cu(?!File))[A-Z]\w*")
NEEDS_NO_CARD = re.compile(
    r".*Get(Error(Name|String)|LastError(String)?|(Cudart)?Version|Property)"
)
LAUNCHES = re.compile(r".*([gG]emm|gemv|LtMatmul$).*|cudnnBackendExecute")
TRITON_CALLS = {
    *("cuInit", "cuCtxGetLimit", "cuCtxSetLimit"),
    *("cuOccupancyMaxActiveClusters", "cuTensorMapEncodeIm2col"),
}


def is_active():
    return "NULL_SM" in os.environ


def count(name):
    """This process's launches, syncs, captures, replays, communicators or cuDNN plans so far."""
    read = ctypes.CDLL(LIBRARY).null_count
    read.restype = ctypes.c_long
    return read(name.encode())


def _folders(package):
    spec = find_spec(package)
    return [Path(folder) for folder in spec.submodule_search_locations] if spec else []


def _symbols(*arguments):
    listing = subprocess.check_output(["nm", "--format=posix", *arguments], text=True)
    return {re.split("[ @]", line)[0] for line in listing.splitlines()}


def _stub(name):
    result = "null_launch()" if LAUNCHES.fullmatch(name) else "0"
    return f'extern "C" int {name}() {{ return {result}; }}'


def _build(folder):
    libraries = [file for home in _folders("torch") for file in home.glob("lib/*.so")]
    if not any(file.name == "libtorch_cuda.so" for file in libraries):
        sys.exit(f"{sys.executable} has no CUDA build of torch. Run make test-cuda.")
    # The CUDA wheels' headers lack crt/, which Triton ships.
    headers = [path for home in _folders("nvidia") for path in home.glob("cu*/include")]
    headers += [home / "backends/nvidia/include" for home in _folders("triton")]
    compiler = ["g++", "-std=c++17", "-O1", "-fPIC", *(f"-I{path}" for path in headers)]
    subprocess.run([*compiler, "-c", *SOURCES.glob("*.cpp")], cwd=folder, check=True)
    objects = list(folder.glob("*.o"))

    called = set(filter(REPLACED.fullmatch, _symbols("-D", "--undefined-only", *libraries)))
    missing = (called | TRITON_CALLS) - _symbols("--defined-only", *objects)
    stubs = [_stub(name) for name in sorted(missing) if not NEEDS_NO_CARD.fullmatch(name)]
    (folder / "stubs.cpp").write_text("\n".join(['extern "C" int null_launch();', *stubs]))
    link = ["-shared", f"-Wl,-soname,{LIBRARY}", *objects, "stubs.cpp", "-ldl", "-o", LIBRARY]
    subprocess.run([*compiler, *link], cwd=folder, check=True)
    (folder / "libcuda.so").symlink_to(LIBRARY)


def built():
    """The library's folder, inside this Python environment. It is built when a source changes."""
    sources = b"".join(path.read_bytes() for path in sorted(SOURCES.glob("*.*")))
    key = hashlib.sha256(sources + version("torch").encode()).hexdigest()[:16]
    folder = Path(sys.prefix, "null-driver", key)
    if not folder.exists():
        folder.parent.mkdir(exist_ok=True)
        scratch = Path(tempfile.mkdtemp(dir=folder.parent))
        _build(scratch)
        scratch.rename(folder)
    return folder


def environment(sm, mib, cards=1):
    """The variables under which a new process finds such cards."""
    folder = built()
    return {
        "LD_PRELOAD": str(folder / LIBRARY),
        "TRITON_LIBCUDA_PATH": str(folder),
        "NULL_SM": str(sm),
        "NULL_MIB": str(mib),
        "NULL_CARDS": str(cards),
        # Sharing a segment between processes crashes without a real driver.
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",
        # Kernels are tuned at random here, so they must stay out of a real card's caches.
        "TORCHINDUCTOR_CACHE_DIR": str(folder.parent / "inductor"),
        "TRITON_CACHE_DIR": str(folder.parent / "triton"),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }
