"""How long a large dataset keeps a job from its first step, and how much of it the ranks read.

    python benchmarks/restart.py [CLIPS [CASE...]]

Every job is a new process with an empty user cache, as in a new container. Linux only.
"""

import csv
import json
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import harness

import mm
from mm.demo import balls
from mm.device import current

SHAPE = (5, 16, 16)
SETTINGS = [*harness.BASE, "predictor.num_layers=1", "data.frames=5", "data.height=16"]
SETTINGS += ["data.width=16", "train.global_batch_size=4", "train.micro_batch_size=1"]
CAPTION = "a long and detailed description of what happens in the clip, " * 10
# Each case's manifest, its share of CLIPS, and whether features are stored.
CASES = {
    "manifest": ("sized.csv", 1, False),
    "stored": ("sized.csv", 1, True),
    "unsized": ("unsized.csv", 0.1, False),
    "sidecars": ("", 0.1, False),
}


def write_clips(root: Path, count: int) -> list[str]:
    """Each is a file of its own name, linked to one of a few originals."""
    originals, names = sorted(root.glob("few/*.mp4")), []
    for index in range(count):
        names.append(f"{index // 1000:04d}/{index:07d}.mp4")
        if not (path := root / "data" / names[-1]).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.hardlink_to(originals[index % len(originals)])
    return names


def write_dataset(root: Path, manifest: str, count: int) -> Path:
    names = write_clips(root, count)
    if not manifest:
        for index, name in enumerate(names):
            (root / "data" / name).with_suffix(".txt").write_text(f"{index % 50} {CAPTION}")
        return root / "data"
    sizes = {"height": 16, "width": 16, "num_frames": 5, "fps": 6} if "un" not in manifest else {}
    with (path := root / "data" / manifest).open("w", newline="") as file:
        csv.writer(file).writerow(["path", "caption", *sizes])
        rows = ([name, f"{i % 50} {CAPTION}", *sizes.values()] for i, name in enumerate(names))
        csv.writer(file).writerows(rows)
    return path


def measure(root: Path, *words: str) -> None:
    """One rank of one job. A small job goes first, so that imports do not count."""
    import torch.distributed as dist

    dist.init_process_group("gloo")
    harness.use_cache(Path(tempfile.mkdtemp(dir=root)))
    small = [f"data.path={root}/few", f"train.output_dir={root}/warm-{os.getppid()}"]
    mm.train(SETTINGS, small, "train.steps=1")
    reads, marks = Counter[str](), []

    def watch(event: str, arguments: tuple[Any, ...]) -> None:
        if event in ("open", "os.scandir") and str(arguments[0]).startswith(f"{root}/data"):
            reads["clips" if str(arguments[0]).endswith(".mp4") else "other"] += 1

    def progress(task: str, done: int, total: int, note: str = "") -> None:
        if task == "train":
            marks.append(time.perf_counter())

    sys.addaudithook(watch)
    started = time.perf_counter()
    mm.train(SETTINGS, list(words), progress=progress)
    seconds = marks[1] - started if marks else 0
    figures = {"seconds": seconds, "peak": current().peak_memory(), **reads}
    (root / f"rank-{dist.get_rank()}.json").write_text(json.dumps(figures))
    dist.destroy_process_group()


def report(root: Path, title: str, ranks: int, *words: str) -> None:
    harness.launch(ranks, __file__, "measure", root, *words)
    shares = [json.loads((root / f"rank-{rank}.json").read_text()) for rank in range(ranks)]
    clips, other = (sum(share.get(key, 0) for share in shares) for key in ("clips", "other"))
    print(
        f"  {title}, {ranks} rank(s): first step done in {shares[0]['seconds']:.1f} s, peak "
        f"{shares[0]['peak'] / 1e6:.0f} MB. Opened {clips} clips and {other} other paths",
        flush=True,
    )


def main(clips: int, cases: list[str]) -> None:
    for case in cases or CASES:
        manifest, share, stored = CASES[case]
        with tempfile.TemporaryDirectory() as scratch:
            (few := (root := Path(scratch)) / "few").mkdir()
            balls.write_clips(few, SHAPE, fps=6, variants=2)
            path = write_dataset(root, manifest, count := int(clips * share))
            print(f"{case}, {count} clips:", flush=True)
            for ranks in (1, 4):
                words = [f"data.path={path}", f"train.output_dir={root}/run-{ranks}"]
                words += [f"encode_once={stored}"]
                report(root, "First start", ranks, *words, "train.steps=1")
                report(root, "Restart", ranks, *words, "train.steps=2")


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(Path(sys.argv[2]), *sys.argv[3:])
    else:
        main(int(sys.argv[1]) if sys.argv[1:] else 1_000_000, sys.argv[2:])
