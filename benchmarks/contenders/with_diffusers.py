"""diffusers with peft: fused AdamW, gradient checkpointing, and compiled blocks as documented.

It also gets the TF32 setting and the attention kernel that mm chooses for itself.
"""

import diffusers
import peft
import torch
import torch.nn.functional as F
from diffusers.training_utils import cast_training_params
from einops import rearrange
from torch import Tensor, nn

from contenders.common import Trial, Work, adamw_step, serve
from mm import device
from mm.config.schema import TrainConfig


def build(trial: Trial, variant: str) -> Work:
    here, dtype = device.select(trial.device), device.DTYPES[trial.precision]
    here.configure(TrainConfig(precision=trial.precision))
    here.choose_attention(trial.query, dtype)
    stored = dtype if trial.lora or trial.case == "denoise" else torch.float32
    model = getattr(diffusers, trial.kind).from_pretrained(
        trial.folder / "model", torch_dtype=stored
    )
    model.to(trial.device).train(trial.case != "denoise")
    if trial.lora:
        model.add_adapter(peft.LoraConfig(r=16, lora_alpha=16, target_modules=trial.lora_targets))
        cast_training_params(model)
    if trial.lora or trial.case == "recompute":
        model.enable_gradient_checkpointing()
    if trial.case == "denoise":
        model.fuse_qkv_projections()
    if "compiled" in variant:
        for blocks in (m for m in model.children() if isinstance(m, nn.ModuleList)):
            for block in blocks:  # what compile_repeated_blocks does, where a model has it
                block.compile(fullgraph=True)
    if trial.case == "denoise":
        return _denoising(trial, model)
    return adamw_step(trial, model.parameters(), _call(trial, model, dtype))


def _padded(text: Tensor, rows: int) -> Tensor:
    return F.pad(text, (0, 0, 0, rows - len(text)))[None]


def _call(trial: Trial, model: nn.Module, dtype: torch.dtype) -> Work:
    """With the text padded as the family's pipeline pads it."""
    latents = trial.noisy.to(dtype)
    time = trial.timestep
    text = _padded(trial.text, trial.text_rows)
    mask = (torch.arange(trial.text_rows, device=trial.device) < len(trial.text))[None].float()
    _, _, t, h, w = latents.shape
    if trial.family == "wan":
        return lambda: model(latents, time, text).sample
    if trial.family == "hunyuan":
        guidance = torch.full_like(time, 1000)
        return lambda: model(latents, time, text, mask, trial.pooled, guidance).sample
    if trial.family == "ltx":
        tokens, scale = rearrange(latents, "b c t h w -> b (t h w) c"), (8 / 25, 32, 32)
        return lambda: model(tokens, text, time, mask, t, h, w, scale).sample.mT.unflatten(
            2, (t, h, w)
        )
    pipeline = diffusers.CogVideoXPipeline(None, None, None, model, None)
    rotary = pipeline._prepare_rotary_positional_embeddings(8 * h, 8 * w, t, trial.device)
    return lambda: model(latents.transpose(1, 2), text, time, image_rotary_emb=rotary)[0].transpose(
        1, 2
    )


def _denoising(trial: Trial, model: nn.Module) -> Work:
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipeline = diffusers.WanPipeline(None, None, None, scheduler, model)
    pipeline.set_progress_bar_config(disable=True)
    return lambda: (
        pipeline(
            prompt_embeds=_padded(trial.text, trial.text_rows),
            negative_prompt_embeds=_padded(trial.negative, trial.text_rows),
            **dict(zip(("num_frames", "height", "width"), trial.shape, strict=True)),
            num_inference_steps=trial.steps,
            guidance_scale=trial.guidance,
            generator=torch.manual_seed(0),
            output_type="latent",
        ).frames
    )


if __name__ == "__main__":
    serve(build)
