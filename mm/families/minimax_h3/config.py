"""MiniMax H3: one sequence of text, given pictures, sound and video, in that order."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self

import torch
from einops import rearrange
from pydantic import model_validator
from torch import Tensor

from mm.common.errors import UserError
from mm.conditioning.base import Conditioner
from mm.config.values import Count, Depth, Shape, Side, Size
from mm.device import current
from mm.families.base import Dimensions, Family, ReadJson
from mm.families.diffusers_config import DiffusersConfig
from mm.families.minimax_h3.conditioners import KEYFRAMES, NOISE, Keyframes, Reference
from mm.families.minimax_h3.vae import FRAMES_OF_LATENTS, SOUND_RATE
from mm.nn.features import AUDIO, AUDIO_TIMESTEPS, VIDEO, Tensors
from mm.nn.predictor import Inputs
from mm.weights.location import PIPELINE_INDEX

_PIPELINE = "MiniMaxH3ModularPipeline"
_VIDEO, _TEXT, _AUDIO = range(3)  # a token's tag, which picks its modulation
_SIDE = 32  # of a square frame, in rotary positions


class MiniMaxH3Config(DiffusersConfig):
    """The weights for text and keyframes."""

    published_as: ClassVar = ("MiniMaxH3Transformer3DModel",)
    block_lists: ClassVar = ("token_refiner.refiner_blocks", "transformer_blocks")
    family: ClassVar = Family(
        shape=(124, 768, 1344),
        fps=24,
        guidance=1.0,
        text_encoders=[{"model_id": "qwen3_vl"}],
        diffusion={"model_id": "minimax_h3_flow", "distilled_guidance": 4.0},
        ae="minimax_h3_vae",
        audio_ae="minimax_h3_audio_vae",
        pipelines=dict.fromkeys(("t2v", "i2v"), _PIPELINE),
        other_components=("processor",),
        batched=False,
        original_names={
            r"^transformer_blocks": "blocks",
            r"refiner_blocks": "blocks",
            r"to_[qkv]$": "qkv_proj",
            r"to_out\.0$": "out_proj",
            r"norm_([qk])$": r"\1_norm",
            r"ff\.net\.0\.proj$": "mlp.fc1",
            r"ff\.net\.2$": "mlp.fc2",
            r"^proj_in$": "video_patch_proj",
            r"^audio_proj_in$": "audio_patch_proj",
            r"^context_embedder$": "condition_proj",
            r"^proj_out$": "final_layer.video_out",
            r"^audio_proj_out$": "final_layer.audio_out",
            r"^norm_out\.linear$": "final_layer.adaln_proj.linear",
            r"^norm_out\.norm$": "final_layer.norm",
            r"linear_1$": "proj_in",
            r"linear_2$": "proj_out",
        },
        alpha_in_metadata=True,
        swapped_halves=("*.ff.net.0.proj",),
    )

    num_layers: Depth = 50
    num_refiner_layers: Count = 2
    num_attention_heads: Size = 56
    attention_head_dim: Size = 128
    hidden_size: Size = 5376
    ffn_dim: Size = 14336
    in_channels: Size = 24
    audio_in_channels: Size = 32
    patch_size: tuple[Size, Size, Size] = (1, 2, 2)
    text_dim: Size = 5120
    time_embed_dim: Size = 2688

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.patch_size[0] != 1:
            raise ValueError("predictor.patch_size must start with 1 for MiniMax H3")
        for folder, model_id in (("transformer", ""), ("transformer_ref", "_ref")):
            if self.subfolder == folder != self.family.component:
                raise ValueError(f"{folder} needs predictor.model_id=minimax_h3{model_id}")
        return self

    def predict(self, model: Any, inputs: Inputs) -> Tensors:
        (text,), conditions, latents = inputs.text, inputs.conditions, inputs.latents
        states, upload = text.states[:, : text.lengths[0]], current().upload
        given = {kind: conditions[kind] for kind in (*KEYFRAMES, "reference") if kind in conditions}
        pictures = [self._patches(own) for own in (*given.values(), latents)]
        # A silent clip has no tokens of sound at all.
        sound = conditions.get(AUDIO, latents.new_zeros(1, 2, 0, self.audio_in_channels))
        video = torch.cat(pictures, dim=1)

        moving = pictures[-1].shape[1]
        counts = [states.shape[1], video.shape[1] - moving, 2 * sound.shape[2], moving]
        of_text, of_given, of_sound, of_video = upload(torch.arange(sum(counts))).split(counts)

        def by_part(*values: int) -> Tensor:
            parts = zip(counts, values, strict=True)
            return upload(torch.cat([torch.full((count,), value) for count, value in parts]))

        # The model's time runs from 0, which is noise, to 1.
        levels = (inputs.timesteps, conditions.get(AUDIO_TIMESTEPS, inputs.timesteps))
        time, sound_time = (1 - own.reshape(1) / 1000 for own in levels)
        tags = by_part(_TEXT, _VIDEO, _AUDIO, _VIDEO)
        tags[: counts[0]] = torch.where(states[0, :, -1] > 0, _VIDEO, _TEXT)
        positions = self._positions(inputs, counts[0], given, sound.shape[2])
        output = model(
            hidden_states=video,
            audio_hidden_states=sound.flatten(1, 2),
            encoder_hidden_states=states[..., : self.text_dim],
            timestep=torch.cat([time, time.clamp(min=1 - NOISE), sound_time]),
            timestep_indices=by_part(0, 1, 2, 0),
            token_tags=tags,
            position_ids=upload(positions.float()),
            video_indices=torch.cat([of_given, of_video]),
            audio_indices=of_sound,
            text_indices=of_text,
        )
        _, _, frames, height, _ = latents.shape
        _, y, x = self.patch_size
        pattern, rows = "b (t h w) (c y x) -> b c t (h y) (w x)", output.sample[:, -moving:]
        velocity = -rearrange(rows, pattern, t=frames, h=height // y, y=y, x=x)
        if AUDIO not in conditions:  # the empty sum gives every rank gradients of the same weights
            return {VIDEO: velocity + output.audio_sample.sum()}
        return {VIDEO: velocity, AUDIO: -output.audio_sample.view(sound.shape)}

    def _patches(self, latents: Tensor) -> Tensor:
        _, y, x = self.patch_size
        return rearrange(latents, "b c t (h y) (w x) -> b (t h w) (c y x)", y=y, x=x)

    def _positions(self, inputs: Inputs, words: int, given: Tensors, sounds: int) -> Tensor:
        """Each token's time, row and column, [L, 3], in fp64 on the host.

        A unit of time is one word, or one latent of sound. So picture and sound stay in step at
        any frame rate.
        """

        def count(length: int) -> Tensor:
            return torch.arange(length, dtype=torch.float64)

        def sides(latents: Tensor) -> list[Tensor]:
            """Centred, and with the same area for any proportions."""
            size = latents.shape[3:]
            unit, pairs = _SIDE / math.sqrt(math.prod(size)), zip(size, self.patch[1:], strict=True)
            return [_SIDE / 2 + unit * (count(n // step) * step - n / 2) for n, step in pairs]

        zero, latents = count(1), inputs.latents
        frame = inputs.latent_stride[0] / FRAMES_OF_LATENTS[-1] * SOUND_RATE
        cycle = len(FRAMES_OF_LATENTS)
        spans = [FRAMES_OF_LATENTS[index % cycle] for index in range(latents.shape[2])]
        start = words + ("reference" in given)
        times: dict[str, float] = {"reference": words, "first_frame": start}
        times["last_frame"] = start + (sum(spans) - 1) * frame
        starts = start + frame * torch.tensor([0, *spans[:-1]], dtype=torch.float64).cumsum(0)
        rows, columns = sides(latents)
        grids = [
            (count(words), zero, zero),
            *((zero + times[kind], *sides(own)) for kind, own in given.items()),
            # The left channel sits at the first column, and the right one at the last.
            *((start + count(sounds), zero, edge) for edge in (columns[:1], columns[-1:])),
            (starts, rows, columns),
        ]
        return torch.cat([torch.cartesian_prod(*grid) for grid in grids])

    def conditioners(self) -> list[Conditioner]:
        return [Keyframes()]

    def diffusion_defaults(self, stated: Collection[str]) -> Mapping[str, Any]:
        """The videos' shift would keep a still at noise levels that hide its details."""
        if "diffusion.shift" in stated:
            return self.family.diffusion
        return {**self.family.diffusion, "image_shift": 1.0}

    def read_lora_tensor(self, key: str, tensor: Tensor) -> Tensor:
        """DiffSynth-Studio keeps each head's query, key and value together."""
        if not key.endswith("qkv_proj.lora_B.default.weight") or len(tensor) != 3 * self.width:
            return tensor
        return rearrange(tensor, "(h n d) r -> (n h d) r", n=3, d=self.attention_head_dim)

    def check_pipeline(self, index: dict[str, Any]) -> None:
        if (name := index.get("_class_name", _PIPELINE)) not in (_PIPELINE, "ModularPipeline"):
            raise UserError(f"{self.from_pretrained} is a {name}. mm only has {_PIPELINE}.")

    def to_pipeline(self, frame_conditioned: bool) -> dict[str, Any]:
        return {"_blocks_class_name": "MiniMaxH3Blocks"}

    def channels_needed(self, latent_channels: int) -> dict[str, int]:
        return {"in_channels": latent_channels}

    def text_widths_needed(self, widths: Sequence[int | None]) -> dict[str, int | None]:
        return self.one_each(widths, "text_dim")

    def shallow(self) -> Self:
        refiners = min(1, self.num_refiner_layers)
        return self.model_copy(update={"num_layers": 1, "num_refiner_layers": refiners})

    @property
    def patch(self) -> Shape:
        return self.patch_size

    @property
    def dimensions(self) -> Dimensions:
        blocks = self.num_layers + self.num_refiner_layers
        return super().dimensions._replace(blocks=blocks, ffn_width=self.ffn_dim)

    def flops(self, tokens: int, text_tokens: int) -> int:
        """Without the tokens of sound, which are about one in a hundred."""
        d, length = self.hidden_size, tokens + text_tokens

        def block(rows: int) -> int:
            return rows * (d * (4 * self.width + 3 * self.ffn_dim) + 2 * rows * self.width)

        blocks = self.num_layers * block(length) + self.num_refiner_layers * block(text_tokens)
        ends = (tokens + length) * self.in_channels * math.prod(self.patch)
        return 2 * (blocks + d * (ends + text_tokens * self.text_dim))


