"""Which methods reach the defaults' held-out loss soonest, from scratch and for a LoRA.

    OMP_NUM_THREADS=1 python benchmarks/time_to_quality.py wheels runs/quality

wheels.py says how to fill that folder. It takes about two hours of one core, and runs that are in
the output folder already are not repeated.

The defaults run at their best learning rate. Each other candidate gets as many steps as fit a share
of their time, on one seed. The defaults and the best candidate then get three. A run's time is
the CPU time of its steps. Each study also writes samples.png.
"""

import argparse
import statistics
from pathlib import Path
from typing import NamedTuple

from quality_data import write_footage, write_generated
from quality_runs import Run
from quality_samples import describe, draw, sampled_latents, stored_latents

SEEDS = range(3)


class Study(NamedTuple):
    defaults: Run
    other_rates: tuple[float, ...]  # at which the defaults did worse
    best: Run  # of those whose samples show no seams
    longer: list[Run]  # the best one with the steps that it needs to equal the defaults
    others: list[Run]


def from_scratch(data: Path) -> Study:
    """The candidates have a third of the defaults' time."""

    def run(methods: str, steps: int, lr: float = 0.008) -> Run:
        return Run(data, None, tuple(methods.split()), steps, lr)

    others = [
        run("", 300, 0.004),
        run("", 300),
        run("stratified", 300),
        run("muon", 300),
        run("muon repa", 250),
        run("muon routing", 420),
        run("muon sparsity", 500),
        run("muon stratified stages", 860),
        run("muon stratified stages routing", 1150),
        run("muon stages sparsity", 1100),
    ]
    return Study(run("", 900, 0.004), (0.002,), run("muon stages", 860), [], others)


def lora(data: Path, base: Path) -> Study:
    """The candidates have half of the defaults' time."""

    def run(methods: str, steps: int, lr: float = 0.008) -> Run:
        return Run(data, base, tuple(methods.split()), steps, lr)

    others = [
        run("muon", 200),
        run("muon stratified", 200),
        run("muon routing", 285),
        run("muon stages", 590),
        run("muon stages-half", 340, 0.016),
        run("muon", 200, 0.048),
        run("muon sparsity", 340, 0.024),
        run("muon repa", 175, 0.024),
        run("muon stratified", 200, 0.032),
        run("muon low-momentum", 200, 0.032),
        run("muon stages-quarter", 245, 0.032),
    ]
    best, longer = (run("muon", steps, 0.024) for steps in (200, 260))
    return Study(run("", 400, 0.016), (0.002, 0.008, 0.032), best, [longer], others)


def compare(study: Study) -> None:
    repeated = study.defaults, study.best, *study.longer
    rows = [[run._replace(seed=seed) for seed in SEEDS] for run in repeated]
    rows += [[study.defaults._replace(lr=lr)] for lr in study.other_rates]
    rows += [[run] for run in study.others]
    whole = statistics.mean(run.train().seconds for run in rows[0])
    for row in rows:
        run, results = row[0], [run.train() for run in row]
        share = statistics.mean(result.seconds for result in results) / whole
        losses = ", ".join(f"{result.loss:.4f}" for result in results)
        print(f"{run.name} | lr {run.lr} | {run.steps} steps | {share:.0%} | {losses}", flush=True)


def look_at_samples(study: Study, prompt: str) -> None:
    data = study.defaults.data
    runs = [study.defaults, study.best, *(run for run in study.others if "sparsity" in run.methods)]
    print("The clips |", describe(stored_latents(data / "features")))
    for run in runs:
        print(run.name, "|", describe(sampled_latents(run.folder, prompt)), flush=True)
    draw([run.folder for run in runs], prompt, data / "samples.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheels", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    generated, footage = (arguments.output.absolute() / name for name in ("generated", "footage"))
    for folder, write in ((generated, write_generated), (footage, write_footage)):
        if not folder.exists():
            write(arguments.wheels, folder)
    scratch = from_scratch(generated)
    for study, prompt in ((scratch, "a video"), (lora(footage, scratch.best.folder), "bikes")):
        print(study.defaults.data.name)
        compare(study)
        look_at_samples(study, prompt)


if __name__ == "__main__":
    main()
