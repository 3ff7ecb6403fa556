"""LTX-2's predictor, over diffusers' modules.

The timesteps are the authors'. Where the streams attend to each other, a token is scaled and
shifted by its own timestep, and gated by the other stream's. diffusers uses one timestep for both.
"""

import logging
import math
from functools import cache
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from mm.common.errors import UserError
from mm.conditioning.clean_frames import KEPT
from mm.device import current
from mm.device.cpu import HOST
from mm.device.doubles import doubles_on_host
from mm.families.ltx2.attention import by_token
from mm.families.ltx2.block import PREFIXES, Ltx2Block, modulated, modulations
from mm.nn.diffusers_transformer import DiffusersTransformer
from mm.nn.features import AUDIO, VIDEO, Tensors, by_name
from mm.nn.states import Context, Hidden, Inputs, Stream
from mm.nn.wrapping import wrap_forward

log = logging.getLogger(__name__)

IN_CONTEXT = ("last_frame", "control", "reference")  # in the order that they follow the video
DENOISED = "denoised"  # a prediction when sampling: all video tokens, given ones too, without noise


class Ltx2(DiffusersTransformer):
    block_class: ClassVar = Ltx2Block
    head_names: ClassVar = (
        *("scale_shift_table", "proj_out"),
        *("audio_scale_shift_table", "audio_proj_out"),
    )

    def __init__(self, config: Any, model: Any) -> None:
        super().__init__(config, model)
        self._timestep_scale = model.config.timestep_scale_multiplier
        self._gate_scale = model.config.cross_attn_timestep_scale_multiplier / self._timestep_scale
        for name in ("rope", "audio_rope", "cross_attn_rope", "cross_attn_audio_rope"):
            wrap_forward(getattr(model, name), doubles_on_host)

    def embed(self, inputs: Inputs) -> Hidden:
        """A silent clip has no stream of sound, so none of those layers run.

        The time states are [B, rows, N, D]. They hold the 6 or 9 modulations of a block and, with
        sound, 4 more for the attention between the streams. The sound's are among the conditions,
        with its text. So are each stream's `_prompt`, `_gate` and `_head` modulations.
        """
        layers, config = self.layers, self.config
        self._check(inputs)
        text, audio_text = inputs.text[0].states.split(config.text_widths, dim=2)
        given = {name: inputs.conditions[name] for name in IN_CONTEXT if name in inputs.conditions}
        tokens = torch.cat([x.flatten(2).mT for x in (inputs.latents, *given.values())], dim=1)
        frames, rows, columns = inputs.latents.shape[2:]
        appended = tokens.shape[1] - frames * rows * columns
        geometry = {"fps": inputs.fps} | {name: tuple(x.shape[2:]) for name, x in given.items()}

        video = layers.proj_in(tokens)
        if config.marks_first_frame and config.use_keyframes_abs_pos_embedding:
            first = torch.arange(video.shape[1], device=video.device) < rows * columns
            video = video + first[:, None] * layers.keyframes_abs_pos_embedding.to(video.dtype)
        timesteps, time_rows = _distinct_timesteps(inputs, appended)
        time, conditions = self._embed_time(VIDEO, timesteps, inputs)
        streams = {}
        if sound := inputs.streams.get(AUDIO):
            streams[AUDIO] = layers.audio_proj_in(rearrange(sound.latents, "b c l m -> b l (c m)"))
            geometry[AUDIO] = tuple(sound.latents.shape[1:])
            audio_time, audio_conditions = self._embed_time(AUDIO, _level(sound), inputs)
            conditions |= audio_conditions
            conditions["audio_time"] = audio_time
            conditions["audio_text"] = self._embed_text(AUDIO, audio_text, video.dtype)
        if inputs.guidance is not None:
            conditions["noised"] = tokens
            conditions["sigma"] = timesteps.amax(1)[:, None, None] / self._timestep_scale
        return Hidden(
            video,
            self._embed_text(VIDEO, text, video.dtype),
            time,
            (frames, rows, columns),
            conditions=conditions,
            latent_stride=inputs.latent_stride,
            streams=streams,
            appended=appended,
            time_rows=time_rows,
            geometry=geometry,
        )

    def _check(self, inputs: Inputs) -> None:
        config = self.config
        if (width := inputs.text[0].states.shape[2]) != config.text_width:
            raise UserError(
                f"The connectors give states {width} wide, and this predictor takes "
                f"{config.text_width}. Take text_encoder.from_pretrained from its own version."
            )
        if (block := max(inputs.perturbation.blocks, default=0)) >= config.num_layers:
            _warn_of_absent_block(block, config.num_layers)

    def _layer(self, stream: str, name: str) -> Any:
        return getattr(self, PREFIXES[stream] + name, None)

    def _embed_text(self, stream: str, text: Tensor, dtype: torch.dtype) -> Tensor:
        """From LTX-2.3 on, the connectors project it."""
        projection = self._layer(stream, "caption_projection")
        return text.to(dtype).contiguous() if projection is None else projection(text.float())

    def _embed_time(
        self, stream: str, timesteps: Tensor, inputs: Inputs
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """A stream's time states and conditions, from its distinct timesteps [B, rows]."""
        levels = {name: _level(noised) for name, noised in inputs.all_streams.items()}
        time, embedded = _modulations(self._layer(stream, "time_embed"), timesteps)
        conditions = {f"{stream}_head": embedded}
        if (layer := self._layer(stream, "prompt_adaln")) is not None:
            conditions[f"{stream}_prompt"] = _modulations(layer, levels[stream])[0]
        else:  # The blocks' own tables, if they have any, are all that modulates the text.
            conditions[f"{stream}_prompt"] = time.new_zeros(1, 1, 1, 1)
        if AUDIO in levels and not inputs.perturbation.isolated:
            layer = getattr(self, f"av_cross_attn_{stream}_scale_shift")
            time = torch.cat([time, _modulations(layer, timesteps)[0]], dim=2)
            other, direction = (AUDIO, "a2v") if stream == VIDEO else (VIDEO, "v2a")
            layer = getattr(self, f"av_cross_attn_{stream}_{direction}_gate")
            conditions[f"{stream}_gate"] = _modulations(layer, levels[other] * self._gate_scale)[0]
        return time, conditions

    def context(self, hidden: Hidden) -> Context:
        layers, geometry = self.layers, hidden.geometry
        dtype = hidden.video.dtype  # The authors round the tables to the states' type too.
        grids = {VIDEO: hidden.grid} | {n: geometry[n] for n in IN_CONTEXT if n in geometry}
        spans = [self._spans(name, grid, hidden) for name, grid in grids.items()]
        video_spans = current().upload(torch.cat(spans, dim=2))
        rotary = by_token(layers.rope(video_spans), self.config.num_attention_heads, dtype)
        if AUDIO not in geometry:
            return Context(hidden.tokens, rotary)
        audio_spans = layers.audio_rope.prepare_audio_coords(1, geometry[AUDIO][1], HOST)
        audio_spans = current().upload(audio_spans.contiguous())

        def named(prefix: str, tables: tuple[Tensor, Tensor]) -> dict[str, Tensor]:
            cos, sin = by_token(tables, self.config.audio_num_attention_heads, dtype)
            return {f"{prefix}cos": cos, f"{prefix}sin": sin}

        video_tables = named("cross_", layers.cross_attn_rope(video_spans[:, :1]))
        audio_tables = named("cross_", layers.cross_attn_audio_rope(audio_spans))
        audio_tables |= named("", layers.audio_rope(audio_spans))
        return Context(hidden.tokens, rotary, token_tables=video_tables, tables=audio_tables)

    def _spans(self, name: str, grid: tuple[int, ...], hidden: Hidden) -> Tensor:
        """Where each token begins and ends in seconds and pixels: [1, 3, tokens, 2] on the host."""
        config, fps = self.config, hidden.geometry["fps"]
        spans = self.layers.rope.prepare_video_coords(1, *grid, HOST, fps)
        if name == "last_frame":
            seconds, pixels = hidden.latent_stride
            stride = round(seconds * fps)
            last = (hidden.grid[0] - 1) * stride
            frame = last if config.exact_last_frame else last - stride + 1
            spans[:, 0] = torch.tensor([frame, frame + 1.0]) / fps
            spans[:, 1:] *= pixels / config.vae_scale_factors[1]
        elif name != VIDEO:
            spans[:, 1:] *= config.reference_downscale
        return spans

    def head(self, hidden: Hidden, context: Context) -> Tensors:
        def project(stream: str, states: Tensor) -> Tensor:
            table = self._layer(stream, "scale_shift_table")
            shift, scale = modulations(table, hidden.conditions[f"{stream}_head"])
            normed = self._layer(stream, "norm_out")(states)
            return self._layer(stream, "proj_out")(modulated(stream, normed, shift, scale, context))

        prediction = {VIDEO: project(VIDEO, hidden.video)}
        if AUDIO in hidden.streams:
            audio = project(AUDIO, hidden.streams[AUDIO])
            channels = hidden.geometry[AUDIO][0]
            prediction[AUDIO] = rearrange(audio, "b l (c m) -> b c l m", c=channels)
        return prediction

    def assemble(self, patches: Tensor, hidden: Hidden) -> Tensors:
        prediction = dict(by_name(super().assemble(patches, hidden)))
        if (noised := hidden.conditions.get("noised")) is not None:
            prediction[DENOISED] = noised - hidden.conditions["sigma"] * patches.float()
        return prediction


def _level(stream: Stream) -> Tensor:
    """The timestep of what is not given clean, [B, 1]."""
    return stream.timesteps.reshape(len(stream.latents), -1).amax(1, keepdim=True)


def _modulations(layer: Any, timesteps: Tensor) -> tuple[Tensor, Tensor]:
    """From [B, rows] to the modulations [B, rows, N, D] and their embedding [B, rows, 1, D]."""
    modulations, embedded = layer(timesteps.flatten(), hidden_dtype=torch.float32)
    shape = (*timesteps.shape, -1, embedded.shape[1])
    return modulations.float().view(shape), embedded.float().view(shape)


def _distinct_timesteps(inputs: Inputs, appended: int) -> tuple[Tensor, Tensor | None]:
    """The timesteps to embed, [B, rows], and each token's row if that is not its frame's.

    The tokens that a mask keeps and the appended ones are clean, and share a last row of zero.
    """
    timesteps = inputs.timesteps.reshape(len(inputs.latents), -1)
    kept = inputs.conditions.get(KEPT)
    if kept is None and not appended:
        return timesteps, None
    grid = inputs.latents.shape[2:]
    clean = timesteps.shape[1]
    tokens = torch.arange(grid.numel(), device=timesteps.device)
    rows = (tokens // math.prod(grid[1:])).clamp(max=clean - 1)
    if kept is not None:
        rows = torch.where(kept.flatten(1) > 0, clean, rows)
    return F.pad(timesteps, (0, 1)), F.pad(rows, (0, appended), value=clean)


@cache
def _warn_of_absent_block(block: int, blocks: int) -> None:
    log.warning("diffusion.stg_blocks: %d has no effect, in a model of %d blocks.", block, blocks)
