"""Our adapters as files for diffusers and for ComfyUI."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from mm.common.errors import UserError
from mm.families.adapter_shapes import factorize
from mm.families.base import PredictorConfig
from mm.loading.lora.names import Piece, original_layers, own_layers
from mm.nn.lora import COMFYUI_EPSILON, DOWN, UP, Adapter, Dora, Factors, Kronecker
from mm.weights.source import WeightSource

# In the metadata of a file whose `dora_scale` is to be divided as ComfyUI divides it.
FOR_COMFYUI = {"dora_scale_divisor": "base_row_norm"}


def write_diffusers(
    path: Path,
    adapter: Adapter,
    config: PredictorConfig,
    facts: Mapping[str, str],
    base: WeightSource | None = None,
) -> None:
    """The scale is folded in, since a reader that misses alpha assumes that it equals the rank.

    A DoRA needs the `base` that it trained on.
    """
    tensors: dict[str, Tensor] = {}
    for name, change in adapter.items():
        key = f"{config.family.component}.{name}"
        if isinstance(change, Kronecker):
            tensors |= {f"{key}.lokr_w1": change.first, f"{key}.lokr_w2": change.second.clone()}
            continue
        down, up, scale = change.factors if isinstance(change, Dora) else change
        tensors |= {f"{key}.{DOWN}": down, f"{key}.{UP}": up * scale}
        if isinstance(change, Dora):
            assert base
            weight = base.rows(f"{name}.weight", change.shape)
            tensors[f"{key}.lora_magnitude_vector"] = change.lengths(weight)
    _save(tensors, path, facts)


def check_lokr_for_diffusers(adapter: Adapter, factor: int | None) -> None:
    """peft works the factors' shapes out anew, so it cannot load a LoKr that has others."""
    for name, change in adapter.items():
        if not isinstance(change, Kronecker):
            continue
        if len(change.first) != factorize(change.shape[0], factor)[0]:
            raise UserError(
                f"diffusers cannot load this LoKr: the factors of {name} are shaped for the layer "
                "that ComfyUI has in its place. Export it with --format comfyui, or with --merge."
            )


def write_comfyui(
    path: Path,
    adapter: Adapter,
    config: PredictorConfig,
    facts: Mapping[str, str],
    base: WeightSource | None = None,
) -> None:
    """Layers that are fused there get one adapter. A DoRA needs the `base` that it trained on."""
    tensors: dict[str, Tensor] = {}
    model = config.build()
    for original, layer in original_layers(own_layers(model), config.file_spec).items():
        pieces = layer["weight"]
        changes = [adapter.get(piece.name.removesuffix(".weight")) for piece in pieces]
        if not any(changes):
            continue
        if lokrs := [change for change in changes if isinstance(change, Kronecker)]:
            fused = _fused_lokr(pieces, adapter, lokrs[0])
        else:
            fused = _fused_lora(pieces, adapter, config.file_spec.peft_keys)
        if any(isinstance(change, Dora) for change in changes):
            assert base
            scales = []
            for piece, change in zip(pieces, changes, strict=True):
                weight = base.rows(piece.name, model.get_parameter(piece.name).shape)
                scales.append(_dora_scale(change, weight)[piece.rows])
            fused["dora_scale"] = torch.cat(scales)
            facts = {**facts, **FOR_COMFYUI}
        kohya = config.file_spec.kohya_keys
        key = f"lora_unet_{original.replace('.', '_')}" if kohya else f"diffusion_model.{original}"
        tensors |= {f"{key}.{ending}": tensor for ending, tensor in fused.items()}
    if config.file_spec.peft_keys and "rank" in facts:  # the scale is in the tensors
        facts = {**facts, "alpha": facts["rank"]}
    _save(tensors, path, facts)


def _fused_lora(pieces: Sequence[Piece], adapter: Adapter, peft_keys: bool) -> dict[str, Tensor]:
    """One block-diagonal adapter, of the pieces' ranks together."""
    present: list[Factors] = []
    ups = []
    for piece in pieces:
        change = adapter.get(piece.name.removesuffix(".weight"))
        factors = change.factors if isinstance(change, Dora) else change
        if isinstance(factors, Factors):
            present.append(factors)
            ups.append(factors.up[piece.rows])
        else:
            ups.append(torch.zeros(piece.size, 0))
    down = torch.cat([factors.down for factors in present])
    up = torch.block_diag(*ups)
    scale = present[0].scale
    if peft_keys:
        return {DOWN: down, UP: up * scale}
    alpha = torch.tensor(scale * len(down))
    return {"lora_down.weight": down, "lora_up.weight": up, "alpha": alpha}


def _fused_lokr(pieces: Sequence[Piece], adapter: Adapter, one: Kronecker) -> dict[str, Tensor]:
    """The pieces share their second factor, so the first factors are stacked.

    No reader scales two whole factors, so there is no alpha.
    """
    rows = len(one.second)
    firsts = []
    for piece in pieces:
        change = adapter.get(piece.name.removesuffix(".weight"))
        if isinstance(change, Kronecker):
            firsts.append(change.first.narrow(0, piece.start // rows, piece.size // rows))
        else:
            firsts.append(torch.zeros(piece.size // rows, one.first.shape[1]))
    return {"lokr_w1": torch.cat(firsts), "lokr_w2": one.second}


def _dora_scale(change: object, weight: Tensor) -> Tensor:
    """[outputs, 1]. ComfyUI divides it by the rows' lengths before the update, and not after."""
    divisor = weight.norm(dim=1, keepdim=True) + COMFYUI_EPSILON
    return divisor * change.gains(weight) if isinstance(change, Dora) else divisor


def _save(tensors: dict[str, Tensor], path: Path, facts: Mapping[str, str]) -> None:
    """The same adapter gives the same bytes. safetensors alone writes metadata in any order."""
    data = memoryview(save(tensors, {"format": "pt", **facts}))
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(json.loads(bytes(data[8:end])), sort_keys=True, separators=(",", ":"))
    header += " " * (-len(header) % 8)
    with path.open("wb") as file:
        file.writelines([len(header).to_bytes(8, "little"), header.encode(), data[end:]])
