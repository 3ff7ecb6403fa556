"""What `MODEL` can be: a run, a checkpoint, a preset, a config file, a folder or a hub id."""

import logging
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from mm.common.errors import UserError, did_you_mean
from mm.common.paths import user_path
from mm.common.runs import CONFIG, is_checkpoint, is_run, names_checkpoint
from mm.config.origins import flatten
from mm.config.schema import ParallelConfig
from mm.config.sources import (
    ConfigSource,
    Source,
    Tree,
    combine,
    find_preset,
    merge,
    merge_sources,
    presets,
)
from mm.distributed.world import World
from mm.families.base import Expert
from mm.loading import stages
from mm.loading.config import Config
from mm.loading.lora.names import own_layers
from mm.loading.lora.updates import Update, merge_updates
from mm.loading.parent import PARTS
from mm.loading.recipe import import_parts
from mm.loading.resolve import load_config, resolve
from mm.loading.stored import config_of, load_stored
from mm.loading.trained import Trained
from mm.loading.weights import RunWeights, open_weights
from mm.nn import projected
from mm.nn.lora import Adapter
from mm.nn.model import Model
from mm.weights import parents
from mm.weights.checkpoint import Manifest, latest_intact, verify
from mm.weights.location import PIPELINE_INDEX, Location
from mm.weights.part import WeightedConfig
from mm.weights.source import WeightSource
from mm.weights.verdict import resolve_best

log = logging.getLogger(__name__)

# One sample at a time: no batch size can be at odds with the layout. Nor is any run under way.
_ONE_SAMPLE = {"train": {"global_batch_size": 1, "micro_batch_size": 1, "output_dir": os.devnull}}
_NOT_TRAINING: Tree = {
    **dict.fromkeys(("lora", "ema", "validation", "preview")),
    "checkpoint": {"keep_best": 0},
    "data": {"stages": []},
    "parallel": ParallelConfig().model_dump(exclude={"timeout_seconds"}),
}
_CONFIG_SUFFIXES = (".yaml", ".yml", ".json")


def find_checkpoint(model: str | os.PathLike[str], ema: bool) -> tuple[Path, Manifest] | None:
    """The checkpoint that `model` names, or None if it is a diffusers pipeline."""
    name, ema = resolve_best(os.fspath(model), "MODEL", ema)
    location = Location.parse(name, "MODEL")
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


def _named_parts(config: Config, overrides: Tree) -> frozenset[str]:
    """On a command line, naming a source chooses it, even if it is where the run had it."""
    text = merge([{} for _ in config.spec.text_encoders], overrides.get("text_encoder") or [])
    stated = {key for key in flatten(overrides) if not key.startswith("text_encoder")}
    stated |= {f"text_encoder.{index}.{key}" for index, keys in enumerate(text) for key in keys}
    return frozenset(stages.named_parts(config, stated, moved=config.spec.weighted_parts))


