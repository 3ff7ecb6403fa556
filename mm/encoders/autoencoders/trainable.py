"""The diffusers VAEs that can be trained, behind one interface for batches of clips."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from einops import rearrange
from torch import Tensor

from mm.common.errors import UserError, first_line
from mm.config.registry import TRAINABLE_VAES
from mm.nn.model import Model

VaeSettings = Mapping[str, Any]
SEARCHED_CHANNELS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
SEARCHED_DEPTHS = (1, 2, 3)


class Architecture(ABC):
    published_as: ClassVar[str]
    by_frame: ClassVar[bool]
    block: ClassVar[str]  # the class that is recomputed and compiled
    block_caches: ClassVar[int] = 0  # how many entries of diffusers' `feat_cache` it takes
    defaults: ClassVar[VaeSettings]
    statistics: ClassVar[tuple[str, ...]]  # settings that are measured after training

    @property
    def kind(self) -> Any:
        import diffusers

        return getattr(diffusers, self.published_as)

    @abstractmethod
    def geometry(self, settings: VaeSettings) -> tuple[int, int, int]:
        """Latent channels, and the temporal and spatial factors."""

    @abstractmethod
    def implied(self, settings: VaeSettings) -> dict[str, Any]:
        """What diffusers wants to be told although it follows from the rest."""

    @abstractmethod
    def measured(self, mean: Tensor, std: Tensor) -> dict[str, Any]:
        """The settings that normalise latents with these statistics, one for each channel."""

    @abstractmethod
    def candidates(self) -> Iterator[dict[str, Any]]:
        """What a search chooses from."""

    def warm_start(self, vae: Any, source: Any) -> list[str]:
        """Fill `vae` from another of its class, and return the names of the copied weights."""
        return copy_matching(vae, source.state_dict())

    def create(self, settings: VaeSettings) -> Any:
        try:
            return self.kind(**{**settings, **self.implied(settings)})
        except (ValueError, IndexError, TypeError, RuntimeError) as error:
            raise UserError(f"vae.architecture cannot be built: {first_line(error)}") from None


@torch.no_grad()
def copy_matching(vae: Any, weights: Mapping[str, Tensor]) -> list[str]:
    """Copy every weight whose name and shape agree, and return their names."""
    taken = []
    for name, weight in vae.named_parameters():
        if name in weights and weights[name].shape == weight.shape:
            weight.copy_(weights[name])
            taken.append(name)
    return taken


class TrainedVae(Model):
    """Clips and latents are [B, C, T, H, W]. Latents are not normalised."""

    def __init__(self, model_id: str | None, settings: VaeSettings) -> None:
        super().__init__()
        self.architecture: Architecture = TRAINABLE_VAES[model_id or "wan_vae"]()
        self.vae = self.architecture.create(settings)

    def encode(self, clips: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior's mean and log-variance."""
        posterior = self.vae.encode(self._folded(clips)).latent_dist
        return self._unfolded(posterior.mean, clips), self._unfolded(posterior.logvar, clips)

    def decode(self, latents: Tensor) -> Tensor:
        return self._unfolded(self.vae.decode(self._folded(latents)).sample, latents)

    @property
    def last_weight(self) -> Tensor:
        return self.vae.decoder.conv_out.weight

    def _folded(self, clips: Tensor) -> Tensor:
        return as_frames(clips) if self.architecture.by_frame else clips

    def _unfolded(self, result: Tensor, like: Tensor) -> Tensor:
        if self.architecture.by_frame:
            result = rearrange(result, "(b t) c h w -> b c t h w", b=len(like))
        return result.float()


def as_frames(clips: Tensor) -> Tensor:
    return rearrange(clips, "b c t h w -> (b t) c h w")
