"""The jobs behind tests/released/4db8ebb, which is 0.2.0, and the program that wrote that folder.

    python -m tests.support.released_0_2 tests/released/4db8ebb

It ran once, on that commit's `mm`. It works in a scratch folder, so the stored paths lead nowhere,
as after a move to another machine. The settings are spelled out here, so that a change to another
test's settings cannot change these jobs. Large files are compressed: see `unpack`.
"""

import contextlib
import csv
import json
import lzma
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file, save_file

import mm
from mm.cli import main
from tests.support import families, models, preparing, runs

COMMON = (
    *("data.frames=5", "data.height=32", "data.width=48", "data.fps=8", "data.workers=0"),
    *("train.steps=4", "train.global_batch_size=2", "train.lr=1e-3", "train.eps=1e-6"),
    *("train.device=cpu", "logging.tensorboard=false"),
)
LORA = ("lora.rank=2", "lora.alpha=8")
PREPARE = ("data.frames=5", "data.height=32", "data.width=48", "data.fps=8")
EDITED_CAPTION = "a caption that was typed in"
SMALL_DIT = "predictor.model_id=small_dit:SmallDitConfig"
WAN = "../b5a4d8d/models/wan"
CLIPS = "../b5a4d8d/clips"
CONDITIONED = "conditioned/data.jsonl"
_PERIOD = 509  # a prime, so that the rows of a matrix differ
_LTX2_SIZE = ("data.frames=9", "data.width=64")
_H3_SIZE = ("data.frames=22", "data.fps=24")
_CONDITION_FILES = {
    "image": "still.png",
    "last_image": "1.mp4",
    "control": "control0.mp4",
    "reference": "still.png",
}


def conditions(**probabilities):
    """The manifest's files are ignored unless they are named here."""
    every = {"control": 0, "mask": 0, "reference": 0} | probabilities
    return tuple(f"conditions.{kind}={value}" for kind, value in every.items())


class Run(NamedTuple):
    """`model` and `data` lead from the release's folder."""

    model: str
    data: str
    settings: tuple
    sampled_with: tuple = ()  # the conditions that `generate` is given

    def paths(self, root):
        return [
            f"from_pretrained={(root / self.model).resolve()}",
            f"data.path={(root / self.data).resolve()}",
        ]

    def job(self, root):
        return [*COMMON, *self.paths(root), *self.settings]

    def sample(self, root, run):
        """Every few values of a video from the run's checkpoint, and of its sound if it has any."""
        plugin = [SMALL_DIT] if SMALL_DIT in self.settings else []
        files = {kind: root / "conditioned" / _CONDITION_FILES[kind] for kind in self.sampled_with}
        model = mm.load(run, self.paths(root)[0], "train.device=cpu", *plugin)
        video, sound = model.generate('a "cat"', steps=2, seed=1, return_sound=True, **files)
        arrays = {"video": video[::2, ::5, ::5]}
        if sound:
            arrays["sound"] = sound[0][:, ::7]
        return arrays


_VACE = ("data.frames=9", *conditions(first_and_last=0.5, control=1, mask=0.5, reference=1))
RUNS = {
    "vace-adamw8bit": Run(
        "models/vace",
        CONDITIONED,
        (*_VACE, "train.optimizer=adamw8bit"),
        ("image", "control", "reference"),
    ),
    "vace-lora": Run("models/vace", CONDITIONED, (*_VACE, *LORA), ("control",)),
    "hunyuan15-i2v": Run("models/hunyuan15_i2v", CLIPS, (), ("image",)),
    "hunyuan15-lora": Run("models/hunyuan15_t2v", CLIPS, LORA),
    "ltx2": Run(
        "models/ltx2",
        CONDITIONED,
        (
            *_LTX2_SIZE,
            *conditions(first_and_last=0.4, extend=0.3, control=0.7, mask=0.5, reference=1),
        ),
        ("image", "last_image", "control"),
    ),
    "ltx2.3-lora": Run(
        "models/ltx2.3", CONDITIONED, (*_LTX2_SIZE, *conditions(first_frame=0.5), *LORA), ("image",)
    ),
    "h3": Run(
        "models/minimax_h3",
        CONDITIONED,
        (*_H3_SIZE, *conditions(first_frame=0.25, first_and_last=0.5)),
        ("image", "last_image"),
    ),
    "h3-reference-lora": Run(
        "models/minimax_h3",
        CONDITIONED,
        (*_H3_SIZE, "predictor.subfolder=transformer_ref", *conditions(reference=1), *LORA),
        ("reference",),
    ),
    "int8-lora": Run(
        WAN,
        CONDITIONED,
        (
            *("data.frames=9", "predictor.quantize=int8", *LORA),
            *conditions(first_frame=0.3, last_frame=0.3, extend=0.3),
        ),
        ("image",),
    ),
    "dmd2-lora": Run(
        WAN,
        CLIPS,
        (
            *("recipe=distill", "distill.method=dmd2", "distill.steps=2"),
            *("distill.critic_steps=2", "distill.guidance=3", *LORA),
        ),
    ),
    "dpo-muon": Run(WAN, "pairs.csv", ("recipe=dpo", "dpo.beta=20", "train.optimizer=muon")),
    "huber-prepared": Run(
        WAN, "prepared", ("recipe=huber:HuberRecipe", "options.delta=0.5", *LORA)
    ),
    "small-dit": Run(
        WAN,
        CLIPS,
        (
            *(SMALL_DIT, "predictor.num_layers=2", "predictor.num_attention_heads=2"),
            *("predictor.attention_head_dim=8", "predictor.text_dim=16"),
            *("predictor.in_channels=4", "predictor.out_channels=4"),
        ),
    ),
}


