"""One block of LTX-2: a stream of video and one of sound, which attend to each other."""

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor, nn

from mm.device import current
from mm.families.ltx2.attention import output, project, values
from mm.nn.attention import VideoAttention
from mm.nn.diffusers_transformer import DiffusersBlock
from mm.nn.features import AUDIO, VIDEO
from mm.nn.layers import Rotary
from mm.nn.modulation import add_gated, scale_and_shift
from mm.nn.states import Context

# In diffusers, a layer of the sound has the name of the video's behind this prefix.
PREFIXES = {VIDEO: "", AUDIO: "audio_"}


def modulations(table: Tensor, time: Tensor) -> Sequence[Tensor]:
    """From a table [N, D] and time states [B, rows, N, D] to N modulations [B, rows, D]."""
    return (table + time).unbind(2)


def modulated(
    stream: str, normed: Tensor, shift: Tensor, scale: Tensor, context: Context
) -> Tensor:
    return scale_and_shift(normed, shift, scale, _rows(stream, context)).to(normed.dtype)


def _rows(stream: str, context: Context) -> Tensor | None:
    """All tokens of the sound have one timestep."""
    return context.modulation_rows() if stream == VIDEO else None


class Ltx2Block(DiffusersBlock):
    """diffusers' `forward` is not used. It needs the modulations of all tokens in one tensor, and
    runs the layers of sound for a silent clip too.

    `Ltx2.embed` describes the time states and the conditions.
    """

    tensor_parallel_plan: ClassVar = {
        "*attn*.to_[qkv]": "column",
        "*attn*.to_gate_logits": "column",
        "*attn*.norm_[qk]": "wide_norm",
        "*attn*.to_out.0": "row",
        "*ff.net.0.proj": "column",
        "*ff.net.2": "row",
        "my_heads": "heads",
    }
    streams = (AUDIO,)
    takes_any_time_rows = True

    def prepare(self) -> None:
        self.video_attention = VideoAttention()
        self.my_heads = nn.Identity()

    def forward(
        self, video: Tensor, text: Tensor, time: Tensor, context: Context, audio: Tensor | None
    ) -> tuple[Tensor, None, Tensor | None]:
        assert context.rotary is not None
        video = self._attend_within(VIDEO, video, time, context.rotary, context)
        video = self._attend_to_text(VIDEO, video, text, time, context)
        if audio is not None:
            audio_time = context.conditions["audio_time"]
            audio_text = context.conditions["audio_text"]
            rotary = Rotary(context.tables["cos"], context.tables["sin"])
            audio = self._attend_within(AUDIO, audio, audio_time, rotary, context)
            audio = self._attend_to_text(AUDIO, audio, audio_text, audio_time, context)
            if not context.isolated:
                video, audio = self._attend_across(video, audio, time, context)
            audio = self._feed_forward(AUDIO, audio, audio_time, context)
        return self._feed_forward(VIDEO, video, time, context), None, audio

    def _layer(self, stream: str, name: str) -> Any:
        return getattr(self, PREFIXES[stream] + name)

    def _my_rotary(self, cos: Tensor, sin: Tensor) -> Rotary:
        return Rotary(self.my_heads(cos), self.my_heads(sin))

    def _modulated(
        self, stream: str, states: Tensor, first: int, time: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        """Applies the shift and the scale at `first`, and also returns the gate after them."""
        table = self._layer(stream, "scale_shift_table")[first : first + 3]
        shift, scale, gate = modulations(table, time[:, :, first : first + 3])
        return modulated(stream, states, shift, scale, context), gate

    def _attend_within(
        self, stream: str, states: Tensor, time: Tensor, rotary: Rotary, context: Context
    ) -> Tensor:
        normed = self._layer(stream, "norm1")(states)
        normed, gate = self._modulated(stream, normed, 0, time, context)
        layer = self._layer(stream, "attn1")
        if context.perturbed:  # Each token keeps its own value.
            attended = values(layer, normed)
        else:
            rotary = self._my_rotary(*rotary)
            qkv = project(layer, normed, normed, rotary, rotary)
            if stream == VIDEO:
                attended = self.video_attention(qkv, context)
            else:
                attended = current().attention(*qkv)
        return add_gated(states, output(layer, normed, attended), gate, _rows(stream, context))

    def _attend_to_text(
        self, stream: str, states: Tensor, text: Tensor, time: Tensor, context: Context
    ) -> Tensor:
        """From LTX-2.3 on, both the text and the tokens are modulated here."""
        if self.cross_attn_adaln:
            table = self._layer(stream, "prompt_scale_shift_table")
            shift, scale = modulations(table, context.conditions[f"{stream}_prompt"])
            text = scale_and_shift(text, shift, scale).to(text.dtype)
        layer = self._layer(stream, "attn2")
        normed = self._layer(stream, "norm2")(states)
        gate = None
        if getattr(self, f"{stream}_cross_attn_adaln"):
            normed, gate = self._modulated(stream, normed, 6, time, context)
        update = output(layer, normed, current().attention(*project(layer, normed, text)))
        if gate is None:
            return states + update
        return add_gated(states, update, gate, _rows(stream, context))

    def _attend_across(
        self, video: Tensor, audio: Tensor, time: Tensor, context: Context
    ) -> tuple[Tensor, Tensor]:
        """Each stream reads the other as it was before. Their positions are times in seconds."""
        layers: Any = self
        video_queries, video_keys, video_gate = self._for_crossing(
            VIDEO, layers.audio_to_video_norm(video), time, context
        )
        audio_keys, audio_queries, audio_gate = self._for_crossing(
            AUDIO, layers.video_to_audio_norm(audio), context.conditions["audio_time"], context
        )
        video_at, audio_at = (
            self._my_rotary(tables["cross_cos"], tables["cross_sin"])
            for tables in (context.token_tables, context.tables)
        )
        a2v, v2a = layers.audio_to_video_attn, layers.video_to_audio_attn
        q, k, v = project(a2v, video_queries, audio_keys, video_at, audio_at)
        heard = output(a2v, video_queries, current().attention(q, k, v))
        q, k, v = project(v2a, audio_queries, video_keys, audio_at, video_at)
        seen = output(v2a, audio_queries, self.video_attention.from_stream(q, k, v, context))
        return add_gated(video, heard, video_gate), add_gated(audio, seen, audio_gate)

    def _for_crossing(
        self, stream: str, normed: Tensor, time: Tensor, context: Context
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The states as audio-to-video and as video-to-audio attention take them, and the gate."""
        table = getattr(self, f"{stream}_a2v_cross_attn_scale_shift_table")
        a2v_scale, a2v_shift, v2a_scale, v2a_shift = modulations(table[:4], time[:, :, -4:])
        return (
            modulated(stream, normed, a2v_shift, a2v_scale, context),
            modulated(stream, normed, v2a_shift, v2a_scale, context),
            table[4] + context.conditions[f"{stream}_gate"][:, 0],
        )

    def _feed_forward(self, stream: str, states: Tensor, time: Tensor, context: Context) -> Tensor:
        normed = self._layer(stream, "norm3")(states)
        normed, gate = self._modulated(stream, normed, 3, time, context)
        return add_gated(states, self._layer(stream, "ff")(normed), gate, _rows(stream, context))
