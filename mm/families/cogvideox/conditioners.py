"""A first frame that is encoded alone, and trains with noise on its pixels: CogVideoX's."""

import math
from statistics import NormalDist

import torch
from torch import Generator, Tensor

from mm.conditioning.base import Conditioner, Names, NoisedSample
from mm.conditioning.given import Given
from mm.encoders.autoencoders.published import Vae
from mm.encoders.frozen import Encoders
from mm.nn.features import Latents, Tensors, normal_like

FRAME = "frame"  # [C, 1, h, w]
_COPIES = "noised_frames"  # [copies, 2, C, 1, h, w]: each one's mean and spread
# The authors draw a level and noise at every step, which would need the autoencoder at every step.
# A store can hold a few copies, so each quarter of their log-normal levels has one.
_LEVELS = [math.exp(NormalDist(-3.0, 0.5).inv_cdf((index + 0.5) / 4)) for index in range(4)]


class NoisedFrame(Conditioner):
    model_id: str = "noised_frame"
    kinds: Names = ("first_frame",)
    published: Names = kinds
    required: Names = kinds

    def encode_given(self, given: Given, encoders: Encoders) -> Tensors:
        frame = given.media["first_frame"]
        scale = _scale(encoders)
        latents = encoders.encode_clip(frame)
        if given.generator:
            return {FRAME: latents.sample(given.generator) * scale}
        copies = []
        generator = torch.Generator().manual_seed(0)
        for level in _LEVELS:
            noise = frame if frame.is_meta else normal_like(frame, generator)
            noised = encoders.encode_clip(frame + level * noise)
            mean = noised["mean"]
            spread = (noised["logvar"] / 2).exp() if "logvar" in noised else torch.zeros_like(mean)
            copies.append(torch.stack([mean, spread]))
        return {FRAME: latents["mean"] * scale, _COPIES: torch.stack(copies) * scale}

    def for_training(self, stored: Latents, clean: Tensor, generator: Generator) -> Tensors:
        if _COPIES not in stored:  # A generated clip keeps the frame that it started from.
            return {FRAME: stored[FRAME]}
        mean, spread = stored[_COPIES][int(torch.randint(len(_LEVELS), (), generator=generator))]
        return {FRAME: mean + spread * normal_like(mean, generator)}

    def apply(self, sample: NoisedSample) -> NoisedSample:
        rest = {name: tensor for name, tensor in sample.conditions.items() if name != _COPIES}
        return sample._replace(conditions=rest)


def _scale(encoders: Encoders) -> float:
    """Version 1.5 divides this frame's latents by the factor that multiplies all others."""
    config = encoders.ae.vae.config if isinstance(encoders.ae, Vae) else {}
    return config["scaling_factor"] ** -2 if config.get("invert_scale_latents") else 1.0