def losses(run):
    """Each step's gradient norm, and every loss that it logged."""
    return [
        {key: value for key, value in line.items() if key.endswith(("loss", "grad_norm"))}
        for line in runs.metrics(run)
    ]


def prepare(root):
    words = [root / "footage", *PREPARE, "data.default_caption=blocks", "--held-out", 0.3]
    assert main(["prepare", *map(str, words), "--output", str(root / "prepared")]) == 0


def prepared_rows(root):
    with (root / "prepared/clips.csv").open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def _write_data(root):
    for folder in ("conditioned", "footage"):
        (root / folder).mkdir()
    models.write_dataset(root / "conditioned")
    pairs = [f"{CLIPS}/clip{a}.mp4,{CLIPS}/clip{b}.mp4,pair {a}\n" for a, b in ((0, 1), (2, 0))]
    (root / "pairs.csv").write_text("chosen,rejected,caption\n" + "".join(pairs))
    preparing.write_shots(root / "footage/cut.mp4", [34, 20], bars=((16, 16), (0, 0)))
    preparing.write_shots(root / "footage/plain.mp4", [20], seed=1)
    prepare(root)
    manifest = root / "prepared/clips.csv"
    manifest.write_bytes(manifest.read_bytes().replace(b"blocks", EDITED_CAPTION.encode(), 1))


def _make_compressible(model):
    """Large tensors repeat their first values. HunyuanVideo 1.5 always has one of 2048 by 2048."""
    for path in model.rglob("*.safetensors"):
        weights = load_file(path)
        for name, weight in weights.items():
            if weight.size > _PERIOD:
                weights[name] = np.resize(weight.flatten()[:_PERIOD], weight.shape)
        save_file(weights, path, {"format": "pt"})


def _pack(root):
    for path in list(root.rglob("*")):
        if path.stat().st_size > 200_000:
            Path(f"{path}.xz").write_bytes(lzma.compress(path.read_bytes()))
            path.unlink()


def unpack(root, folder):
    """A copy of the release's folder as it was written, beside the earlier one that it uses."""
    shutil.copytree(root.with_name("b5a4d8d"), folder / "b5a4d8d")
    copy = shutil.copytree(root, folder / root.name)
    for path in list(copy.rglob("*.xz")):
        path.with_suffix("").write_bytes(lzma.decompress(path.read_bytes()))
        path.unlink()
    return copy


def write(root, scratch):
    for model in {run.model for run in RUNS.values()} - {WAN}:
        _make_compressible(families.save(Path(model).name, root / model))
    _write_data(root)
    (root / "samples").mkdir()
    curves = {}
    for name, run in RUNS.items():
        job = run.job(root)
        curves[name] = losses(mm.train(job, f"train.output_dir={scratch / name}"))
        half_way = mm.train(job, "train.steps=2", f"train.output_dir={root}/runs/{name}")
        np.savez(root / f"samples/{name}.npz", **run.sample(root, half_way))
        assert main(["encode", *job, f"data.cache_dir={root}/store"]) == 0
    (root / "curves.json").write_text(json.dumps(curves, indent=1) + "\n")


if __name__ == "__main__":
    output = Path(sys.argv[1]).resolve()
    litter = shutil.ignore_patterns(".lock", "__pycache__")
    with tempfile.TemporaryDirectory() as spare:
        written = Path(spare) / output.name
        shutil.copytree(output.with_name("b5a4d8d"), written.with_name("b5a4d8d"))
        shutil.copytree(runs.ROOT / "examples/plugins", written / "plugins", ignore=litter)
        with contextlib.chdir(written / "plugins"):
            write(written, Path(spare) / "unbroken")
        _pack(written)
        shutil.copytree(written, output, ignore=litter)
