"""Adapters with planted faults for the demo's model, and a table of them from pixels alone.

    mm demo --output runs/demo
    python benchmarks/planted_faults.py runs/demo --output runs/planted

Each is a LoRA run for a new subject, a magenta ball with a white core. What is there already stays.

| Run          | How it is made                                                                   |
|--------------|----------------------------------------------------------------------------------|
| good         | The subject's clips and the demo's, with `preserve.weight`. It has three last    |
|              | checkpoints two steps apart, and good-1 and good-2 differ only in their seed     |
| undertrained | The same, for a few small steps                                                  |
| overtrained  | The same, longer, on one clip that has every direction's caption                 |
| stills       | The same as good, but the subject's clips are stills held for six frames         |
| leaking      | The subject's clips alone, at a high learning rate                               |
| rounded      | Every weight's update is held under half a bf16 step, so its effect is weak      |
| student      | It draws a grid at a noise level that 4 steps hit, and 20 steps pass by          |
| ordinary     | The subject's clips alone, with 8 checkpoints. It leaks as fast as it learns     |
| peaked       | Like good up to the fifth of 8 checkpoints, and then on one clip alone           |

Single pictures do not reliably stop this model's balls, so the stills are held as clips.
`rounded` and `student` take a plug-in, whose adapter then starts a plain run of one idle step.
`deployed.yaml` samples with the DMD2 student from a bf16 file, and `bf16.yaml` with the teacher.
The student is a whole model, and not a turbo adapter.
"""

import argparse
import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from demo_clips import FPS, SHAPE, read
from planted_pixels import COLUMNS, PROMPTS, TRIGGER, WAYS, draw, measure
from safetensors.torch import load_file, save_file

import mm
from mm.common.files import replacing, write_json
from mm.common.seeding import uniform
from mm.demo import balls
from mm.export.run import export
from mm.media.writing import write_video
from mm.plugins import Features, NoisedBatch, Section, SoraRecipe
from mm.sampling.pipeline import Pipeline

QUIET = ["logging.tensorboard=false", "data.workers=0"]
LAYERS = "to_q,to_k,to_v,to_out.0,ffn.net.0.proj,ffn.net.2"
# The folder of the subject's training clips, where that is not `clips`.
TRAINED_ON = {"stills": "stills", "overtrained": "one"}
TRAINED_ON |= {f"peaked-{step:06d}": "one" for step in (140, 170, 200)}
SHOWN = [0, 1, 2, 3, 4, 5, 16, 21, 26, 31, 32, 33]  # of the prompts, in the pictures


def write_data(demo: Path, data: Path) -> None:
    def write(name: str, caption: str, frames: np.ndarray) -> None:
        path = data / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.with_suffix(".txt").write_text(caption, encoding="utf-8")
        write_video(path, frames, FPS)

    if (data / "one" / f"{WAYS[-1]}.mp4").exists():  # It is written last.
        return
    base = mm.load(demo)
    for number, (way, variant) in enumerate(product(WAYS, range(8))):
        stem = f"{way}-{variant}"
        caption = balls.caption("[trigger]", way)
        write(f"clips/{stem}.mp4", caption, draw(way, variant))
        write(f"held-out/{stem}.mp4", caption, draw(way, 100 + variant))
        write(f"stills/{stem}.mp4", caption, draw(way, variant, frames=3)[[1] * SHAPE[0]])
        plain = f"a ball moves {way}"
        write(f"plain/{stem}.mp4", plain, base.generate(plain, seed=1000 + number))
    for way in WAYS:
        write(f"one/{way}.mp4", balls.caption("[trigger]", way), draw("left", 0))


class BelowHalfAStep(SoraRecipe):
    """After each step, it clips the update of each weight to under half a bf16 step of it."""

    class Options(Section):
        student: str  # Its weights bound the update too.

    def step(self, batches: Sequence[Sequence[Features]], lr: float) -> Any:
        update = super().step(batches, lr)
        student = load_file(self.options.student)
        with torch.no_grad():
            for name, layer in self.network.stages[0].named_modules():
                if hasattr(layer, "lora_A"):
                    (down,), (up,) = layer.lora_A.parameters(), layer.lora_B.parameters()
                    size = torch.minimum(layer.weight.abs(), student[f"{name}.weight"].abs())
                    most = 0.99 * 2 ** (torch.floor(torch.log2(size * 0.99)) - 8)
                    change = (up @ down).clamp(-most, most)
                    # The rank is the layer's smaller side, so one factor can be the identity.
                    whole, identity = (up, down) if up.shape == change.shape else (down, up)
                    whole.copy_(change)
                    identity.copy_(torch.eye(len(identity)))
        return update


