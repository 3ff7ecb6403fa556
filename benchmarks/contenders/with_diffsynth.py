"""DiffSynth-Studio's Wan model, in an environment of its own, with our weights under its names."""

import importlib.util
import json
import re
import sys

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from contenders.common import Trial, Work, adamw_step, autocast, serve

# Its package imports torchvision and much else that the model does not need.
for package in ("diffsynth", "diffsynth.core"):
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
dit = importlib.import_module("diffsynth.models.wan_video_dit")


def _model(trial: Trial) -> torch.nn.Module:
    sizes = json.loads((trial.folder / "model/config.json").read_text())
    same = {
        key: sizes[key]
        for key in ("ffn_dim", "text_dim", "freq_dim", "eps", "patch_size", "num_layers")
    }
    heads = sizes["num_attention_heads"]
    width = heads * sizes["attention_head_dim"]
    model = dit.WanModel(width, 16, out_dim=16, num_heads=heads, has_image_input=False, **same)
    weights = {}
    for path in trial.folder.glob("model/*.safetensors"):
        for key, tensor in load_file(path).items():
            layer, dot, leaf = key.rpartition(".") if "table" not in key else (key, "", "")
            for pattern, replacement in trial.original_names.items():
                layer = re.sub(pattern, replacement, layer)
            weights[layer + dot + leaf] = tensor
    model.load_state_dict(weights)
    return model.to(trial.device)


def build(trial: Trial, variant: str) -> Work:
    model, recompute = _model(trial), trial.case == "recompute"
    if "compiled" in variant:
        for block in model.blocks:
            block.compile()

    def predict(latents: Tensor, timestep: Tensor, text: Tensor) -> Tensor:
        """The model's own forward method is out of use: its pipeline calls these layers itself."""
        time = model.time_embedding(dit.sinusoidal_embedding_1d(model.freq_dim, timestep))
        modulation = model.time_projection(time).unflatten(1, (6, -1))
        text = model.text_embedding(F.pad(text, (0, 0, 0, trial.text_rows - len(text)))[None])
        patches = model.patchify(latents)
        grid, video = patches.shape[2:], patches.flatten(2).mT.contiguous()
        places = torch.meshgrid(*map(torch.arange, grid), indexing="ij")
        turns = torch.cat(
            [table[at.flatten()] for table, at in zip(model.freqs, places, strict=True)], 1
        )
        rest = (text, modulation, turns[:, None].to(trial.device))
        for block in model.blocks:
            video = (
                checkpoint(block, video, *rest, use_reentrant=False)
                if recompute
                else block(video, *rest)
            )
        return model.unpatchify(model.head(video, time), grid)

    @torch.no_grad()
    def denoise() -> Tensor:
        latents = torch.randn(trial.noisy.shape, generator=torch.manual_seed(0)).to(trial.device)
        for now, then in zip(trial.levels, [*trial.levels[1:], 0], strict=True):
            with autocast(trial):
                wanted, unwanted = (
                    predict(latents, 1000 * now[None], t) for t in (trial.text, trial.negative)
                )
            latents = latents + (then - now) * unwanted.lerp(wanted, trial.guidance)
        return latents

    if trial.case == "denoise":
        return denoise
    return adamw_step(
        trial, model.parameters(), lambda: [predict(trial.noisy, trial.timestep, trial.text)]
    )


if __name__ == "__main__":
    serve(build)
