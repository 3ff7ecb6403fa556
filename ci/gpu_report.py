"""Joins what the parts of gpu.sh have left in a folder so far into one report.json.

A part or a case that has not finished is null.
"""

import json
import sys
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

from mm.common.files import write_json

GOALS = {  # on one H100
    "dense_speedup": 1.4,
    "dense_mfu": 0.45,  # of the measured matmul rate
    "dense_tflops": 445,  # 45% of the card's rated 989
    "fast_speedup": 2.5,
    "ltx2_lora_seconds": 3.2,  # at most
}

folder, seconds = Path(sys.argv[1]), int(sys.argv[2])
report: dict[str, Any] = {"seconds": seconds}
report |= dict.fromkeys(("tests", "one_card", "benchmark", "ltx2", "more_tests"))
for part in ("tests", "more_tests"):
    if (folder / f"{part}.xml").exists():
        suite = ElementTree.parse(folder / f"{part}.xml").getroot()[0].attrib
        report[part] = {key: int(suite[key]) for key in ("tests", "failures", "errors", "skipped")}
if (folder / "one_card.json").exists():
    report["one_card"] = json.loads((folder / "one_card.json").read_text())
paths = [folder / name for name in ("eager.json", "fast.json", "denoise.json", "compiled.json")]
if parts := [json.loads(path.read_text()) for path in paths if path.exists()]:
    report["benchmark"] = parts[0] | {
        "trials": [trial for part in parts for trial in part["trials"]]
    }
report["targets"] = {name: {"goal": goal, "measured": None} for name, goal in GOALS.items()}
for trial in report["benchmark"]["trials"] if parts else ():
    (name, ours), (peer, theirs) = trial["contenders"].items()
    if trial["case"] == "recompute" and peer == "diffusers-eager":
        kind = "fast" if "fast" in name else "dense"
        report["targets"][f"{kind}_speedup"]["measured"] = theirs["ratio"]
        if kind == "dense":
            report["targets"]["dense_mfu"]["measured"] = ours["mfu"]
            report["targets"]["dense_tflops"]["measured"] = ours["tflops"]
for path in filter(Path.exists, (folder / "ltx2.json", folder / "ltx2_peer.json")):
    (trial,) = json.loads(path.read_text())["trials"]
    report["ltx2"] = (report["ltx2"] or {}) | trial["contenders"]
    if path.stem == "ltx2":
        (ours,) = trial["contenders"].values()
        report["targets"]["ltx2_lora_seconds"]["measured"] = ours["median"]
write_json(folder / "report.json", report)
