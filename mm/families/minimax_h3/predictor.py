"""MiniMax H3's predictor, over diffusers' modules.

Its blocks treat video, given frames, text, given sounds and sound as one sequence, in that order
here. Each token's timestep and modality choose its set of modulations. The samples of a pass must
have captions of one length.
"""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mm.common.errors import UserError
from mm.conditioning.references import references_in
from mm.device import current
from mm.families.minimax_h3.conditioners import KEYFRAMES, NOISE
from mm.families.minimax_h3.kernels import by_token, rotate, whole_head_tables
from mm.families.minimax_h3.positions import token_positions
from mm.nn.attention import JOINT_PLAN, VideoAttention
from mm.nn.block import ParallelStyle, styles_of
from mm.nn.diffusers_transformer import DiffusersBlock, DiffusersTransformer, split_heads
from mm.nn.features import AUDIO, VIDEO, Tensors
from mm.nn.layers import Rotary, channels_last, patchify
from mm.nn.projected import projected_layers
from mm.nn.states import Context, Hidden, Inputs, Stream

# The rows of `Hidden.time`. Only a sample with sounds among its references has the last.
_VIDEO_TIME, _PICTURE_TIME, _AUDIO_TIME, _CLEAN_TIME = range(4)
_VIDEO_TAG, _TEXT_TAG, _AUDIO_TAG = _TAGS = range(3)  # the modalities

_PLAN: Mapping[str, ParallelStyle] = {
    **JOINT_PLAN,
    "attn": "head_count",
    "ff*.net.0.proj": "gated_column",
}


class _Processor:
    """The text refiner calls it without positions or a context."""

    def __call__(
        self, attn: Any, states: Tensor, rotary: Rotary | None, context: Context | None
    ) -> Tensor:
        q, k, v = split_heads(attn, states, attn.to_q, attn.to_k, attn.to_v)
        q, k = attn.norm_q(q), attn.norm_k(k)
        if rotary is None:
            attended = current().attention(q, k, v)
        else:
            q, k = rotate(q, rotary, attn.rotary_pairs), rotate(k, rotary, attn.rotary_pairs)
            attended = attn.attend((q, k, v), context)
        return attn.to_out[0](attended.flatten(2))


def _joined(video: Tensor, others: Tensor) -> Tensor:
    """The rotary table of the whole sequence. That of routed video tokens has a batch in front."""
    return torch.cat([video, others.expand(*video.shape[:-3], -1, -1, -1)], dim=-3)


class MiniMaxH3Block(DiffusersBlock):
    tensor_parallel_plan: ClassVar = {
        **_PLAN,
        "adaln_proj.linear": "column",
        "all_modulations": "gather",
    }
    streams = (AUDIO,)
    changes_text = True
    adaln_proj: Any
    attn: Any
    ff: nn.Module
    norm1: nn.Module
    norm2: nn.Module

    def prepare(self) -> None:
        self.attn.set_processor(_Processor())
        self.attn.attend = VideoAttention()
        self.all_modulations = nn.Identity()

    def modulations(self, time: Tensor) -> Tensor:
        return self.all_modulations(self.adaln_proj.linear(time))

    def __call__(
        self, video: Tensor, text: Tensor, time: Tensor, context: Context, audio: Tensor
    ) -> tuple[Tensor, ...]:
        """`forward` gets text and sound as one, so a silent clip needs no graph of its own."""
        video, others = super().__call__(video, torch.cat([text, audio], dim=1), time, context)
        return video, *others.split([text.shape[1], audio.shape[1]], dim=1)

    def forward(
        self, video: Tensor, others: Tensor, time: Tensor, context: Context
    ) -> tuple[Tensor, ...]:
        assert context.time_rows is not None and context.rotary is not None
        batch, tokens = video.shape[:2]
        video_rows = context.time_rows.expand(batch, -1) * len(_TAGS) + _VIDEO_TAG
        rows = torch.cat([video_rows, context.tables["modulation"].T], dim=1)
        sets = time.shape[1] * len(_TAGS)  # of each sample
        rows = rows + sets * torch.arange(batch, device=rows.device)[:, None]
        cos = _joined(context.rotary.cos, context.tables["cos"])
        sin = _joined(context.rotary.sin, context.tables["sin"])
        modulations = self.modulations(time)
        tables = modulations.view(-1, 6, video.shape[2]).unbind(1)
        shift, scale, gate, ff_shift, ff_scale, ff_gate = tables

        states = torch.cat([video, others], dim=1)
        normed = self.norm1(states) * by_token(1 + scale, rows) + by_token(shift, rows)
        states = states + self.attn(normed, Rotary(cos, sin), context) * by_token(gate, rows)
        normed = self.norm2(states) * by_token(1 + ff_scale, rows) + by_token(ff_shift, rows)
        update = self.ff(normed) * by_token(ff_gate, rows)
        # Each sum is a tensor of its own. Views of one would have strides that the compiler guards.
        lengths = [tokens, others.shape[1]]
        return tuple(map(torch.add, states.split(lengths, 1), update.split(lengths, 1)))


