"""How a trainer calls each of diffusers' models on a trial's noised sample.

Each function prepares what a trainer could keep from step to step, and returns the forward pass.
That gives the video's prediction, and then any sound's, in the shapes of their latents.
"""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import diffusers
import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor
from torch.overrides import TorchFunctionMode

from contenders.common import Predict, Trial


def padded(text: Tensor, rows: int) -> Tensor:
    return F.pad(text, (0, 0, 0, rows - len(text)))[None]


def _text_and_mask(trial: Trial) -> tuple[Tensor, Tensor]:
    """Padded as the family's pipeline pads it."""
    mask = torch.arange(trial.text_rows, device=trial.device) < len(trial.text)
    return padded(trial.text, trial.text_rows), mask[None].float()


def _wan(trial: Trial, model: Any, dtype: torch.dtype) -> Predict:
    latents, text = trial.noisy.to(dtype), padded(trial.text, trial.text_rows)
    return lambda: [model(latents, trial.timestep, text).sample]


def _vace(trial: Trial, model: Any, dtype: torch.dtype) -> Predict:
    latents, text = trial.noisy.to(dtype), padded(trial.text, trial.text_rows)
    given = trial.context[None].to(dtype)
    return lambda: [model(latents, trial.timestep, text, control_hidden_states=given).sample]


def _hunyuan(trial: Trial, model: Any, dtype: torch.dtype) -> Predict:
    latents, time = trial.noisy.to(dtype), trial.timestep
    rest = (*_text_and_mask(trial), trial.second_text, torch.full_like(time, 1000))
    return lambda: [model(latents, time, *rest).sample]


def _hunyuan15(trial: Trial, model: Any, dtype: torch.dtype) -> Predict:
    """Without the pipeline's 1,900 rows of padding, which a single sample does not need."""
    channels = trial.noisy.shape[1]
    latents = F.pad(trial.noisy, (0, 0, 0, 0, 0, 0, 0, channels + 1)).to(dtype)
    caption, quotes = trial.text[None].to(dtype), trial.second_text[None].to(dtype)
    named = {
        "encoder_hidden_states": caption,
        "encoder_attention_mask": caption.new_ones(caption.shape[:2]),
        "encoder_hidden_states_2": quotes,
        "encoder_attention_mask_2": quotes.new_ones(quotes.shape[:2]),
        "image_embeds": caption.new_zeros(1, 1, model.config.image_embed_dim),
    }

    def predict() -> list[Tensor]:
        with _AllRowsVisible() if trial.hollow else nullcontext():
            return [model(latents, trial.timestep, **named).sample]

    return predict


class _AllRowsVisible(TorchFunctionMode):
    """HunyuanVideo 1.5 sorts its text by masks, of which the null driver finds nothing set.

    Here a mask selects every row and its inverse none, and each waits for the card as it would.
    """

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is Tensor.__invert__:
            return args[0][:0]
        if function is Tensor.__getitem__ and getattr(args[1], "dtype", None) == torch.bool:
            args[1].new_ones(1).nonzero()
            return args[0][: len(args[1])]
        return function(*args, **(kwargs or {}))


def _ltx(trial: Trial, model: Any, dtype: torch.dtype) -> Predict:
    tokens, grid = trial.noisy.to(dtype).flatten(2).mT, trial.noisy.shape[2:]
    text, mask = _text_and_mask(trial)
    arguments = (tokens, text, trial.timestep, mask, *grid, (8 / 25, 32, 32))
    return lambda: [model(*arguments).sample.mT.unflatten(2, grid)]


