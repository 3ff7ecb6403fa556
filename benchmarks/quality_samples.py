"""Whether the samples of time_to_quality.py's runs show seams or lose motion."""

from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from PIL import Image
from quality_data import FRAMES, SIDE
from safetensors.torch import load_file
from torch import Tensor

import mm
from mm.encoders.autoencoders.published import Vae

_SAMPLES = 10
_TILE = 4  # latent pixels. The coarse stage's positions end at a tile's border too.


def describe(latents: Tensor) -> str:
    """Of [N, C, T, H, W]. Without seams, latents change as much at tiles' borders as elsewhere."""
    steps = latents.diff(dim=3).abs().mean((0, 1, 2, 4)) + latents.diff(dim=4).abs().mean(
        (0, 1, 2, 3)
    )
    at_border = torch.arange(1, len(steps) + 1) % _TILE == 0
    seams = steps[at_border].mean() / steps[~at_border].mean()
    return f"seams {seams:.2f} | change between frames {latents.diff(dim=2).abs().mean():.2f}"


def stored_latents(store: Path) -> Tensor:
    """Those of the clips at their full size."""
    means = [load_file(path)["mean"] for path in store.glob("video/*/*.safetensors")]
    return torch.stack([mean for mean in means if mean.shape[-1] == SIDE // 8])


def sampled_latents(run: Path, prompt: str) -> Tensor:
    """Decoding would take ten times as long as sampling, so it is left out."""
    kept = []

    def keep(vae: Vae, latents: Tensor, *_: Any, **__: Any) -> Tensor:
        kept.append(latents.squeeze())
        return torch.zeros(*latents.shape[:-4], 3, FRAMES, SIDE, SIDE)

    model = mm.load(run)
    with patch.object(Vae, "decode", keep):
        for seed in range(_SAMPLES):
            model.generate(prompt, seed=seed, guidance=1, steps=12)
    return torch.stack(kept)


def draw(runs: list[Path], prompt: str, path: Path) -> None:
    """A row of frames for each run."""
    rows = [np.hstack(list(mm.load(run).generate(prompt, seed=0, guidance=1))) for run in runs]
    Image.fromarray((np.vstack(rows) * 255).round().astype(np.uint8)).save(path)
