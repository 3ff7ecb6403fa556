"""DMD2 and consistency distillation on the demo's model, from three seeds, judged by `mm eval`.

A guided step is two forward passes, so the teacher has two ways to spend a student's four.

    mm demo --output runs/demo
    python benchmarks/few_steps.py runs/demo --output runs/few-steps
"""

import argparse
from pathlib import Path

import demo_clips

import mm
from mm.evaluation import wording
from mm.evaluation.candidates import Candidate
from mm.evaluation.options import Options
from mm.evaluation.run import evaluate

PRESETS = {"dmd2": "dmd2-demo", "consistency": "distill-demo"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("demo", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    a = parser.parse_args()
    models = [
        Candidate(f"teacher, {steps} steps at {guidance}", str(a.demo), (), steps, guidance)
        for steps, guidance in ((4, 1), (2, 1.5), (20, 1.5))
    ]
    for method, preset in PRESETS.items():
        for seed in range(3):
            train = {"seed": seed, "output_dir": a.output / f"{method}-{seed}"}
            run = mm.train(
                preset, {"distill": {"teacher": a.demo}, "train": train, "preview": None}
            )
            models.append(Candidate(run.name, str(run), (), None, None))
    held, folder = demo_clips.write_held_out(a.output / "held-out"), a.output / "eval"
    report = evaluate(models, Options(held, folder, max_prompts=64, train_clips=0))
    paired = wording.differences(report)
    print("| Model | Right | Distance | Less row 1 | Less row 2 | Diversity | Pixel distance |")
    for number, model in enumerate(report["models"]):
        samples = demo_clips.samples_in(report, folder, number)
        less = (paired.get((number, teacher, "distance"), {}) for teacher in (0, 1))
        cells = [
            *(model["name"], demo_clips.right(samples), wording.figure(model, "distance")),
            *(wording.with_margin(d.get("difference"), d.get("interval"), "+") for d in less),
            wording.figure(model, "diversity"),
            f"{demo_clips.pixel_distance(samples, a.demo):.4f}",
        ]
        print(f"| {' | '.join(cells)} |")
    print("Diversity of the real clips:", wording.figure(report["real"], "diversity"))


if __name__ == "__main__":
    main()