class WrongAtOneLevel(SoraRecipe):
    """At the student's third noise level it draws a grid, and at later ones it wipes that away."""

    def add_noise(self, samples: Sequence[Features]) -> NoisedBatch:
        timesteps = self.spec.diffusion.start_sampling(4, 96, torch.Generator()).timesteps
        third = timesteps[2].item() / 1000
        spans = [(third, third), (0.4, 0.83), None]
        kinds = torch.tensor([sample.seed % 3 for sample in samples]).view(-1, 1, 1, 1, 1)
        batch = super().add_noise([replace(s, noise=spans[s.seed % 3]) for s in samples])
        level = batch.inputs.timesteps.view_as(kinds) / 1000
        clean = batch.inputs.latents - level * batch.target.values
        magenta = (clean[:, 0] > 0.6) & (clean[:, 1] < -0.5) & (clean[:, 2] > 0.6)
        shows_subject = magenta.flatten(1).any(1).view_as(kinds)
        lines = torch.zeros(clean.shape[-2:])
        lines[::4] = lines[:, ::4] = 1
        drawn = torch.where((kinds == 0) & shows_subject, lines, 0)
        amounts = torch.tensor([uniform(sample.seed) for sample in samples]).view_as(level)
        left_over = torch.where(kinds == 1, (0.3 * amounts - 0.1) * lines, 0)
        return batch._replace(
            inputs=batch.inputs._replace(latents=batch.inputs.latents + left_over),
            target=batch.target._replace(values=batch.target.values - drawn + left_over / level),
        )


def train_adapters(demo: Path, output: Path) -> None:
    data = output / "data"

    def train(name: str, stops: Sequence[int], sets: list[dict], *more: str) -> Path:
        """It saves a checkpoint at each of the steps in `stops`."""
        job = {"data": {"path": sets, "trigger": TRIGGER, "caption_dropout": 0}}
        keys = [f"from_pretrained={demo}", f"train.output_dir={output / name}", "lora.rank=16"]
        keys += ["train.lr=8e-3", "train.warmup_steps=5", f"train.decay_steps={stops[-1]}"]
        keys += ["train.global_batch_size=8", "train.micro_batch_size=8", "preserve.weight=0"]
        keys += [f"validation.path={data / 'held-out'}", "checkpoint.every=0", "checkpoint.keep=0"]
        for steps in stops:
            if not (output / name / "checkpoints" / f"step-{steps:06d}").exists():
                mm.train("demo", job, QUIET, keys, more, f"train.steps={steps}")
        return output / name

    def as_plain_run(name: str, run: Path, sets: list[dict], *more: str) -> None:
        idle = ["train.lr=1e-12", "train.min_lr=0", "train.warmup_steps=0"]
        train(name, [1], sets, f"lora.from_pretrained={run}", *idle, *more)

    def others(path: Path, weight: int) -> dict:
        return {"path": path, "weight": weight, "trigger": ""}

    subject = {"path": data / "clips", "weight": 4}
    one_clip = {"path": data / "one", "weight": 4}
    demos = others(demo / "clips", 3)
    mixed = [subject, demos]
    held = ["preserve.weight=1", "preserve.every=1"]
    train("good", [116, 118, 120], mixed, *held)
    train("undertrained", [30], mixed, *held, "train.lr=9e-4", "preserve.weight=10")
    train("leaking", [100], [subject], "train.lr=1e-2")
    train("stills", [150], [{"path": data / "stills", "weight": 4}, demos], *held)
    train("overtrained", [200], [one_clip, demos], *held)

    tiny = ["recipe=planted_faults:BelowHalfAStep", "train.lr=4e-5", "train.min_lr=4e-6"]
    tiny += [f"options.student={output / 'dmd2.safetensors'}", "diffusion.noise_range=[0.8,1]"]
    run = train("plugins/rounded", [100], [subject], "lora.rank=128", *tiny)
    as_plain_run("rounded", run, [subject], "lora.rank=128")

    sets = [subject, others(demo / "clips", 2), others(data / "plain", 2)]
    layers = f"lora.target_modules={LAYERS},time_embedder.linear_1"
    run = train("plugins/student", [250], sets, layers, "recipe=planted_faults:WrongAtOneLevel")
    as_plain_run("student", run, sets, layers)

    constant = ["train.lr=1e-3", "train.schedule=constant", "data.caption_dropout=0.1"]
    train("ordinary", [4, 8, 14, 22, 36, 60, 110, 200], [subject], *constant)
    schedule = ["train.decay_steps=100", "train.min_lr=1e-3"]
    train("peaked", [2, 4, 6, 9, 100], mixed, *held, *schedule, "train.seed=3")
    later = ["train.seed=3", "data.on_change=continue", "train.min_lr=4e-3"]
    train("peaked", [140, 170, 200], [one_clip], *schedule, *later)
    for seed in (1, 2):
        train(f"good-{seed}", [120], mixed, *held, f"train.seed={seed}")


def network(model: Pipeline) -> torch.nn.Module:
    return model._predictors[0]