@dataclass(frozen=True)
class ModelSource:
    config: Config  # its data section holds the default size and rate
    run: Trained | None = None
    named: frozenset[str] = frozenset()  # the parts whose weights the command chose
    adapted: bool = True  # whether a LoRA run's own adapters apply

    @classmethod
    def find(
        cls, model: str | os.PathLike[str], overrides: Sequence[Source] = (), ema: bool = False
    ) -> "ModelSource":
        name, ema = resolve_best(os.fspath(model), "MODEL", ema)
        if not Path(name).is_dir() and (preset := find_preset(name)):
            config = load_config(preset, _ONE_SAMPLE, overrides)
            if ema or not getattr(config.predictor, "from_pretrained", None):
                raise UserError(
                    f"The preset {name} has no {'EMA' if ema else 'published'} weights. Train it, "
                    "and give the run as MODEL."
                )
            return cls(config)
        if (path := user_path(name, "MODEL")).suffix.lower() in _CONFIG_SUFFIXES:
            if path.name == CONFIG and is_run(path.parent):
                return cls.find(path.parent, overrides, ema)
            if not path.is_dir():
                return cls._of_config(path, overrides, ema)
        if found := find_checkpoint(name, ema):
            return cls.of(*found, overrides, ema)
        try:
            return cls(load_config({"from_pretrained": name}, _ONE_SAMPLE, overrides))
        except UserError as error:
            is_path = "/" in name or Path(name).is_dir()
            hint = "" if is_path else did_you_mean(name, presets())
            raise UserError(f"{error}{hint}") from None

    @classmethod
    def starting_point(cls, config: ConfigSource, overrides: Sequence[Source]) -> "ModelSource":
        """The weights that a config names, without any LoRA that it would train further."""
        loaded = load_config(config, _ONE_SAMPLE, _NOT_TRAINING, overrides)
        loaded.require_files()
        return cls(loaded)

    @classmethod
    def _of_config(cls, path: Path, overrides: Sequence[Source], ema: bool) -> "ModelSource":
        """The model that a config starts from, with the LoRA that it would train further."""
        if not path.exists():
            raise UserError(f"MODEL: {path} does not exist.")
        config = cls.starting_point(path, overrides).config
        if ema or not config.spec.predictor.from_pretrained:
            raise UserError(
                f"{path} names no {'EMA' if ema else 'trained'} weights. Train it, and give the "
                "run as MODEL."
            )
        training = flatten(combine([path]))
        for run in filter(None, training.get("train.output_dir", ())):
            if is_run(user_path(str(run), "train.output_dir")):
                log.info("This is the model before training. For the trained one, give %s.", run)
        if start := [name for name in training.get("lora.from_pretrained", ()) if name]:
            listed = config.sampling.model_dump(include={"loras", "refine_loras"})
            added = {key: [*start, *loras] for key, loras in listed.items() if loras is not None}
            config = config.with_values({f"sampling.{key}": value for key, value in added.items()})
        return cls(config)

    @classmethod
    def of(
        cls, folder: Path, manifest: Manifest, overrides: Sequence[Source], ema: bool
    ) -> "ModelSource":
        saved = manifest.config
        if not saved.get("predictor"):
            use = "ae.from_pretrained" if saved.get("vae") else "mm.predict"
            raise UserError(f"{folder} is of recipe={saved['recipe']}. Give it to {use}.")
        import_parts(combine(overrides))
        before = config_of(folder, saved)
        saved = before.as_tree()  # with any later keys, so that those get no new default
        # The model and its clip size carry over. The machine it was trained on does not.
        tree: dict[str, Any] = {key: saved[key] for key in ("task", "from_pretrained", *PARTS)}
        tree["ae"] = parents.with_kept_vae(parents.run_of(folder), tree["ae"])
        if not tree["ae"].get("tiling"):  # so decoding may still be tiled to fit this machine
            tree["ae"] = tree["ae"] | {"tiling": None}
        tree["data"] = dict(zip(("frames", "height", "width"), manifest.shape, strict=True))
        tree["data"]["fps"] = saved["data"]["fps"]
        tree["train"] = {"seed": saved["train"]["seed"]}  # a fresh base is drawn from it again
        tree["sampling"] = before.sampling.handed_on()
        run = Trained(folder, manifest, ema)
        moved = any(key.endswith("from_pretrained") for key in flatten(combine(overrides)))
        base = run.predictor.from_pretrained
        if saved["lora"]:
            tree["lora"] = saved["lora"] | {"from_pretrained": None, "training_adapters": []}
        elif moved and all(expert.chosen for expert in run.predictor.experts()):
            base = None  # the predictor's first source need not exist
        tree["predictor"] = tree["predictor"] | {"from_pretrained": base}
        merged = combine([tree, _ONE_SAMPLE, *overrides])
        config = resolve(merged) if moved else load_stored(merged)
        config.record_stated(merge_sources(overrides).stated)
        return cls(config, run, _named_parts(config, combine(overrides)))

    @property
    def trained(self) -> Trained | None:
        """The run that it is, or that its config takes the predictor from."""
        name = self.config.spec.predictor.from_pretrained
        if not self.run and name and names_checkpoint(name):
            return Trained.open(name)
        return self.run

    def without_adapter(self) -> "ModelSource":
        """A LoRA run's base, with the run's parts and settings."""
        return replace(self, adapted=False)

    def check_parts(self, keys: Collection[str] | None = None) -> None:
        """Refuse weights that have been replaced since the run trained with them.

        `keys` choose among the autoencoders and encoders. Without any, the base is checked too.
        """
        if not self.run:  # its config may start from one, though
            if keys is None:
                stages.check_parts(self.config, {})
            return
        for key, part in self.config.spec.parts.items():
            wanted = key != "predictor" and (keys is None or key in keys)
            if wanted and isinstance(part, WeightedConfig) and key not in self.named:
                self.run.check_unchanged(key, part)
        if keys is None:
            for expert in self.config.spec.predictor.experts():
                self._check_base(expert)

    def _check_base(self, expert: Expert) -> None:
        if self.run and expert.part not in self.named:
            self.run.check_base(expert)

    def base_digests(self) -> dict[str, str]:
        """Those of the predictor's weights that a run needs beside its own, by part."""
        if not self.run:
            return {}
        bases = map(self.run.base, self.config.spec.predictor.experts())
        return {base.part: base.config.weights_digest() for base in bases if base}

    @property
    def from_files(self) -> bool:
        """Whether the predictor's base is what its config names, and not a run's own weights."""
        return not self.run or bool(self.run.lora)

    def fill(self, predictor: Model, expert: Expert) -> None:
        """Set a frozen predictor's weights, with the run's adapters applied."""
        source = self.weights(expert)
        adapter = Adapter()
        if isinstance(source, RunWeights) and source.base:
            adapter = source.adapter if self.adapted else {}
            source = source.base
        projected.fill(predictor, predictor.shards(), source)
        layers = own_layers(expert.config.build())
        updates = [Update.of(layers[name]["weight"], change) for name, change in adapter.items()]
        merge_updates(predictor, updates, 1.0)

    def weights(self, expert: Expert) -> WeightSource:
        self._check_base(expert)
        seed = self.config.train.seed
        return RunWeights(self.run, expert) if self.run else open_weights(expert, seed)