class MiniMaxH3RefConfig(MiniMaxH3Config):
    """The weights for references, which lie beside the others."""

    family: ClassVar = replace(MiniMaxH3Config.family, component="transformer_ref")
    non_diffusers_keys: ClassVar = MiniMaxH3Config.non_diffusers_keys | {
        "reference_side",
        "reference_multiple",
    }

    reference_side: Side = 2048  # the short one, which the picture is scaled to
    reference_multiple: Side = 32  # the pixels along one token

    @classmethod
    def read_pipeline(cls, read: ReadJson) -> dict[str, Any]:
        side = read(PIPELINE_INDEX).get("reference_image_short_edge")
        factors = read("vae/config.json").get("spatial_downsample_factors")
        patch = read(f"{cls.family.component}/config.json").get("patch_size", [2])[-1]
        multiple = factors and patch * math.prod(factors)
        found = {"reference_side": side, "reference_multiple": multiple}
        return {name: value for name, value in found.items() if value}

    def check_autoencoder(self, latent_channels: int, spatial_factor: int) -> None:
        if self.reference_multiple != (needed := spatial_factor * self.patch[2]):
            raise UserError(f"predictor.reference_multiple should be {needed}.")

    def conditioners(self) -> list[Conditioner]:
        return [Reference(short_side=self.reference_side, multiple=self.reference_multiple)]

    def to_pipeline(self, frame_conditioned: bool) -> dict[str, Any]:
        side = {"reference_image_short_edge": self.reference_side}
        return super().to_pipeline(frame_conditioned) | side
