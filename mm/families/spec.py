"""A config's four parts with their real types, and the clip shapes that they can take together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mm.common.errors import UserError, nearest
from mm.config.schema import Config
from mm.config.values import MAX_CLIP_PIXELS, MAX_FRAME_PIXELS, MAX_FRAMES, MAX_SIDE, Shape
from mm.encoders.autoencoders.base import AutoencoderConfig, DecodeNoise
from mm.encoders.image import ClipVisionConfig
from mm.encoders.text.base import TextEncoderConfig
from mm.families.base import PredictorConfig
from mm.objectives.base import Diffusion, Guidance
from mm.parts.config import PartConfig, WeightedConfig

NO_TEACHER = "distill.teacher is missing: a run, a diffusers folder or a hub id."


@dataclass(frozen=True)
class ModelSpec:
    ae: AutoencoderConfig
    text_encoders: list[TextEncoderConfig]
    predictor: PredictorConfig
    diffusion: Diffusion
    image_encoder: ClipVisionConfig | None = None

    @classmethod
    def of(cls, config: Config) -> "ModelSpec":
        parts: dict[str, Any] = {
            key: getattr(config, key) for key in ("ae", "text_encoder", "predictor", "diffusion")
        }
        if not config.is_diffusion:
            raise UserError(f"This needs a diffusion model, and recipe={config.recipe} has none.")
        if config.recipe == "distill" and not config.predictor:
            raise UserError(NO_TEACHER)
        if missing := [key for key, part in parts.items() if not part]:
            raise UserError(
                f"The config has no {', '.join(missing)}. Set from_pretrained to a diffusers "
                "pipeline, or start from a preset."
            )
        image_encoder: Any = config.image_encoder
        return cls(
            parts["ae"],
            parts["text_encoder"],
            parts["predictor"],
            parts["diffusion"],
            image_encoder,
        )

    @property
    def parts(self) -> dict[str, PartConfig]:
        text = {f"text_encoder.{index}": part for index, part in enumerate(self.text_encoders)}
        image = {"image_encoder": self.image_encoder} if self.image_encoder else {}
        return {
            "ae": self.ae,
            **text,
            **image,
            "predictor": self.predictor,
            "diffusion": self.diffusion,
        }

    @property
    def weighted_parts(self) -> dict[str, WeightedConfig]:
        parts = {key: part for key, part in self.parts.items() if isinstance(part, WeightedConfig)}
        return parts | {f"predictor{e.suffix}": e.config for e in self.predictor.experts()}

    @property
    def frame_conditioned(self) -> bool:
        """Whether a first frame can be given as a clean latent frame."""
        trained = self.diffusion.condition_frames
        return self.predictor.conditioning == "frames" or bool(trained and trained[0] < 1)

    @property
    def text_widths(self) -> list[int]:
        """Where an encoder's config is not at hand, the width that the predictor takes."""
        widths = [encoder.width for encoder in self.text_encoders]
        taken = [getattr(self.predictor, key) for key in self.predictor.text_widths_needed(widths)]
        return [width or taken[index % len(taken)] for index, width in enumerate(widths)]

    def lead_frames(self, latent_frames: int) -> int:
        """How many latent frames go in front to fill a temporal patch."""
        return -latent_frames % self.predictor.patch[0]

    def cell(self, fps: float) -> tuple[float, float]:
        """The seconds and pixels that one latent spans."""
        return self.ae.temporal_factor / fps, self.ae.spatial_factor

    def tokens(self, shape: Shape) -> int:
        return self.latent_tokens(self.ae.latent_shape(shape))

    def latent_tokens(self, latent_shape: Sequence[int]) -> int:
        frames, height, width = latent_shape
        return (
            (frames + self.lead_frames(frames)) * height * width // math.prod(self.predictor.patch)
        )

    def attention_shape(self, shape: Shape, batch: int, sharers: int = 1) -> tuple[int, ...]:
        """[B, L, heads, D] on a rank that shares the heads with others."""
        _, heads, width, _ = self.predictor.dimensions
        return batch, self.tokens(shape), heads // sharers, width // heads

    def flops(self, shape: Shape) -> int:
        """Of one sample's forward pass."""
        text_tokens = self.text_encoders[0].max_length
        return self.predictor.flops(self.tokens(shape), text_tokens)

    def check_shape(self, shape: Shape, names: Sequence[str]) -> None:
        """`names` are what the user calls the three numbers."""
        check_model_size(shape, names)
        if self.predictor.family.stills_only and shape[0] > 1:
            raise UserError(f"{names[0]}={shape[0]}, but this is an image model. Use 1.")
        patch, temporal = self.predictor.patch, self.ae.temporal_factor
        sides = (self.ae.spatial_factor * patch[1], self.ae.spatial_factor * patch[2])
        check_multiples(shape, names, (temporal, *sides))

    def sampling_defaults(self) -> tuple[int, Guidance]:
        """Steps and guidance."""
        own, family = self.diffusion, self.predictor.family
        guidance = family.guidance if own.sample_guidance is None else own.sample_guidance
        if isinstance(guidance, tuple) and len(self.predictor.experts()) == 1:
            guidance = guidance[0]
        return own.sample_steps or family.steps, guidance

    def negative_prompt(self, given: str | None = None) -> str:
        return self.diffusion.sample_negative_prompt if given is None else given

    def decode_noise(self, generator: torch.Generator) -> DecodeNoise:
        own = self.diffusion
        return DecodeNoise(own.decode_timestep, own.decode_noise_scale, generator)

    def check_libraries(self) -> None:
        for encoder in self.text_encoders:
            encoder.check_library()


def check_multiples(shape: Shape, names: Sequence[str], steps: Shape) -> None:
    """The first frame stands alone, so frames are one more than a multiple."""
    problems = [
        f"{name}={value} does not fit the autoencoder and patch size: it must be a multiple "
        f"of {step}{f' plus {offset}' if offset else ''}. Use {nearest(value, step, offset)}."
        for name, value, step, offset in zip(names, shape, steps, (1, 0, 0), strict=True)
        if (value - offset) % step
    ]
    if problems:
        raise UserError("\n".join(problems))


def check_model_size(shape: Shape, names: Sequence[str]) -> None:
    check_size(shape, names)
    if shape[1] * shape[2] > MAX_FRAME_PIXELS:
        raise UserError(
            f"{names[1]}={shape[1]} x {names[2]}={shape[2]} is above the limit of "
            f"{MAX_FRAME_PIXELS:,} pixels a frame, which is 8K."
        )


def check_size(shape: Shape, names: Sequence[str]) -> None:
    for name, value, limit in zip(names, shape, (MAX_FRAMES, MAX_SIDE, MAX_SIDE), strict=True):
        if not 0 < value <= limit:
            raise UserError(f"{name}={value} must be between 1 and {limit}.")
    if math.prod(shape) > MAX_CLIP_PIXELS:
        raise UserError(
            f"{' x '.join(names)} is {math.prod(shape):,} pixels a clip, "
            f"above the limit of {MAX_CLIP_PIXELS:,}."
        )
