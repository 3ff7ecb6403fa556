"""A config's parts with their real types, and what follows from them together."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.conditioning.base import Conditioner
from mm.conditioning.clean_frames import CleanFrames
from mm.conditioning.combined import Conditioning
from mm.conditioning.given import Given, MediaConditioner
from mm.config.conditions import FRAME_KINDS, ConditionsConfig, Kinds
from mm.config.shapes import check_model_size, check_multiples
from mm.config.values import Shape
from mm.device import current
from mm.distributed.layout import ulysses_and_ring
from mm.encoders.autoencoders.audio import AudioAutoencoderConfig
from mm.encoders.autoencoders.base import AutoencoderConfig, DecodeNoise
from mm.encoders.frozen import IMAGE_TOKENS, Encoders, ShapesOnly, as_floats
from mm.encoders.image import ClipVisionConfig
from mm.encoders.text.base import TextEncoderConfig
from mm.families.base import PredictorConfig
from mm.nn.features import AUDIO, NOTHING, Latents, Tensors, Text
from mm.nn.routing import kept_tokens, routed_blocks
from mm.nn.tiles import DENSE, Sparsity
from mm.objectives.base import Guidance, Objective
from mm.weights.part import PartConfig, WeightedConfig


@dataclass(frozen=True)
class ModelSpec:
    ae: AutoencoderConfig
    text_encoders: list[TextEncoderConfig]
    predictor: PredictorConfig
    diffusion: Objective
    image_encoder: ClipVisionConfig | None = None
    plugin_conditioners: Sequence[Conditioner] = ()
    task: str | None = None
    fps: float = 1.0  # of the training clips
    audio_ae: AudioAutoencoderConfig | None = None
    condition_probs: ConditionsConfig = field(default_factory=ConditionsConfig)

    @property
    def parts(self) -> dict[str, PartConfig]:
        text = {f"text_encoder.{index}": part for index, part in enumerate(self.text_encoders)}
        image = {"image_encoder": self.image_encoder} if self.image_encoder else {}
        return {
            "ae": self.ae,
            **text,
            **image,
            **({"audio_ae": self.audio_ae} if self.audio_ae else {}),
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
        drawn = self.predictor.clean_kinds and "first_frame" in self.condition_probs.kinds
        learned = (drawn and not self.needs_image) or (trained and trained[0] < 1)
        return bool(self.predictor.knows_clean_frames or learned)

    @cached_property
    def conditioning(self) -> Conditioning:
        """The family's conditioners, clean frames, and then the plug-ins, as they apply."""
        predictor, own = self.predictor, self.predictor.conditioners()
        taken = {kind for one in own if isinstance(one, MediaConditioner) for kind in one.kinds}
        if any(one.takes_image for one in own):
            taken |= set(FRAME_KINDS)
        trained = self.diffusion.condition_frames or []
        learned = ["first_frame"] * any(trained[1:]) + ["extend"] * any(trained[2:])
        clean_frames = CleanFrames(
            kinds=tuple(kind for kind in predictor.clean_kinds if kind not in taken),
            published=(*predictor.published_clean_kinds, *learned),
            condition_probs=trained or None,
            in_previews="first_frame" not in taken and self.task == "i2v" and bool(trained),
            draws_latents=predictor.family.samples_image_latents,
            temporal_factor=self.ae.temporal_factor,
        )
        return Conditioning([*own, clean_frames, *self.plugin_conditioners], self.condition_probs)

    @property
    def needs_image(self) -> bool:
        return any(one.needs_image for one in self.conditioning.conditioners)

    @property
    def one_at_a_time(self) -> bool:
        """Whether samples of one shape may still differ in their length or their inputs."""
        lengthened = any(one.as_tokens for one in self.conditioning.in_use)
        return lengthened or not self.predictor.family.batched or bool(self.audio_ae)

    def prefix_frames(self, frames: int) -> int:
        """How many of a clip's frames `extend` is given. Some are always left to generate."""
        asked = self.condition_probs.extend_frames or (frames + 1) // 2
        return self.ae.fitting_frames(min(asked, frames - 1))

    def stored_shapes(self, shape: Shape) -> dict[str, tuple[int, ...]]:
        """The most that one sample has beside its latents."""
        if shape not in self._shapes:
            choices = self.conditioning.choices(shape[0])
            found = (self.outline(shape, kinds) for kinds in sorted(choices, key=sorted))
            most = max(found, key=lambda own: sum(tensor.numel() for tensor in own.values()))
            self._shapes[shape] = {name: tuple(tensor.shape) for name, tensor in most.items()}
        return self._shapes[shape]

    @cached_property
    def _shapes(self) -> dict[Shape, dict[str, tuple[int, ...]]]:
        return {}

    def outline(self, shape: Shape, kinds: Kinds) -> dict[str, Tensor]:
        """What a sample that is given these kinds has beside its latents, on the meta device."""
        tokens = self.image_encoder.tokens if self.image_encoder else 0
        encoders = ShapesOnly(self.ae, (tokens, self.predictor.image_width or 0))
        clip = torch.empty(3, *shape, device="meta")
        reference = clip if self.conditioning.reference_videos else clip[:, :1]
        files = {"control": clip, "mask": clip, "reference": reference}
        given = Given.of_clip(clip, files, self.prefix_frames(shape[0])).only(kinds)
        tensors = dict(self.conditioning.encode_one(given, encoders))
        latents = (self.ae.latent_channels, *self.ae.latent_shape(shape))
        shapes = {n: s for one in self.conditioning.plugins for n, s in one.shapes(latents).items()}
        if self.audio_ae and shape[0] > 1:
            shapes[AUDIO] = self.audio_ae.latent_shape(shape[0] / self.fps)
        for name, sizes in shapes.items():
            tensors[name] = torch.empty([size or IMAGE_TOKENS for size in sizes], device="meta")
        return tensors

    def build_encoders(self, dtype: torch.dtype, *, video: bool, text: bool) -> Encoders:
        return Encoders(
            self.ae.build() if video else None,
            [encoder.build(dtype) for encoder in self.text_encoders] if text else [],
            self.image_encoder.build() if video and self.image_encoder else None,
            self.audio_ae.build() if video and self.audio_ae else None,
        )

    @torch.no_grad()
    def encode(
        self, clip: Tensor, encoders: Encoders, choices: Iterable[Kinds], files: Tensors = NOTHING
    ) -> Latents:
        """A clip's latents, and its conditions for each choice. `files` has its audio too."""
        upload, frames = current().upload, clip.shape[1]
        clip, files = as_floats(upload(clip)), {k: as_floats(upload(t)) for k, t in files.items()}
        latents = encoders.encode_clip(clip)
        if self.audio_ae and AUDIO in files:
            shape = self.audio_ae.latent_shape(frames / self.fps)
            latents[AUDIO] = encoders.encode_audio(files[AUDIO], shape)
        given = Given.of_clip(clip, files, self.prefix_frames(frames))
        latents.update(self.conditioning.encode(given, choices, encoders))
        for one in self.conditioning.plugins:
            stored, declared = one.encode(clip, encoders), one.shapes(latents["mean"].shape)
            if stored.keys() != declared.keys() or stored.keys() & {*latents, "logvar"}:
                raise UserError(
                    f"{one.model_id} encodes {sorted(stored)}, and its shapes name "
                    f"{sorted(declared)}. These must agree, and be none of {sorted(latents)}."
                )
            latents.update(stored)
        return latents

    def stack_text(
        self, captions: Sequence[tuple[Tensor, ...]], fixed: bool = False
    ) -> tuple[Text, ...]:
        """From each caption's states by encoder, to each encoder's batch."""
        pairs = zip(self.text_encoders, zip(*captions, strict=True), strict=True)
        return tuple(Text.stack(states, encoder.max_states, fixed) for encoder, states in pairs)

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

    def attention_shape(
        self, shape: Shape, batch: int, tp: int = 1, cp: int = 1
    ) -> tuple[int, ...]:
        """[B, L, heads, D] on one of the ranks that share a sample."""
        _, heads, width, _ = self.predictor.dimensions
        ulysses, ring = ulysses_and_ring(heads // tp, cp)
        return batch, -(-self.tokens(shape) // ring), heads // tp // ulysses, width // heads

    def sequence_length(self, shape: Shape) -> int:
        """A sample's tokens, with the most that its conditions add."""
        lengthened = any(one.as_tokens for one in self.conditioning.in_use)
        return self.tokens(shape) + (
            lengthened and self.condition_tokens(self.stored_shapes(shape))
        )

    def flops(self, shape: Shape, routing: float = 0.0, sparsity: Sparsity | None = None) -> float:
        """The FLOPs of one sample's forward pass, less what is skipped."""
        text_tokens, tokens = self.text_encoders[0].max_states, self.sequence_length(shape)
        blocks = self.predictor.dimensions.blocks
        routed = len(routed_blocks(blocks)) / blocks
        sparsity = (sparsity or self.predictor.sparse).for_clip(tokens)
        flops = self._flops(tokens, sparsity)
        if routing:
            flops += routed * (self._flops(kept_tokens(tokens, routing), sparsity) - flops)
        if self.audio_ae and shape[0] > 1:
            audio = self.audio_ae.latent_shape(shape[0] / self.fps)
            flops += self.predictor.audio_flops(audio, tokens, text_tokens)
        return flops

    def attention_flops(self, tokens: int, sparsity: Sparsity | None = None) -> float:
        """Of one block's attention among the video tokens."""
        kept, tiles = (sparsity or self.predictor.sparse).counts(tokens)
        return 4 * tokens**2 * self.predictor.dimensions.width * kept / tiles

    def _flops(self, tokens: int, sparsity: Sparsity | None) -> float:
        skipped = self.attention_flops(tokens, DENSE) - self.attention_flops(tokens, sparsity)
        dense = self.predictor.flops(tokens, self.text_encoders[0].max_states)
        return dense - self.predictor.dimensions.blocks * skipped

    def condition_tokens(self, shapes: Mapping[str, Sequence[int]]) -> int:
        return sum(map(self.latent_tokens, self.conditioning.token_shapes(shapes)))

    def check_shape(self, shape: Shape, names: Sequence[str]) -> None:
        """`names` are what the user calls the three numbers."""
        check_model_size(shape, names)
        if self.predictor.family.stills_only and shape[0] > 1:
            raise UserError(f"{names[0]}={shape[0]}, but this is an image model. Use 1.")
        self.predictor.check_shape(shape, self.ae.spatial_factor, names)
        check_multiples(shape, names, self.multiples, self.ae.groups[0].frames)

    @property
    def multiples(self) -> Shape:
        (_, rows, columns), spatial = self.predictor.patch, self.ae.spatial_factor
        return self.ae.groups[1].frames, spatial * rows, spatial * columns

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
