"""The small model of time_to_quality.py, and one training run of it."""

from pathlib import Path
from typing import NamedTuple

import harness
from quality_data import FPS, FRAMES, SIDE

import mm

# With a token for each latent pixel, attention is most of the work, as in a real model.
MODEL = (
    *("tiny-footage", "recipe=quality_recipes:Timed", "train.device=cpu"),
    *("predictor.num_layers=4", "predictor.num_attention_heads=2", "predictor.ffn_dim=256"),
    *("predictor.patch_size=[1,1,1]", "train.global_batch_size=2", "train.micro_batch_size=2"),
    *(f"data.frames={FRAMES}", f"data.height={SIDE}", f"data.width={SIDE}", f"data.fps={FPS}"),
    *("data.window=start", "data.workers=0", "logging.tensorboard=false", "checkpoint.every=0"),
)
METHODS = {
    "stratified": ("diffusion.stratified=true",),
    "muon": ("train.optimizer=muon", "train.muon_momentum=0.85"),
    "low-momentum": ("train.muon_momentum=0.7",),
    "routing": ("train.token_routing=0.5",),
    # As in `fast`, the coarse stage's clips are too short to be sparse.
    "sparsity": (
        *("predictor.sparsity=0.875", "predictor.sparse_tile=[4,4,4]"),
        "predictor.sparse_min_tokens=2048",
    ),
    "repa": ("recipe=quality_recipes:Repa",),
    "stages": ("data.stages=[{until: 0.8, scale: 0.5}]",),
    "stages-half": ("data.stages=[{until: 0.5, scale: 0.5}]",),
    "stages-quarter": ("data.stages=[{until: 0.25, scale: 0.5}]",),
}


class Result(NamedTuple):
    loss: float  # on the held-out clips, at the run's end
    seconds: float  # of CPU time in its steps


class Run(NamedTuple):
    """Each run has a whole cosine schedule of its own, and reads stored features."""

    data: Path
    base: Path | None  # the run that it adapts with a LoRA
    methods: tuple[str, ...]
    steps: int
    lr: float
    seed: int = 0

    @property
    def name(self) -> str:
        return "+".join(self.methods) or "defaults"

    @property
    def folder(self) -> Path:
        return self.data / "runs" / f"{self.name} steps={self.steps} lr={self.lr} seed={self.seed}"

    def sources(self) -> list[str]:
        adapter = (f"predictor.from_pretrained={self.base}", "lora.rank=8") if self.base else ()
        return [
            *MODEL,
            *adapter,
            *(f"data.path={self.data}/train", f"data.cache_dir={self.data}/features"),
            *(f"validation.path={self.data}/held-out", f"validation.every={self.steps}"),
            *(f"train.steps={self.steps}", f"train.decay_steps={self.steps}"),
            *(f"train.warmup_steps={self.steps // 20}", "validation.draws=8"),
            *(f"train.lr={self.lr}", f"train.min_lr={self.lr / 20}", f"train.seed={self.seed}"),
            *(setting for method in self.methods for setting in METHODS[method]),
        ]

    def train(self) -> Result:
        """A run that has ended already is only read."""
        lines = harness.metrics(self.folder) if (self.folder / "metrics.jsonl").exists() else []
        if not lines or "val_loss" not in lines[-1]:
            lines = harness.metrics(mm.train(self.sources(), f"train.output_dir={self.folder}"))
        return Result(lines[-1]["val_loss"], sum(line["cpu_seconds"] for line in lines))
