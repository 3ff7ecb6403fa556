"""Our adapters as files for diffusers and for ComfyUI."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from mm.families.base import PredictorConfig
from mm.loading.lora.names import original_layers, own_layers
from mm.nn.lora import DOWN, UP, Adapter


def write_diffusers(
    path: Path, adapter: Adapter, config: PredictorConfig, facts: Mapping[str, str]
) -> None:
    """The scale is folded in, since a reader that misses alpha assumes that it equals the rank."""
    tensors: dict[str, Tensor] = {}
    for name, (down, up, scale) in adapter.items():
        key = f"{config.family.component}.{name}"
        tensors |= {f"{key}.{DOWN}": down, f"{key}.{UP}": up * scale}
    save_file(tensors, path, {"format": "pt", **facts})


def write_comfyui(
    path: Path, adapter: Adapter, config: PredictorConfig, facts: Mapping[str, str]
) -> None:
    """Layers that are fused there get one block-diagonal adapter of their ranks together."""
    tensors: dict[str, Tensor] = {}
    for original, layer in original_layers(own_layers(config.build()), config.file_spec).items():
        pieces = [(p, adapter.get(p.name.removesuffix(".weight"))) for p in layer["weight"]]
        if not (present := [factors for _, factors in pieces if factors]):
            continue
        ups = [f.up[piece.rows] if f else torch.zeros(piece.size, 0) for piece, f in pieces]
        down = torch.cat([factors.down for factors in present])
        up = torch.block_diag(*ups)
        scale = present[0].scale
        kohya = config.file_spec.kohya_keys
        key = f"lora_unet_{original.replace('.', '_')}" if kohya else f"diffusion_model.{original}"
        if config.file_spec.peft_keys:
            tensors |= {f"{key}.{DOWN}": down, f"{key}.{UP}": up * scale}
        else:
            tensors |= {
                f"{key}.lora_down.weight": down,
                f"{key}.lora_up.weight": up,
                f"{key}.alpha": torch.tensor(scale * len(down)),
            }
    if config.file_spec.peft_keys and "rank" in facts:  # the scale is in the tensors
        facts = {**facts, "alpha": facts["rank"]}
    save_file(tensors, path, {"format": "pt", **facts})
