"""Choosing a predictor's layers, giving them peft's adapters, and merging adapters in."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mm.common.errors import UserError, did_you_mean
from mm.config.schema import LoraConfig
from mm.nn.predictor import Predictor
from mm.storage.shards import Shard

DOWN, UP = "lora_A.weight", "lora_B.weight"


class Factors(NamedTuple):
    """A layer's weight changes by scale * up @ down."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float  # alpha / rank

    def dense(self, device: torch.device) -> Tensor:
        return self.scale * self.up.to(device).float() @ self.down.to(device).float()


Adapter = dict[str, Factors]  # by layer name


def linear_layers(predictor: Predictor) -> dict[str, nn.Linear]:
    return {name: m for name, m in predictor.named_modules() if isinstance(m, nn.Linear)}


def targets(predictor: Predictor, wanted: Sequence[str] | None) -> list[str]:
    """By default, every attention and feed-forward projection in the blocks."""
    layers = list(linear_layers(predictor))
    if wanted is None:
        usual = predictor.usual_lora_targets()
        return [name for name in layers if name in usual]
    endings = tuple(f".{ending}" for ending in wanted)
    for ending in endings:
        if not any(f".{name}".endswith(ending) for name in layers):
            known = {".".join(name.split(".")[-count:]) for name in layers for count in (1, 2, 3)}
            raise UserError(
                f"lora.target_modules: no linear layer's name ends in {ending[1:]}."
                f"{did_you_mean(ending[1:], sorted(known))}"
            )
    return [name for name in layers if f".{name}".endswith(endings)]


def inject(
    predictor: Predictor,
    config: LoraConfig,
    base_dtype: torch.dtype,
    names: list[str] | None = None,
) -> None:
    """Freeze the predictor in `base_dtype`, and add fp32 adapters to `names` or the config's."""
    import peft

    from mm.transforms.lora_layer import LoraLinear

    names = targets(predictor, config.target_modules) if names is None else names
    predictor.requires_grad_(False).store_matrices_in(base_dtype)
    if not names:
        return
    rank, alpha = config.sizes
    settings = peft.LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=names, init_lora_weights=False
    )
    # peft matches names by their endings, where "proj_out" would also take every block's own.
    settings.exclude_modules = (
        "|".join(
            name.replace(".", r"\.") for name in linear_layers(predictor) if name not in set(names)
        )
        or None
    )
    settings._register_custom_module({nn.Linear: LoraLinear})
    with torch.device("meta"):
        peft.inject_adapter_in_model(settings, predictor)
    for name in names:
        layer = predictor.get_submodule(name)
        for factor in (layer.get_submodule("lora_A"), layer.get_submodule("lora_B")):
            factor.float().requires_grad_(True)


@torch.no_grad()
def merge(shards: Mapping[str, Shard], adapter: Adapter) -> None:
    for name, (down, up, scale) in adapter.items():
        if shard := shards.get(f"{name}.weight"):
            weight, (rows, columns) = shard.local, shard.index
            change = up[rows].to(weight.device) @ down[:, columns].to(weight.device)
            weight.copy_(weight.float() + scale * change)
