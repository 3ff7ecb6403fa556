"""LTX-2 and its later versions: a stream of video and one of sound, which attend to each other."""

import logging
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Annotated, Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from einops import rearrange
from pydantic import Field, model_validator
from torch import Tensor

from mm.common.errors import UserError
from mm.conditioning.base import Conditioner
from mm.conditioning.clean_frames import KEPT
from mm.config.values import Depth, Shape, Size
from mm.device import current
from mm.device.cpu import HOST
from mm.device.doubles import doubles_on_host
from mm.encoders.frozen import as_bytes, as_floats
from mm.families.base import Family, ReadJson
from mm.families.capabilities import BLOCK_ARGUMENTS, SOUND
from mm.families.diffusers_config import DiffusersConfig
from mm.families.ltx2.conditioners import InContext
from mm.families.ltx2.objective import DENOISED, ISOLATED, PERTURBED
from mm.media.compression import as_h264
from mm.nn.features import AUDIO, AUDIO_TIMESTEPS, VIDEO, Tensors
from mm.nn.predictor import Inputs
from mm.nn.wrapping import wrap_forward

log = logging.getLogger(__name__)

_IN_CONTEXT = ("last_frame", "control", "reference")  # in the order that they follow the video
_DOWNSCALE, _SLOWDOWN = "reference_downscale_factor", "reference_temporal_scale_factor"
_STG_BLOCK = 28
_DISTILLED_STEPS = 8
_HOW_IT_IS_CALLED = ("exact_last_frame", "marks_first_frame", "reference_downscale")


@contextmanager
def _own_scale_and_shift(model: Any, video_times: Tensor, audio_times: Tensor) -> Iterator[None]:
    """Modulate the attention between the streams as the authors do.

    Each token is scaled and shifted by its own timestep, and the result is gated by the other
    stream's. diffusers gives one timestep to both, so its scale and shift get theirs from hooks.
    """
    video, audio = model.av_cross_attn_video_scale_shift, model.av_cross_attn_audio_scale_shift
    with (
        video.register_forward_pre_hook(lambda *_: video_times.flatten()),
        audio.register_forward_pre_hook(lambda *_: audio_times.flatten()),
    ):
        yield