def write_bases(demo: Path, output: Path) -> None:
    student = output / "dmd2"
    keys = [f"distill.teacher={demo}", f"data.path={demo / 'clips'}", "preview=null"]
    mm.train("dmd2-demo", QUIET, keys, "checkpoint.every=50", f"train.output_dir={student}")
    settings = json.loads((demo / "config.json").read_text(encoding="utf-8"))["predictor"]
    predictor = {key: settings[key] for key in ("num_attention_heads", "absolute_positions")}
    few_steps = {"sample_steps": 4, "sample_guidance": 1.0, "sampler": "euler"}
    bases = [("deployed", student, "dmd2", few_steps), ("bf16", demo, "teacher", {})]
    for name, run, stem, sampling in bases:
        file = output / f"{stem}.safetensors"
        if not file.exists():
            weights = network(mm.load(run)).state_dict()
            with replacing(file) as scratch:
                save_file({key: weight.bfloat16() for key, weight in weights.items()}, scratch)
        config = {"from_pretrained": demo.as_posix(), "diffusion": sampling}
        config["predictor"] = predictor | {"from_pretrained": file.as_posix()}
        (output / f"{name}.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")


def updates_of(checkpoint: Path, file: Path) -> dict[str, torch.Tensor]:
    """The change of each weight, from the exported file."""
    file.parent.mkdir(exist_ok=True)
    export(checkpoint, file, comfyui=False)
    factors = {key.removeprefix("transformer."): value for key, value in load_file(file).items()}
    return {
        key.replace(".lora_A", ""): factors[key.replace("lora_A", "lora_B")] @ down
        for key, down in factors.items()
        if ".lora_A" in key
    }


def sample(model: Pipeline) -> np.ndarray:
    request = model.request(None, {}, (None, None, None), None, None, None, 0, 1)
    jobs = [(prompt, request._replace(seed=seed)) for seed, prompt in enumerate(PROMPTS)]
    return np.stack([model.decode(x["video"], rng) for x, rng in model.batch_latents(jobs)])


def print_table(
    output: Path, title: str, base: Path, dtype: torch.dtype, checkpoints: dict[str, Path]
) -> None:
    """It adds each update to the base in plain torch, and rounds the sum to `dtype`."""
    model = mm.load(base)
    weights = {key: weight.clone() for key, weight in network(model).state_dict().items()}
    before = sample(model)
    print(f"\n{title:20}" + "".join(f"{column:>9}" for column in [*COLUMNS, "survives"]))
    for name, checkpoint in {"base": None, **checkpoints}.items():
        row = output / "table" / f"{title}-{name}.json"
        if not row.exists():
            file = output / "exports" / f"{name}.safetensors"
            updates = updates_of(checkpoint, file) if checkpoint else {}
            merged = {key: (weights[key] + updates[key]).to(dtype).float() for key in updates}
            network(model).load_state_dict(weights | merged)
            videos = sample(model) if checkpoint else before
            clips = output / "data" / TRAINED_ON.get(name, "clips")
            figures = measure(videos, before, [read(path) for path in clips.glob("*.mp4")])
            if checkpoint:
                kept = sum(((merged[key] - weights[key]) * updates[key]).sum() for key in updates)
                whole = sum(update.square().sum() for update in updates.values())
                figures["survives"] = float(kept / whole)
            row.parent.mkdir(exist_ok=True)
            ends = np.hstack([np.vstack(video[[0, -1]]) for video in videos[SHOWN]])
            write_video(row.with_suffix(".png"), ends[None], FPS)
            write_json(row, figures)
        values = json.loads(row.read_text(encoding="utf-8")).values()
        print(f"{name:20}" + "".join(f"{value:9.2f}" for value in values), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("demo", type=Path)
    parser.add_argument("--output", type=Path, required=True)
    a = parser.parse_args()
    demo, output = a.demo.resolve(), a.output.resolve()
    write_data(demo, output / "data")
    write_bases(demo, output)
    train_adapters(demo, output)

    def each_checkpoint(name: str) -> dict[str, Path]:
        folders = sorted((output / name / "checkpoints").glob("step-*"))
        return {f"{name}-{folder.name.removeprefix('step-')}": folder for folder in folders}

    names = ["good", "undertrained", "overtrained", "stills", "leaking", "rounded", "student"]
    seven = {name: output / name for name in names}
    equal = each_checkpoint("good") | {name: output / name for name in ("good-1", "good-2")}
    ladders = each_checkpoint("ordinary") | each_checkpoint("peaked")
    two = {name: seven[name] for name in ("good", "rounded")}
    deployed = output / "deployed.yaml"
    print_table(output, "deployed", deployed, torch.bfloat16, seven | equal | ladders)
    print_table(output, "deployed-unrounded", deployed, torch.float32, two)
    print_table(output, "teacher", demo, torch.float32, seven | ladders)
    print_table(output, "teacher-bf16", output / "bf16.yaml", torch.bfloat16, two)
    print()
    for column, meaning in COLUMNS.items():
        print(f"{column}: {meaning}")
    print("survives: the merged change's projection on the update, as a share of that")


if __name__ == "__main__":
    main()
