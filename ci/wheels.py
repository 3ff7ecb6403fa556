"""Gathers into ci/wheels what ci/gpu.sh needs on a Linux machine that has torch and no network.

The versions are those of this environment. With that machine's `pip freeze`, it leaves out the
packages that are there already in a version that will do.

    .venv/bin/python ci/wheels.py --python-version 3.12 [--has freeze.txt]
"""

import argparse
import subprocess
import sys
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

FOLDER = Path(__file__).with_name("wheels")
FOR_TESTS = ("pytest", "pytest-timeout", "pytest-xdist", "hypothesis")
OLDEST_GLIBC = 28  # torch's own wheels need 2.28.


def lacking(present: dict[str, str], python: str) -> set[str]:
    """The names of mm's requirements, and theirs in turn, that the other machine does not meet."""
    machine = {"python_version": python, "python_full_version": f"{python}.0"}
    machine |= {"sys_platform": "linux", "platform_system": "Linux"}
    found = set[str]()

    def visit(package: str, extra: str = "") -> None:
        for needed in map(Requirement, requires(package) or ()):
            if not needed.marker or needed.marker.evaluate(machine | {"extra": extra}):
                add(needed)

    def add(needed: Requirement) -> None:
        name = canonicalize_name(needed.name)
        is_met = name in present and needed.specifier.contains(present[name], prereleases=True)
        if name != "torch" and name not in found and not is_met:
            found.add(name)
            for extra in ("", *needed.extras):
                visit(name, extra)

    visit("mm-sora")
    for name in FOR_TESTS:
        add(Requirement(name))
    return found


def read_freeze(path: Path) -> dict[str, str]:
    pins = (line.split("==") for line in path.read_text().splitlines() if line.count("==") == 1)
    return {canonicalize_name(name.strip()): pinned.strip() for name, pinned in pins}


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--python-version", default="{}.{}".format(*sys.version_info))
    parser.add_argument("--machine", default="x86_64", choices=("x86_64", "aarch64"))
    parser.add_argument("--has", type=Path, metavar="FILE")
    parser.add_argument("--output", type=Path, default=FOLDER, metavar="FOLDER")
    given = parser.parse_args()
    if any(given.output.glob("*.whl")):
        sys.exit(f"{given.output} holds wheels already. Remove them, so that no versions mix.")
    names = lacking(read_freeze(given.has) if given.has else {}, given.python_version)
    if not names:
        print("That machine lacks nothing.")
        return 0
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, OLDEST_GLIBC + 1))]
    command = [
        sys.executable,
        "-m",
        "pip",
        "download",
        "--quiet",
        "--no-deps",
        "--only-binary=:all:",
    ]
    command += ["--dest", str(given.output), "--python-version", given.python_version]
    command += [f"--platform={system}_{given.machine}" for system in systems]
    if status := subprocess.call([*command, *(f"{name}=={version(name)}" for name in names)]):
        return status
    size = sum(wheel.stat().st_size for wheel in given.output.glob("*.whl"))
    print(f"Gathered {len(names)} wheels, {size / 2**20:.0f} MiB, into {given.output}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