def _ltx2(trial: Trial, model: Any, dtype: torch.dtype) -> Predict:
    """With a timestep for each token, as its pipeline and its authors' trainer have for a first
    frame. The text needs no mask, since the connectors leave no padding."""
    grid, channels = trial.noisy.shape[2:], trial.noisy_audio.shape[1]
    tokens = trial.noisy.to(dtype).flatten(2).mT.contiguous()
    sound = rearrange(trial.noisy_audio.to(dtype), "b c l m -> b l (c m)")
    widths = [model.config.cross_attention_dim, model.config.audio_cross_attention_dim]
    texts = [part.contiguous() for part in trial.text[None].to(dtype).split(widths, dim=2)]
    level = trial.timestep.amax(1)
    named = {
        "timestep": trial.timestep.repeat_interleave(grid[1] * grid[2], dim=1),
        "audio_timestep": trial.audio_timestep,
        "sigma": level,
        "audio_sigma": trial.audio_timestep,
        "video_coords": model.rope.prepare_video_coords(1, *grid, trial.device, trial.fps),
        "audio_coords": model.audio_rope.prepare_audio_coords(1, sound.shape[1], trial.device),
    }
    # Its authors gate each stream by the other's one level. diffusers would embed every token's.
    model.av_cross_attn_video_a2v_gate.register_forward_pre_hook(lambda *_: trial.audio_timestep)
    model.av_cross_attn_audio_v2a_gate.register_forward_pre_hook(lambda *_: level)

    def predict() -> list[Tensor]:
        video, audio = model(tokens, sound, *texts, **named, return_dict=False)
        return [video.mT.unflatten(2, grid), rearrange(audio, "b l (c m) -> b c l m", c=channels)]

    return predict


def _h3(trial: Trial, model: Any, dtype: torch.dtype) -> Predict:
    """Its time and its velocity run the other way."""
    from diffusers.modular_pipelines.minimax_h3 import before_denoise as steps

    patch, (frames, height, width) = model.config.patch_size, trial.noisy.shape[2:]
    words, sounds = len(trial.text), trial.noisy_audio.shape[2]
    positions, tags, *rows, given, _ = steps.MiniMaxH3PrepareLayoutStep.build_packed_sequence(
        torch.ones(words, dtype=torch.long), frames, height, width, sounds, patch, 2, 2, 0, ()
    )
    # The null driver reads every value as zero, which would leave only one distinct time.
    levels = (600, 300) if trial.hollow else (trial.timestep, trial.audio_timestep)
    time, sound_time = (1 - float(level) / 1000 for level in levels)
    times = steps.MiniMaxH3SetTimestepsStep.build_row_timesteps(
        *rows[:2], given, 0, words, time, sound_time, time, 1.0
    )
    layout = [tensor.to(trial.device) for tensor in (*times, tags, positions, *rows)]
    patches = steps.patchify_video_latents(trial.noisy, patch)[None]
    sound, text = trial.noisy_audio.flatten(1, 2), trial.text[None, :, :-1].to(dtype)
    sizes = {"t": frames, "h": height // patch[1], "y": patch[1], "x": patch[2]}

    def predict() -> list[Tensor]:
        video, audio = model(patches, sound, text, *layout, return_dict=False)
        video = rearrange(video, "b (t h w) (c y x) -> b c t (h y) (w x)", **sizes)
        return [-video, -audio.unflatten(1, (2, -1))]

    return predict


def _cogvideox(trial: Trial, model: Any, dtype: torch.dtype) -> Predict:
    latents, (t, h, w) = trial.noisy.to(dtype).transpose(1, 2), trial.noisy.shape[2:]
    pipeline = diffusers.CogVideoXPipeline(None, None, None, model, None)
    rotary = pipeline._prepare_rotary_positional_embeddings(8 * h, 8 * w, t, trial.device)
    arguments = (latents, trial.text[None], trial.timestep)
    return lambda: [model(*arguments, image_rotary_emb=rotary).sample.transpose(1, 2)]


CALLS: dict[str, Callable[[Trial, Any, torch.dtype], Predict]] = {
    "wan": _wan,
    "vace": _vace,
    "hunyuan": _hunyuan,
    "hunyuan15": _hunyuan15,
    "ltx": _ltx,
    "ltx2": _ltx2,
    "h3": _h3,
    "cogvideox": _cogvideox,
}
