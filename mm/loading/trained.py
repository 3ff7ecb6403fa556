"""The predictor or adapters that a checkpoint holds."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.migrations import reading_config_of
from mm.common.runs import EMA_MARK, split_ema
from mm.config.data import DataConfig
from mm.config.registry import PREDICTORS
from mm.config.schema import LoraConfig
from mm.config.validation import validate
from mm.families.adapter_shapes import trained_shapes, with_tensors
from mm.families.base import Expert, PredictorConfig
from mm.nn.lora import Adapter, linear_layers, targets
from mm.weights import parents, tensors
from mm.weights.checkpoint import EMA, Manifest, verify_once
from mm.weights.digests import is_digest_of
from mm.weights.part import WeightedConfig
from mm.weights.shards import Shard


def source_key(part: str) -> str:
    """The config key that says where a part's weights are."""
    if part == "predictor_2":
        return "predictor.low_noise_from_pretrained"
    return f"{part}.from_pretrained"


@dataclass(frozen=True)
class Trained:
    folder: Path
    manifest: Manifest
    ema: bool

    @classmethod
    def open(cls, name: str) -> "Trained":
        """`name` is a checkpoint's folder, which `@ema` may follow. Only its manifest is read."""
        folder, ema = split_ema(name)
        if not (manifest := parents.read_parent(name)).config.get("ema") and ema:
            raise UserError(f"{folder} has no EMA weights. They come from training with ema.decay.")
        return cls(folder, manifest, ema)

    @property
    def predictor(self) -> PredictorConfig:
        """The run's predictor config, with `from_pretrained` pointing to where its base is now."""
        section = self.manifest.config["predictor"]
        base = parents.kept(parents.run_of(self.folder), section.get("from_pretrained"))
        with reading_config_of(self.folder):
            return validate(PREDICTORS[section["model_id"]], section | {"from_pretrained": base})

    @property
    def lora(self) -> LoraConfig | None:
        section = self.manifest.config.get("lora")
        with reading_config_of(self.folder):
            return validate(LoraConfig, section) if section else None

    @property
    def triggers(self) -> tuple[str, ...]:
        with reading_config_of(self.folder):
            datasets = validate(DataConfig, self.manifest.config["data"], "data").datasets
        words = ((dataset.trigger or "").strip(" ,") for dataset in datasets)
        return tuple(dict.fromkeys(filter(None, words)))

    def holds(self, expert: Expert) -> bool:
        return any(
            other.chosen and other.suffix == expert.suffix for other in self.predictor.experts()
        )

    def check_unchanged(self, key: str, part: WeightedConfig, remedy: str = "") -> None:
        """Refuse a part, by its key in `weighted_parts`, whose weights the run did not train with.

        `remedy` is what else the user can do, where naming the part would not help.
        """
        stored = self.manifest.weights.get(key)
        if stored and not is_digest_of(stored, part):
            remedy = remedy or f"say which to use with {source_key(key)}=PATH"
            raise UserError(
                f"{key}: the weights at {part.location} are not those that {self.folder} was "
                f"trained with. Put those back, or {remedy}."
            )

    def base(self, expert: Expert) -> Expert | None:
        """The weights that the run needs beside its own, if any. `expert` says where they are."""
        if self.holds(expert) and not self.lora:
            return None
        distill = self.manifest.config.get("distill") or {}
        moved = expert.config.from_pretrained != self.predictor.from_pretrained
        if moved or not distill.get("teacher"):
            return expert
        teacher = parents.kept(parents.run_of(self.folder), distill["teacher"])
        return expert.starting_from(f"{teacher}{EMA_MARK if distill['teacher_ema'] else ''}")

    def check_base(self, expert: Expert, remedy: str = "") -> None:
        """Refuse a base that has been replaced since training."""
        if not (base := self.base(expert)):
            return
        if base is expert:
            self.check_unchanged(f"predictor{expert.suffix}", expert.config, remedy)
            return
        teacher = str(base.config.from_pretrained)
        now = digest_of(parents.read_parent(teacher).files)
        if self.manifest.weights.get("distill.teacher", now) != now:
            raise UserError(
                f"{teacher} is no longer the teacher that {self.folder} started from. Put that "
                f"back, or {remedy or 'give its place as predictor.from_pretrained'}."
            )

    def adapter(self, expert: Expert) -> Adapter:
        """What the LoRA run trained for this expert. Empty if there are none."""
        if not ((lora := self.lora) and self.holds(expert)):
            return {}
        verify_once(self.folder)
        outline = expert.config.build()
        layers = linear_layers(outline)
        trained_on = self.predictor.tensor_shapes() if expert.config.forms() else None
        names = targets(outline, lora.target_modules, lora.blocks)
        for name in names:
            outputs, inputs = layers[name].weight.shape
            if trained_on and trained_on.get(f"{name}.weight") != (outputs, inputs):
                raise UserError(
                    f"{self.folder} adapts {name}, which differs between the full and the pruned "
                    "model. To carry it across, give this run to --lora."
                )
        naming = expert.config.file_spec
        stored = {
            f"{name}.{ending}": torch.empty(shape)
            for name, shapes in trained_shapes(outline, names, lora, naming).items()
            for ending, shape in shapes.items()
        }
        self.read({expert.prefix + name: Shard.of(tensor) for name, tensor in stored.items()})
        return with_tensors(outline, names, lora, naming, stored)

    def adapters_for(self, config: PredictorConfig, what: str) -> dict[str, Adapter]:
        """The run's adapters by expert name. They must fit the model that `config` describes,
        but for the layers in which its full and pruned forms differ."""
        predictor = self.predictor
        adapters = {e.name: adapter for e in predictor.experts() if (adapter := self.adapter(e))}
        layers = {layer for adapter in adapters.values() for layer in adapter}
        if forms := config.forms():
            layers = {
                name for name in layers if not (forms.is_adaln(name) or forms.makes_curve(name))
            }
        names = [f"{layer}.{kind}" for layer in layers for kind in ("weight", "bias")]
        trained, wanted = predictor.tensor_shapes(), config.tensor_shapes()
        fits = all(trained.get(name) == wanted.get(name) for name in names)
        fits = fits and bool(predictor.forms()) == bool(forms)
        if not (adapters and fits and predictor.dimensions == config.dimensions):
            raise UserError(f"{what} is not a LoRA run of this architecture.")
        metadata = predictor.file_spec.lora_metadata(dict(predictor))
        config.file_spec.check_lora(dict(config), what, metadata)
        return adapters

    def read(self, shards: Mapping[str, Shard]) -> None:
        """Fill shards, which are keyed by their names in the checkpoint."""
        prefix = EMA if self.ema else ""
        tensors.read(self.folder, {prefix + name: shard for name, shard in shards.items()})
