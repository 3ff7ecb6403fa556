"""A config's parts with their real types, and what follows from them together."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.conditioning.base import Conditioner, NoisedSample
from mm.conditioning.clean_frames import CleanFrames
from mm.config.shapes import check_model_size, check_multiples
from mm.config.values import Shape
from mm.device import current
from mm.encoders.autoencoders.base import AutoencoderConfig, DecodeNoise
from mm.encoders.frozen import Encoders, as_floats
from mm.encoders.image import ClipVisionConfig
from mm.encoders.text.base import TextEncoderConfig
from mm.families.base import PredictorConfig
from mm.nn.features import Latents, Text
from mm.objectives.base import Guidance, Objective
from mm.parts.config import PartConfig, WeightedConfig


@dataclass(frozen=True)
class ModelSpec:
    ae: AutoencoderConfig
    text_encoders: list[TextEncoderConfig]
    predictor: PredictorConfig
    diffusion: Objective
    image_encoder: ClipVisionConfig | None = None
    plugin_conditioners: Sequence[Conditioner] = ()
    task: str | None = None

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
            **{f"conditioner.{index}": part for index, part in enumerate(self.plugin_conditioners)},
        }

    @property
    def weighted_parts(self) -> dict[str, WeightedConfig]:
        parts = {key: part for key, part in self.parts.items() if isinstance(part, WeightedConfig)}
        del parts["predictor"]
        # One expert trains from its one file, without a download of the other.
        experts = self.predictor.experts()
        alone = any(expert.chosen and expert.config.is_single_file for expert in experts)
        needed = (e for e in experts if e.chosen or not alone or e.config.is_cached())
        return parts | {f"predictor{e.suffix}": e.config for e in needed}

    @property
    def frame_conditioned(self) -> bool:
        """Whether a first frame can be given as a clean latent frame."""
        trained = self.diffusion.condition_frames
        return self.predictor.knows_clean_frames or bool(trained and trained[0] < 1)

    @cached_property
    def conditioners(self) -> list[Conditioner]:
        """The family's conditioners, clean frames, and then the plug-ins, as they apply."""
        own = self.predictor.conditioners()
        free = not any(conditioner.takes_image for conditioner in own)
        clean_frames = CleanFrames(
            chances=self.diffusion.condition_frames,
            in_sampling=free and self.frame_conditioned,
            in_previews=free and self.task == "i2v",
            draws_latents=self.predictor.family.samples_image_latents,
        )
        return [*own, clean_frames, *self.plugin_conditioners]

    @property
    def needs_image(self) -> bool:
        return any(conditioner.needs_image for conditioner in self.conditioners)

    def stored_shapes(self, shape: Shape, varying: int) -> dict[str, tuple[int, ...]]:
        """The shapes of a clip's stored conditions, with `varying` for any length that varies."""
        latents = (self.ae.latent_channels, *self.ae.latent_shape(shape))
        shapes = (item for one in self.conditioners for item in one.shapes(latents).items())
        return {name: tuple(size or varying for size in sizes) for name, sizes in shapes}

    def build_encoders(self, dtype: torch.dtype, *, video: bool, text: bool) -> Encoders:
        return Encoders(
            self.ae.build() if video else None,
            [encoder.build(dtype) for encoder in self.text_encoders] if text else [],
            self.image_encoder.build() if video and self.image_encoder else None,
        )

    @torch.no_grad()
    def encode(self, clip: Tensor, encoders: Encoders) -> Latents:
        """A clip's latents, and what its conditioners keep."""
        clip = as_floats(current().upload(clip))
        latents = encoders.encode_clip(clip)
        for one in self.conditioners:
            stored, declared = one.encode(clip, encoders), one.shapes(latents["mean"].shape)
            if stored.keys() != declared.keys() or stored.keys() & {*latents, "logvar"}:
                raise UserError(
                    f"{one.model_id} encodes {sorted(stored)}, and its shapes name "
                    f"{sorted(declared)}. These must agree, and be none of {sorted(latents)}."
                )
            latents.update(stored)
        return latents

    def condition(self, sample: NoisedSample) -> NoisedSample:
        for conditioner in self.conditioners:
            sample = conditioner.apply(sample)
        return sample

    def stack_text(
        self, captions: Sequence[tuple[Tensor, ...]], fixed: bool = False
    ) -> tuple[Text, ...]:
        """From each caption's states by encoder, to each encoder's batch."""
        pairs = zip(self.text_encoders, zip(*captions, strict=True), strict=True)
        return tuple(Text.stack(states, encoder.max_length, fixed) for encoder, states in pairs)

    @property
    def text_widths(self) -> list[int]:
        """Where an encoder's config is unavailable, the width that the predictor takes."""
        widths = [encoder.width for encoder in self.text_encoders]
        taken = [getattr(self.predictor, key) for key in self.predictor.text_widths_needed(widths)]
        return [width or taken[index % len(taken)] for index, width in enumerate(widths)]

    def lead_frames(self, latent_frames: int) -> int:
        """How many latent frames go in front to fill a temporal patch."""
        return -latent_frames % self.predictor.patch[0]

    def latent_stride(self, fps: float) -> tuple[float, float]:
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
        """The FLOPs of one sample's forward pass."""
        text_tokens = self.text_encoders[0].max_length
        return self.predictor.flops(self.tokens(shape), text_tokens)

    def check_shape(self, shape: Shape, names: Sequence[str]) -> None:
        """`names` are what the user calls the three numbers."""
        check_model_size(shape, names)
        if self.predictor.family.stills_only and shape[0] > 1:
            raise UserError(f"{names[0]}={shape[0]}, but this is an image model. Use 1.")
        check_multiples(shape, names, self.multiples)

    @property
    def multiples(self) -> Shape:
        (_, rows, columns), spatial = self.predictor.patch, self.ae.spatial_factor
        return self.ae.temporal_factor, spatial * rows, spatial * columns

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
