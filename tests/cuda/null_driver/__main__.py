"""Run a command on a card that computes nothing. The driver is built on first use.

.venv-cuda/bin/python -m tests.cuda.null_driver --sm 89 --mib 24080 -- python -m mm doctor
"""

import argparse
import os
import sys
from pathlib import Path

from tests.cuda.null_driver import environment

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--sm", type=int, default=89, help="86 is an RTX 3090, 89 a 4090, 90 an H100")
parser.add_argument("--mib", type=int, default=81079, help="each card's memory")
parser.add_argument("--cards", type=int, default=1)
parser.add_argument("command", nargs="+", help="after --")
given = parser.parse_args()

os.environ.update(environment(given.sm, given.mib, given.cards))
os.environ["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
os.execvp(given.command[0], given.command)