class Ltx2Config(DiffusersConfig):
    """The defaults are diffusers', which are LTX-2's but for `rope_type`."""

    published_as: ClassVar = ("LTX2VideoTransformer3DModel",)
    limits: ClassVar = (BLOCK_ARGUMENTS, SOUND)
    fixed: ClassVar = {"patch_size": 1, "patch_size_t": 1, "audio_patch_size_t": 1}
    non_diffusers_keys: ClassVar = DiffusersConfig.non_diffusers_keys | {
        *_HOW_IT_IS_CALLED,
        "image_crf",
        "step_distilled",
    }
    ignored_on_resume: ClassVar = DiffusersConfig.ignored_on_resume | {
        "image_crf",
        "step_distilled",
    }
    family: ClassVar = Family(
        pipelines={"t2v": "LTX2Pipeline", "i2v": "LTX2ImageToVideoPipeline"},
        shape=(121, 512, 768),
        fps=24,
        steps=30,
        guidance=3.0,
        ae="ltx2_vae",
        audio_ae="ltx2_audio_vae",
        text_encoders=[{"model_id": "gemma3"}],
        diffusion={
            "model_id": "ltx2_flow",
            "even_sigmas": True,
            "timesteps": "shifted_logit_normal",
        },
        other_components=("connectors", "vocoder"),
        peft_keys=True,
        original_names={
            r"^(audio_)?proj_in": r"\1patchify_proj",
            r"^(audio_)?time_embed": r"\1adaln_single",
            r"^(audio_)?prompt_adaln": r"\1prompt_adaln_single",
            r"^av_cross_attn_(\w+_scale_shift)": r"av_ca_\1_adaln_single",
            r"^av_cross_attn_\w+_(\w2\w_gate)": r"av_ca_\1_adaln_single",
            r"(\w+)_a2v_cross_attn_scale_shift_table$": r"scale_shift_table_a2v_ca_\1",
            r"norm_([qk])$": r"\1_norm",
        },
    )

    num_layers: Depth = 48
    num_attention_heads: Size = 32
    attention_head_dim: Size = 128
    cross_attention_dim: Size = 4096
    in_channels: Size = 128
    out_channels: Size = 128
    audio_num_attention_heads: Size = 32
    audio_attention_head_dim: Size = 64
    audio_cross_attention_dim: Size = 2048
    audio_in_channels: Size = 128
    caption_channels: Size = 3840
    vae_scale_factors: tuple[Size, Size, Size] = (8, 32, 32)
    rope_type: Literal["interleaved", "split"] = "interleaved"
    # What later versions change.
    gated_attn: bool = False
    audio_gated_attn: bool = False
    cross_attn_mod: bool = False
    audio_cross_attn_mod: bool = False
    use_prompt_embeddings: bool = True
    perturbed_attn: bool = False
    ff_bias: bool = True
    use_keyframes_abs_pos_embedding: bool = False

    exact_last_frame: bool = False  # diffusers puts it at the start of the last latent frame
    marks_first_frame: bool = False  # with the keyframe embedding, which diffusers leaves out
    reference_downscale: Size = 1  # of control and reference videos, as an IC-LoRA was trained
    image_crf: Annotated[int, Field(ge=0, le=51)] = 33  # 0 leaves a given picture as it is
    step_distilled: bool = False

    @model_validator(mode="before")
    @classmethod
    def _without_cross_timestep(cls, settings: Any) -> Any:
        """The runs of 0.2.0 store this key. Neither of its values was the authors' function."""
        if not isinstance(settings, dict):
            return settings
        return {key: value for key, value in settings.items() if key != "cross_timestep"}

    @classmethod
    def read_pipeline(cls, read: ReadJson) -> dict[str, Any]:
        if not str(read("text_encoder/config.json").get("model_type")).startswith("gemma4"):
            return {}
        # LTX-2.5 publishes its distilled weights as `transformer`, with the others beside them.
        return {"image_crf": 18, "step_distilled": bool(read("transformer_full/config.json"))}

    def check_training(self) -> None:
        if self.step_distilled and self.from_pretrained:
            raise UserError(
                f"{self.location} is distilled to a few steps, which training would undo. Start "
                "from the preset ltx-2.5, which takes transformer_full. To train these weights "
                "even so, set predictor.step_distilled=false."
            )

    def diffusion_defaults(self, stated: Collection[str]) -> Mapping[str, Any]:
        """diffusers' STG changes nothing in a model that lacks its block or its processor."""
        works = self.perturbed_attn and self.num_layers > _STG_BLOCK
        defaults = {**self.family.diffusion, "stg_blocks": [_STG_BLOCK] if works else []}
        if self.step_distilled:
            defaults |= {"sample_steps": _DISTILLED_STEPS, "sample_guidance": 1.0}
        return defaults

    def prepare(self, model: Any) -> None:
        """Any version can then skip a block's self-attention, as the authors' STG does."""
        from diffusers.models.transformers.transformer_ltx2 import LTX2PerturbedAttnProcessor

        for name in ("rope", "audio_rope", "cross_attn_rope", "cross_attn_audio_rope"):
            wrap_forward(getattr(model, name), doubles_on_host)
        for block in model.transformer_blocks:
            block.perturbed_attn = True
            for attention in (block.attn1, block.audio_attn1):
                attention.set_processor(LTX2PerturbedAttnProcessor())

    def predict(self, model: Any, inputs: Inputs) -> Tensors:
        latents, given, (text,) = inputs.latents, inputs.conditions, inputs.text
        if text.states.shape[2] != self.text_width:
            raise UserError(
                f"The connectors give states {text.states.shape[2]} wide, and this predictor takes "
                f"{self.text_width}. Take text_encoder.from_pretrained from its own version."
            )
        (count, _, *grid), length = latents.shape, latents[0, 0].numel()
        parts = {VIDEO: latents} | {name: given[name] for name in _IN_CONTEXT if name in given}
        tokens = torch.cat([own.flatten(2).mT for own in parts.values()], dim=1)
        places = torch.cat([self._places(model, inputs, *part) for part in parts.items()], dim=2)
        times = by_frame = inputs.timesteps.view(count, -1)
        if len(parts) > 1 or KEPT in given or by_frame.shape[1] > 1:
            times = by_frame[..., None, None].expand(-1, *grid)
            times = times * (1 - given[KEPT][:, 0]) if KEPT in given else times
            times = F.pad(times.flatten(1), (0, tokens.shape[1] - length))
        # diffusers always runs the stream of sound. Without any, it is one token that none reads.
        time, audio = by_frame.amax(1), given.get(AUDIO)
        audio_time = time if audio is None else given[AUDIO_TIMESTEPS].flatten()
        heard = latents.new_zeros(count, self.audio_in_channels, 1, 1) if audio is None else audio
        heard_at = model.audio_rope.prepare_audio_coords(1, heard.shape[2], HOST).contiguous()
        first = torch.arange(tokens.shape[1], device=tokens.device) < grid[1] * grid[2]
        isolated = audio is None or ISOLATED in given
        # Isolated streams never read that modulation, so it need not be computed for each token.
        with _own_scale_and_shift(model, time if isolated else times, audio_time):
            output = model(
                tokens,
                rearrange(heard, "b c l m -> b l (c m)"),
                *text.states.float().split(self._text_widths, dim=2),
                timestep=times,
                audio_timestep=audio_time,
                sigma=time,
                audio_sigma=audio_time,
                video_coords=current().upload(places).expand(count, -1, -1, -1),
                audio_coords=current().upload(heard_at).expand(count, -1, -1, -1),
                isolate_modalities=isolated,
                spatio_temporal_guidance_blocks=self._perturbed(given),
                video_keyframes_mask=first[None, :, None] if self.marks_first_frame else None,
                use_cross_timestep=True,
            )
        result = {VIDEO: output.sample[:, :length].mT.unflatten(2, grid)}
        if audio is not None:
            result[AUDIO] = rearrange(output.audio_sample, "b l (c m) -> b c l m", c=audio.shape[1])
        if inputs.guidance is not None:
            sigma = time[:, None, None] / model.config.timestep_scale_multiplier
            result[DENOISED] = tokens - sigma * output.sample.float()
        return result

    def _places(self, model: Any, inputs: Inputs, name: str, latents: Tensor) -> Tensor:
        """[1, 3, tokens, 2] on the host: where each begins and ends, in seconds and pixels."""
        places = model.rope.prepare_video_coords(1, *latents.shape[2:], HOST, inputs.fps)
        if name == "last_frame":
            seconds, pixels = inputs.latent_stride
            stride = round(seconds * inputs.fps)
            last = (inputs.latents.shape[2] - 1) * stride
            frame = last if self.exact_last_frame else last - stride + 1
            places[:, 0] = torch.tensor([frame, frame + 1.0]) / inputs.fps
            places[:, 1:] *= pixels / self.vae_scale_factors[1]
        elif name != VIDEO:
            places[:, 1:] *= self.reference_downscale
        return places

    def _perturbed(self, given: Tensors) -> list[int]:
        blocks = [int(name.removeprefix(PERTURBED)) for name in given if name.startswith(PERTURBED)]
        if blocks and max(blocks) >= self.num_layers:
            _warn_of_absent_block(max(blocks), self.num_layers)
        return blocks

    def conditioners(self) -> list[Conditioner]:
        smaller = self.reference_downscale, self.vae_scale_factors[1]
        return [InContext.of(k, *(smaller if k != "last_frame" else ())) for k in _IN_CONTEXT]

    @property
    def knows_clean_frames(self) -> bool:
        return True

    @property
    def clean_kinds(self) -> tuple[str, ...]:
        return ("first_frame", "extend", "mask")

    @property
    def published_clean_kinds(self) -> tuple[str, ...]:
        return self.clean_kinds

    def prepare_frame(self, frame: Tensor) -> Tensor:
        """It learned from frames of compressed videos, and barely moves a flawless picture."""
        if not self.image_crf:
            return frame
        picture = as_h264(as_bytes(frame[:, 0]).permute(1, 2, 0).numpy(), self.image_crf)
        return as_floats(torch.from_numpy(picture).permute(2, 0, 1)[:, None])

    def draw_noise(
        self, shapes: Mapping[str, Sequence[int]], conditions: Tensors, generator: torch.Generator
    ) -> Tensors:
        """The pipelines that take more than a first frame draw by token, given ones included."""
        more = sum(conditions[name][0].numel() for name in _IN_CONTEXT if name in conditions)
        prefix = conditions.get("clean_frames")
        if not more and (prefix is None or prefix.shape[1] == 1):
            return super().draw_noise(shapes, conditions, generator)
        channels, *grid = shapes[VIDEO]
        length = torch.Size(grid).numel()
        video = torch.randn(length + more, channels, generator=generator)[:length]
        noise = {VIDEO: video.T.unflatten(1, grid).contiguous()}
        if AUDIO in shapes:
            channels, length, bins = shapes[AUDIO]
            noise[AUDIO] = torch.randn(length, channels, bins, generator=generator).transpose(0, 1)
        return noise

    @property
    def adapter_metadata(self) -> dict[str, str]:
        return {_DOWNSCALE: str(self.reference_downscale)} if self.reference_downscale > 1 else {}

    def check_adapter(self, name: str, metadata: Mapping[str, str]) -> None:
        if metadata.get(_SLOWDOWN, "1") != "1":
            raise UserError(f"{name} has {_SLOWDOWN}={metadata[_SLOWDOWN]}. Only 1 is supported.")
        if (own := metadata.get(_DOWNSCALE)) and own != str(self.reference_downscale):
            raise UserError(
                f"{name} has {_DOWNSCALE}={own}. Set predictor.reference_downscale={own}."
            )

    @property
    def _text_widths(self) -> list[int]:
        if self.use_prompt_embeddings:
            return [self.caption_channels] * 2
        return [self.cross_attention_dim, self.audio_cross_attention_dim]

    @property
    def text_width(self) -> int:
        return sum(self._text_widths)

    def text_widths_needed(self, widths: Sequence[int | None]) -> dict[str, int | None]:
        return self.one_each(widths, "text_width")

    @property
    def patch(self) -> Shape:
        return (1, 1, 1)

    def flops(self, tokens: int, text_tokens: int) -> int:
        return self._stream_flops(tokens, text_tokens, self.width, self.in_channels)

    def audio_flops(self, shape: Sequence[int], tokens: int, text_tokens: int) -> int:
        length, width = shape[1], self.audio_num_attention_heads * self.audio_attention_head_dim
        between = 8 * width * (tokens * self.width + length * width + tokens * length)
        own = self._stream_flops(length, text_tokens, width, self.audio_in_channels)
        # Each token's timestep is embedded from 256 sines, and gives two scales and two shifts.
        modulation = 2 * tokens * self.width * (256 + 5 * self.width)
        return own + self.num_layers * between + modulation

    def _stream_flops(self, tokens: int, text_tokens: int, d: int, channels: int) -> int:
        block = (14 * tokens + 2 * text_tokens) * d * d + 2 * tokens * (tokens + text_tokens) * d
        caption = text_tokens * d * (self.caption_channels + d) * self.use_prompt_embeddings
        return 2 * (self.num_layers * block + 2 * tokens * d * channels + caption)


@cache
def _warn_of_absent_block(block: int, blocks: int) -> None:
    log.warning("diffusion.stg_blocks: %d has no effect, in a model of %d blocks.", block, blocks)
