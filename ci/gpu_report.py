"""Joins what the parts of gpu.sh have left in a folder so far into one report.json.

A part or a case that has not finished is null.
"""

import json
import sys
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from mm.common.files import write_json

folder, seconds = Path(sys.argv[1]), int(sys.argv[2])
report: dict[str, Any] = {"seconds": seconds, "tests": None, "one_card": None, "benchmark": None}
if (folder / "tests.xml").exists():
    suite = ElementTree.parse(folder / "tests.xml").getroot()[0].attrib
    report["tests"] = {key: int(suite[key]) for key in ("tests", "failures", "errors", "skipped")}
if (folder / "one_card.json").exists():
    report["one_card"] = json.loads((folder / "one_card.json").read_text())
paths = [folder / name for name in ("eager.json", "compiled.json")]
if parts := [json.loads(path.read_text()) for path in paths if path.exists()]:
    report["benchmark"] = parts[0] | {
        "trials": [trial for part in parts for trial in part["trials"]]
    }
write_json(folder / "report.json", report)
