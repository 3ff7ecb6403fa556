"""What `MODEL` can be: a run, a checkpoint, a preset, a diffusers folder or a hub id."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mm.checkpoint import tensors
from mm.checkpoint.format import EMA, Manifest, latest_intact, verify
from mm.common.errors import UserError, did_you_mean
from mm.common.runs import is_checkpoint
from mm.config.schema import Config
from mm.config.sources import combine, find_preset, merge_sources, presets
from mm.device.world import World
from mm.models.lora.layers import DOWN, UP, Adapter, Factors, linear_layers, merge, targets
from mm.models.predictors.base import Predictor
from mm.models.predictors.family import Expert
from mm.models.pretrained import PIPELINE_INDEX, Location
from mm.models.resolve import load_config, resolve
from mm.models.shards import Fill, Shard, shards_of
from mm.models.spec import ModelSpec
from mm.models.weights import fill

log = logging.getLogger(__name__)

# One sample at a time: no batch size can be at odds with the layout.
_ONE_SAMPLE = {"train": {"global_batch_size": 1, "micro_batch_size": 1}}
_PARTS = ("ae", "text_encoder", "image_encoder", "predictor", "diffusion")


def find_checkpoint(model: str | os.PathLike[str], ema: bool) -> tuple[Path, Manifest] | None:
    """None for a diffusers pipeline."""
    location = Location.parse(os.fspath(model), "MODEL")
    folder, found = Path(location.root), None
    if location.is_local and not location.file(PIPELINE_INDEX):
        if is_checkpoint(folder) or (folder / ".metadata").exists():
            found = folder, verify(folder, World())
        elif not (found := latest_intact(folder, World())):
            raise UserError(
                f"{folder} holds no model: it is not a run with a checkpoint, a checkpoint, or a "
                f"diffusers pipeline with a {PIPELINE_INDEX}."
            )
    if ema and not (found and found[1].config.get("ema")):
        raise UserError(f"{location} has no EMA weights. They come from training with ema.decay.")
    return found


@dataclass(frozen=True)
class ModelSource:
    config: Config  # its data section holds the default size and rate
    checkpoint: Path | None = None
    trained: tuple[str, ...] = ()  # the suffixes of the experts in the checkpoint
    ema: bool = False
    teacher: Mapping[str, Any] = field(default_factory=dict)  # a student's distill section
    digests: Mapping[str, str] = field(default_factory=dict)  # of the weights it trained with

    @classmethod
    def find(
        cls, model: str | os.PathLike[str], overrides: Sequence[str] = (), ema: bool = False
    ) -> "ModelSource":
        name = os.fspath(model)
        if not Path(name).is_dir() and (preset := find_preset(name)):
            config = load_config(preset, _ONE_SAMPLE, overrides)
            if ema or not getattr(config.predictor, "from_pretrained", None):
                raise UserError(
                    f"The preset {name} has no {'EMA' if ema else 'published'} weights. Train it, "
                    "and give the run as MODEL."
                )
            return cls(config)
        if found := find_checkpoint(model, ema):
            return cls.of(*found, overrides, ema)
        try:
            return cls(load_config({"from_pretrained": name}, _ONE_SAMPLE, overrides))
        except UserError as error:
            plain = "/" not in name and not Path(name).is_dir()
            raise UserError(f"{error}{did_you_mean(name, presets()) * plain}") from None

    @classmethod
    def of(
        cls, folder: Path, manifest: Manifest, overrides: Sequence[str], ema: bool
    ) -> "ModelSource":
        saved = manifest.config
        if not saved.get("predictor"):
            use = "ae.from_pretrained" if saved.get("vae") else "mm.predict"
            raise UserError(f"{folder} is of recipe={saved['recipe']}. Give it to {use}.")
        before = resolve(saved, read_published=False)
        saved = before.as_tree()  # with any later keys, so that those get no new default
        # The model and its clip size carry over. The machine it was trained on does not.
        tree: dict[str, Any] = {key: saved[key] for key in ("task", "from_pretrained", *_PARTS)}
        if not tree["ae"].get("tiling"):  # so decoding may still be tiled to fit this machine
            tree["ae"] = tree["ae"] | {"tiling": None}
        tree["data"] = dict(zip(("frames", "height", "width"), manifest.shape, strict=True))
        tree["data"]["fps"] = saved["data"]["fps"]
        tree["train"] = {"seed": saved["train"]["seed"]}  # a fresh base is drawn from it again
        experts = ModelSpec.of(before).predictor.experts()
        trained = tuple(expert.suffix for expert in experts if expert.chosen)
        moved = any("from_pretrained=" in override for override in overrides)
        if saved["lora"]:
            tree["lora"] = saved["lora"] | {"from_pretrained": None}
        elif moved and len(trained) == len(experts):  # the predictor's first source need not exist
            tree["predictor"] = tree["predictor"] | {"from_pretrained": None}
        config = resolve(combine([tree, _ONE_SAMPLE, *overrides]), read_published=moved)
        config.record_stated(merge_sources(overrides).stated)
        return cls(config, folder, trained, ema, saved["distill"] or {}, manifest.weights)

    def warn_if_changed(self, key: str) -> None:
        """Training a VAE further, for one, rewrites a folder that other runs point at."""
        part = ModelSpec.of(self.config).weighted_parts[key]
        if key in self.digests and self.digests[key] != part.weights_digest():
            log.warning("%s: the weights at %s are not those of training.", key, part.location)

    def predictor(self, expert: Expert, dtype: torch.dtype, device: torch.device) -> Predictor:
        """Whole and frozen, with the run's adapters merged in."""
        predictor = expert.config.build().eval().requires_grad_(False)
        predictor.store_matrices_in(dtype)
        self.fill(shards_of(predictor.to_empty(device=device)), expert)
        return predictor

    def fill(self, shards: Mapping[str, Shard], expert: Expert) -> None:
        self.filler(expert)(shards)

    def filler(self, expert: Expert) -> Fill:
        """Reads and checks what it can once, and then fills any of the expert's shards."""
        if self.checkpoint and expert.suffix in self.trained and not self.config.lora:
            return lambda shards: self._read({expert.prefix + n: s for n, s in shards.items()})
        if run := self.teacher.get("teacher"):
            base = ModelSource.find(run, ema=self.teacher["teacher_ema"])
            fill_base = base.filler(ModelSpec.of(base.config).predictor.experts()[0])
        else:
            fill_base = partial(fill, expert=expert, seed=self.config.train.seed)
            self.warn_if_changed(f"predictor{expert.suffix}")
        adapter = self.adapter(expert)

        def fill_merged(shards: Mapping[str, Shard]) -> None:
            fill_base(shards)
            merge(shards, adapter)

        return fill_merged

    def adapter(self, expert: Expert) -> Adapter:
        """Empty unless this is a LoRA run that trained this expert."""
        if not (self.config.lora and expert.suffix in self.trained):
            return {}
        outline, (rank, alpha) = expert.config.build(), self.config.lora.sizes
        layers, adapter, shards = linear_layers(outline), {}, {}
        for name in targets(outline, self.config.lora.target_modules):
            outputs, inputs = layers[name].weight.shape
            factors = torch.empty(rank, inputs), torch.empty(outputs, rank)
            adapter[name] = Factors(*factors, alpha / rank)
            for side, factor in zip((DOWN, UP), factors, strict=True):
                shards[f"{expert.prefix}{name}.{side}"] = Shard.of(factor)
        self._read(shards)
        return adapter

    def _read(self, shards: Mapping[str, Shard]) -> None:
        assert self.checkpoint
        tensors.read(self.checkpoint, {EMA * self.ema + name: s for name, s in shards.items()})
