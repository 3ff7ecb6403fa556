"""What the frozen encoders give the trainable part."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from mm.common.errors import UserError
from mm.device import current

Tensors = Mapping[str, Tensor]
NOTHING: Tensors = MappingProxyType({})
VIDEO, AUDIO = "video", "audio"  # the names of what a model with sound denoises


class Latents(dict[str, Tensor]):
    """All that the encoders make of one clip, by name: the normalised posterior's `mean` and, if
    it has a spread, `logvar`, both [C, T, H, W]; `audio`, if it has sound that the model takes;
    and whatever its conditioners store."""

    def each(self, change: Callable[[Tensor], Tensor]) -> "Latents":
        return Latents({name: change(tensor) for name, tensor in self.items()})

    def sample(self, generator: torch.Generator) -> Tensor:
        if "logvar" not in self:
            return self["mean"]
        return self["mean"] + (0.5 * self["logvar"]).exp() * normal_like(self["mean"], generator)


class Text(NamedTuple):
    """One encoder's states for a batch, [B, S, D]. Rows past each caption's length are zero."""

    states: Tensor
    lengths: tuple[int, ...]
    max_length: int  # what the published model pads to

    @classmethod
    def stack(cls, captions: Sequence[Tensor], max_length: int, fixed: bool = False) -> "Text":
        """With `fixed`, every batch has the same number of rows."""
        lengths = tuple(len(states) for states in captions)
        states = pad_sequence(list(captions), batch_first=True)
        spare = max_length - states.shape[1] if fixed else 0
        return cls(F.pad(states, (0, 0, 0, spare)) if spare else states, lengths, max_length)

    def unpadded(self) -> Tensor:
        """The captions' own rows, for a model that cannot hide padding."""
        if min(self.lengths) != max(self.lengths):
            raise UserError(
                f"This model has no padding, so captions of {min(self.lengths)} and "
                f"{max(self.lengths)} tokens cannot share a pass. Give it one sample at a time."
            )
        return self.states[:, : self.lengths[0]]


@dataclass
class Features:
    """One encoded sample. A micro-batch is a list of these with one latent shape."""

    video: Latents
    text: tuple[Tensor, ...]  # [S, D] from each text encoder, without padding
    seed: int  # its latent sample, timestep and noise come from this alone
    weight: float = 1.0  # zero for a filler
    mask: Tensor | None = None  # loss weights that broadcast to the latents
    noise: tuple[float, float] | None = None  # the range of its noise level, if not its expert's
    index: int | None = None  # among all samples of the run; None outside a training step
    # In a stage, its shares of the latent frames and of the area that it has at the final size.
    shrunk: tuple[float, float] | None = None
    loss_weight: float = 1.0  # a factor on its loss. It still counts as `weight` samples
    class_text: tuple[Tensor, ...] = ()  # without the trigger, in a step that `preserve` holds

    def each(self, change: Callable[[Tensor], Tensor]) -> "Features":
        text = tuple(map(change, self.text))
        mask = None if self.mask is None else change(self.mask)
        class_text = tuple(map(change, self.class_text))
        video = self.video.each(change)
        return replace(self, video=video, text=text, mask=mask, class_text=class_text)


def by_name(prediction: Tensor | Tensors) -> Tensors:
    """A model without sound predicts just a tensor."""
    return {VIDEO: prediction} if isinstance(prediction, Tensor) else prediction


def normal_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Drawn on the host, so that every device gets the same numbers."""
    return current().upload(torch.randn(tensor.shape, generator=generator))
