"""Giving a model's layers their adapters."""

from collections.abc import Sequence
from copy import deepcopy

import torch
from torch import nn

from mm.config.schema import LoraConfig
from mm.families.adapter_shapes import lokr_shapes
from mm.families.state_dict import StateDictAdapter
from mm.nn.lora import linear_layers, targets
from mm.nn.model import OWN_ADAPTER, Model
from mm.transforms.lokr_layer import add_lokr
from mm.transforms.lora_parts import for_each


def inject(
    model: Model,
    config: LoraConfig,
    base_dtype: torch.dtype,
    names: list[str] | None = None,
    more: Sequence[str] = (),
    naming: StateDictAdapter | None = None,
) -> None:
    """Freeze the model in `base_dtype`, and add fp32 adapters to `names` or the config's layers.

    `more` names further adapters of the same size, which take turns with the model's own.
    `naming` tells a LoKr which layers ComfyUI fuses.
    """
    names = targets(model, config.target_modules, config.blocks) if names is None else names
    model.requires_grad_(False).store_matrices_in(base_dtype)
    if not names:
        return
    if config.type == "lokr":
        shapes = lokr_shapes(model, names, config.lokr_factor, naming or StateDictAdapter())
        add_lokr(model, shapes, (OWN_ADAPTER, *more))
    else:
        _add_low_rank(model, config, names, more)


def _add_low_rank(model: Model, config: LoraConfig, names: list[str], more: Sequence[str]) -> None:
    """peft's adapters, which are a DoRA's too."""
    import peft

    from mm.transforms.dora_layer import DoraLinear
    from mm.transforms.lora_layer import LoraLinear

    rank, alpha = config.sizes
    settings = peft.LoraConfig(
        r=rank, lora_alpha=alpha, target_modules=names, init_lora_weights=False
    )
    # peft matches names by their endings, where "proj_out" would also take every block's own.
    settings.exclude_modules = (
        "|".join(
            name.replace(".", r"\.") for name in linear_layers(model) if name not in set(names)
        )
        or None
    )
    settings._register_custom_module(
        {nn.Linear: DoraLinear if config.type == "dora" else LoraLinear}
    )
    with torch.device("meta"):
        peft.inject_adapter_in_model(settings, model)
    for name in names:
        layer = model.get_submodule(name)
        if isinstance(layer, DoraLinear):
            layer.lora_growth = for_each((OWN_ADAPTER, *more), [layer.out_features])
        for factor in (layer.get_submodule("lora_A"), layer.get_submodule("lora_B")):
            factor.float().requires_grad_(True)
            for other in more:
                factor.add_module(other, deepcopy(factor.get_submodule(OWN_ADAPTER)))