class MiniMaxH3(DiffusersTransformer):
    block_class: ClassVar = MiniMaxH3Block
    embed_block_lists: ClassVar = ("token_refiner.refiner_blocks",)
    head_names: ClassVar = ("norm_out", "proj_out", "audio_proj_out")

    def __init__(self, config: Any, model: Any) -> None:
        super().__init__(config, model)
        for block in model.token_refiner.refiner_blocks:
            block.attn.set_processor(_Processor())
            block.tensor_parallel_plan = _PLAN
        self._rotary_pairs = 3 * model.config.rope_freq_dim  # for time, rows and columns
        for block in model.transformer_blocks:
            block.attn.rotary_pairs = self._rotary_pairs

    def parallel_styles(self, block: Any) -> dict[str, ParallelStyle]:
        """A projected AdaLN layer is too small to be worth cutting, and gathering its output."""
        if projected_layers(block):
            return styles_of(block, _PLAN)
        return super().parallel_styles(block)

    def embed(self, inputs: Inputs) -> Hidden:
        if inputs.timesteps.shape[1:].numel() > 1:
            raise UserError("MiniMax H3 takes one timestep a clip, and not one a frame.")
        layers = self.layers
        (caption,) = inputs.text
        words = caption.unpadded().float()
        text = layers.token_refiner(layers.context_embedder(words[..., : self.config.text_dim]))

        references = references_in(inputs.conditions)
        pictures = [inputs.conditions[kind] for kind in KEYFRAMES if kind in inputs.conditions]
        pictures += [frames for frames, _ in references if frames is not None]
        patches, grid = patchify(inputs.latents, self.patch)
        appended = [patchify(picture, self.patch)[0] for picture in pictures]
        video = layers.proj_in(torch.cat([patches, *appended], dim=1)).to(text.dtype)
        time_rows = torch.full((video.shape[1],), _PICTURE_TIME, device=video.device)
        time_rows[: math.prod(grid)] = _VIDEO_TIME

        # A silent clip has no tokens of sound at all.
        silence = inputs.latents.new_zeros(len(video), 2, 0, self.config.audio_in_channels)
        sound = inputs.streams.get(AUDIO, Stream(silence, inputs.timesteps))
        audio = layers.audio_proj_in(sound.latents.flatten(1, 2)).to(text.dtype)
        given_sounds = [given.flatten(1, 2) for _, given in references if given is not None]

        # The model's time runs from 0, which is noise, to 1.
        video_time, audio_time = (
            1 - timesteps.flatten() / 1000 for timesteps in (inputs.timesteps, sound.timesteps)
        )
        levels = [video_time, video_time.clamp(min=1 - NOISE), audio_time]
        if given_sounds:
            levels.append(torch.ones_like(video_time))
        times = torch.stack(levels, dim=1)
        time = self.embed_times(times.flatten()).unflatten(0, times.shape)

        # The text encoder's last channel marks the rows that show a picture.
        text_tags = torch.where(words[..., -1] > 0, _VIDEO_TAG, _TEXT_TAG)
        audio_tags = text_tags.new_full(audio.shape[:2], _AUDIO_TAG)
        modulation = [_VIDEO_TIME * len(_TAGS) + text_tags, _AUDIO_TIME * len(_TAGS) + audio_tags]
        positions = token_positions(inputs, text.shape[1], sound.latents.shape[2], self.patch)
        if given_sounds:  # They travel with the text, of which nothing is predicted either.
            heard = layers.audio_proj_in(torch.cat(given_sounds, dim=1)).to(text.dtype)
            text = torch.cat([text, heard], dim=1)
            clean_audio = _CLEAN_TIME * len(_TAGS) + _AUDIO_TAG
            modulation.insert(1, text_tags.new_full(heard.shape[:2], clean_audio))
        return Hidden(
            video,
            text,
            time,
            grid,
            conditions={
                "positions": current().upload(positions.float()),
                "modulation": torch.cat(modulation, dim=1),
            },
            streams={AUDIO: audio},
            appended=video.shape[1] - math.prod(grid),
            time_rows=time_rows,
        )

    def embed_times(self, times: Tensor) -> Tensor:
        """What every AdaLN layer takes, [N, time_embed_dim], from times [N] in 0..1."""
        return F.silu(self.layers.time_embedder(self.layers.time_proj(times)))

    def context(self, hidden: Hidden) -> Context:
        # diffusers repeats each angle for the second channel of its pair.
        tables = self.layers.rope(hidden.conditions["positions"])
        cos, sin = (table[:, None, : self._rotary_pairs] for table in tables)
        cos, sin = whole_head_tables(cos, sin, self.config.attention_head_dim)
        count = hidden.tokens
        modulation = hidden.conditions["modulation"].T
        return Context(
            count,
            Rotary(cos[:count], sin[:count]),
            tables={"cos": cos[count:], "sin": sin[count:], "modulation": modulation},
        )

    def head(self, hidden: Hidden, context: Context) -> Tensor | Tensors:
        """The model's velocity points to the data, and ours to the noise.

        The given pictures' predictions are dropped, so they can have the video's timestep here.
        """
        layers = self.layers
        shift, scale = layers.norm_out.linear(hidden.time).chunk(2, dim=-1)

        def modulated(states: Tensor, row: int) -> Tensor:
            return layers.norm_out.norm(states) * (1 + scale[:, row, None]) + shift[:, row, None]

        patches = -layers.proj_out(modulated(hidden.video, _VIDEO_TIME))
        video = channels_last(patches, self.config.in_channels)
        audio = -layers.audio_proj_out(modulated(hidden.streams[AUDIO], _AUDIO_TIME))
        if not audio.numel():  # The empty sum gives every rank gradients for the same weights.
            return video + audio.sum()
        return {VIDEO: video, AUDIO: audio.unflatten(1, (2, -1))}
