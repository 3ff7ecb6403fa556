"""diffusers with peft: fused AdamW, gradient checkpointing, and compiled blocks as documented.

It also gets the TF32 setting and the attention kernel that mm chooses for itself.
"""

import math

import diffusers
import peft
import torch
from accelerate import init_empty_weights
from diffusers.training_utils import cast_training_params
from torch import Tensor, nn
from torch._inductor import config as inductor

from contenders.common import Predict, Trial, Work, adamw_step, draw_weights, peer_loss, serve
from contenders.diffusers_calls import CALLS, padded
from mm import device
from mm.config.schema import TrainConfig
from mm.loading.weights import RandomWeights
from mm.weights.shards import Shard


def build(trial: Trial, variant: str) -> Work:
    model = _prepared(trial, variant)
    if trial.case == "denoise":
        return _denoising(trial, model)
    return adamw_step(trial, model.parameters(), _call(trial, model))


def gradients(trial: Trial, variant: str) -> dict[str, Tensor]:
    """Of one pass, under mm's names."""
    model = _prepared(trial, variant)
    peer_loss(trial, _call(trial, model)).backward()
    named = model.named_parameters()
    return {name.replace(".default", ""): w.grad for name, w in named if w.grad is not None}


def _call(trial: Trial, model: nn.Module) -> Predict:
    return CALLS[trial.family](trial, model, device.DTYPES[trial.precision])


def _prepared(trial: Trial, variant: str) -> nn.Module:
    here, dtype = device.select(trial.device), device.DTYPES[trial.precision]
    here.configure(TrainConfig(precision=trial.precision))
    here.choose_attention(trial.query, dtype, calls=math.inf)
    stored = dtype if trial.lora or trial.case == "denoise" else torch.float32
    model = _load(trial, stored).train(trial.case != "denoise")
    if trial.lora:
        _add_lora(trial, model)
    if trial.lora or trial.case == "recompute":
        model.enable_gradient_checkpointing()
    if trial.case == "denoise":
        model.fuse_qkv_projections()
    if "compiled" in variant:
        inductor.triton.mix_order_reduction = False  # It gives wrong gradients here too.
        for blocks in (m for m in model.children() if isinstance(m, nn.ModuleList)):
            for block in blocks:  # what compile_repeated_blocks does, where a model has it
                block.compile(fullgraph=True)
    return model


def _load(trial: Trial, dtype: torch.dtype) -> nn.Module:
    kind = getattr(diffusers, trial.kind)
    if not trial.hollow:
        return kind.from_pretrained(trial.folder / "model", torch_dtype=dtype).to(trial.device)
    with init_empty_weights(include_buffers=False):
        model = kind.from_config(trial.published)
    in_fp32 = set(model._keep_in_fp32_modules or ())
    weights = {
        name: torch.empty_like(
            weight, device=trial.device, dtype=None if in_fp32 & set(name.split(".")) else dtype
        )
        for name, weight in model.named_parameters()
    }
    model.load_state_dict(weights, strict=False, assign=True)
    draw_weights(model)
    return model.to(trial.device)


def _add_lora(trial: Trial, model: nn.Module) -> None:
    """It starts from mm's first values, so that the gradients can be compared."""
    rank, alpha = trial.lora
    settings = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=trial.lora_targets)
    with torch.device(trial.device):
        model.add_adapter(settings)
    cast_training_params(model)
    if not trial.hollow:
        factors = {
            name.replace(".default", ""): Shard.of(weight)
            for name, weight in model.named_parameters()
            if weight.requires_grad
        }
        RandomWeights(trial.config["train"]["seed"], "predictor.").read(factors)


def _denoising(trial: Trial, model: nn.Module) -> Work:
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
    pipeline = diffusers.WanPipeline(None, None, None, scheduler, model)
    pipeline.set_progress_bar_config(disable=True)
    return lambda: (
        pipeline(
            prompt_embeds=padded(trial.text, trial.text_rows),
            negative_prompt_embeds=padded(trial.negative, trial.text_rows),
            **dict(zip(("num_frames", "height", "width"), trial.shape, strict=True)),
            num_inference_steps=trial.steps,
            guidance_scale=trial.guidance,
            generator=torch.manual_seed(0),
            output_type="latent",
        ).frames
    )


if __name__ == "__main__":
    serve(build)
