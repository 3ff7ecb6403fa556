"""Whether the verdict finds planted faults, leaves equal checkpoints tied, and saves samples.

    python benchmarks/planted_faults.py runs/demo --output runs/planted
    python benchmarks/verdict.py runs/demo runs/planted faults equal seeds eight

Every case is judged on the DMD2 student in bf16. The rule was fixed on --first-seed 0 and 1, so
the count starts at 100.
"""

import argparse
import gc
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mm.demo import balls
from mm.evaluation.candidates import candidates
from mm.evaluation.options import Options
from mm.evaluation.run import evaluate
from mm.evaluation.samples import Videos

Judge = Callable[..., tuple[dict[str, Any], int]]

PROMPTS = 32
PLANTED = {
    "undertrained": "undertrained",
    "overtrained": "overtrained",
    "stills": "motion",
    "leaking": "leak",
    "rounded": "merge",
    "student": "deployment",
}


def checkpoints(run: Path) -> list[Path]:
    return sorted((run / "checkpoints").glob("step-*"))


def faults(planted: Path, judge: Judge) -> Counter[str]:
    runs = ["good", *PLANTED]
    verdict, _ = judge([checkpoints(planted / run)[-1] for run in runs])
    found = Counter[str]()
    if verdict["best"] == str(checkpoints(planted / "good")[-1]):
        found["good is chosen"] += 1
    for row in verdict["judged"]:
        run = ["base", *runs][row["model"]]
        names = [fault["name"] for fault in row["faults"]]
        if run in PLANTED and names[:1] == [PLANTED[run]]:
            found[f"{run} is named first for its fault"] += 1
        found.update(f"{run} is also called {name}" for name in names if name != PLANTED.get(run))
    return found


def equal(planted: Path, judge: Judge) -> Counter[str]:
    """Three checkpoints of one run, two steps apart."""
    return Counter([judge(checkpoints(planted / "good"))[0]["outcome"]])


def seeds(planted: Path, judge: Judge) -> Counter[str]:
    """One recipe, trained from three seeds."""
    runs = ("good", "good-1", "good-2")
    return Counter([judge([checkpoints(planted / run)[-1] for run in runs])[0]["outcome"]])


def eight(planted: Path, judge: Judge) -> Counter[str]:
    """The rounds against judging all of a run's eight checkpoints on every prompt."""
    found = Counter[str]()
    leaders = []
    for name, in_rounds in (("in rounds", True), ("in full", False)):
        verdict, videos = judge(checkpoints(planted / "peaked"), in_rounds)
        leaders.append(verdict["best"] or verdict["tied"][0])
        found[f"videos {name}"] += videos
        found[f"{verdict['outcome']} {name}: {Path(leaders[-1]).name}"] += 1
    if leaders[0] == leaders[1]:
        found["the same leader"] += 1
    return found


def main() -> None:
    cases = {case.__name__: case for case in (faults, equal, seeds, eight)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("demo", type=Path)
    parser.add_argument("planted", type=Path)
    parser.add_argument("cases", nargs="+", choices=cases)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--first-seed", type=int, default=100)
    a = parser.parse_args()
    logging.getLogger("mm").setLevel(logging.ERROR)
    gc.freeze()  # Each model that is unloaded starts a collection.
    prompts = a.planted / "prompts.txt"
    captions = [balls.caption("[trigger]", way) for way in balls.DIRECTIONS]
    prompts.write_text("\n".join(captions * (PROMPTS // len(captions))), encoding="utf-8")

    needed = set[Path]()
    make = Videos.make

    def counting(videos: Videos) -> None:
        needed.update(videos.paths)  # Also those that an earlier evaluation has made.
        make(videos)

    Videos.make = counting

    def judge(
        seed: int, models: Sequence[Path], in_rounds: bool = True
    ) -> tuple[dict[str, Any], int]:
        options = Options(
            data=a.planted / "data" / "held-out",
            output=a.planted / "report",
            overrides=["validation.max_clips=16", "train.device=cpu"],
            prompts=prompts,
            seed=1000 * seed,  # A prompt adds its number to this.
            train_clips=64,
            config=a.planted / "deployed.yaml",
            all_checkpoints=in_rounds,
        )
        needed.clear()
        report = evaluate(candidates([str(a.demo), *map(str, models)], options), options)
        print(f"Seed {seed}, {len(needed)} videos: {report['verdict']['answer']}", flush=True)
        for reason in report["verdict"]["reasons"]:
            print(f"    {reason}", flush=True)
        return report["verdict"], len(needed)

    for name in a.cases:
        found = Counter[str]()
        for seed in range(a.first_seed, a.first_seed + a.seeds):
            found += cases[name](a.planted, partial(judge, seed))
        print(f"{name}, over {a.seeds} seeds:")
        for what, count in sorted(found.items()):
            print(f"{count:6}  {what}", flush=True)


if __name__ == "__main__":
    main()
