"""The VAE as a module that transforms can work on."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mm.encoders.autoencoders.trainable import TrainedVae
from mm.nn.features import normal_like
from mm.nn.model import Model


class Reconstructor(Model):
    def __init__(self, model: TrainedVae) -> None:
        super().__init__()
        self.model = model
        architecture = model.architecture
        self._blocks: dict[str, nn.Module] = {}
        for name, block in list(model.named_modules()):
            if type(block).__name__ == architecture.block:
                if architecture.block_caches:
                    model.set_submodule(name, cached := _Cached(block, architecture.block_caches))
                    block = cached.stateless
                self._blocks[name] = block

    def forward(self, inputs: tuple[Tensor, Sequence[int]]) -> tuple[Tensor, Tensor, Tensor]:
        """From clips and their seeds: the reconstruction, and the posterior's mean and
        log-variance. Without seeds, the mean is decoded."""
        clips, seeds = inputs
        latents = mean, logvar = self.model.encode(clips)
        noise = [normal_like(mean[0], torch.Generator().manual_seed(seed)) for seed in seeds]
        drawn = mean + (logvar / 2).exp() * torch.stack(noise) if noise else mean
        return self.model.decode(drawn), *latents

    def named_blocks(self) -> dict[str, nn.Module]:
        return self._blocks

    def named_weights(self) -> dict[str, nn.Parameter]:
        weights = self.model.named_parameters()
        return {name.replace(".stateless.block.", "."): weight for name, weight in weights}


class _Stateless(nn.Module):
    """Takes a causal block's cached frames and returns the new ones, so that it can run twice."""

    def __init__(self, block: nn.Module) -> None:
        super().__init__()
        self.block = block

    def forward(self, x: Tensor, *cached: Tensor | None) -> tuple[Any, ...]:
        cache = list(cached)
        return self.block(x, cache, [0]), *cache


class _Cached(nn.Module):
    """Called as diffusers calls the block: with all layers' cache, and a cursor into it."""

    def __init__(self, block: nn.Module, entries: int) -> None:
        super().__init__()
        self.stateless = _Stateless(block)
        self.entries = entries

    def forward(self, x: Tensor, feat_cache: list[Any], feat_idx: list[int]) -> Tensor:
        entries = slice(feat_idx[0], feat_idx[0] + self.entries)
        x, *feat_cache[entries] = self.stateless(x, *feat_cache[entries])
        feat_idx[0] = entries.stop
        return x
