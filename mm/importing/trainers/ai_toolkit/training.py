"""The `train` section: the optimizer, its schedule and the noise levels."""

import math
from statistics import NormalDist

from mm.importing.trainers import training
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation

# The shift of `timestep_type: shift`, by the start of the model's name.
_SHIFTS = {"wan21": 3.0, "wan22": 5.0, "minimax_h3": 12.0}
_LEVELS = 1000
# These change the speed or the memory, which mm chooses by itself, or belong to another key.
_WITHOUT_EFFECT = (
    *("gradient_checkpointing", "xformers", "sdp", "attention_backend", "unload_text_encoder"),
    *("cache_text_embeddings", "skip_first_sample", "force_first_sample", "noise_scheduler"),
    *("bypass_guidance_embedding", "text_encoder_lr", "single_item_batching", "reg_weight"),
    *("diff_output_preservation_multiplier", "diff_output_preservation_class", "max_loss_debug"),
    *("blank_prompt_preservation_multiplier", "differential_guidance_scale"),
    *("inverted_mask_prior_multiplier", "audio_loss_multiplier"),
)
_DEFAULTS: dict[str, str | float] = {
    "loss_type": "mse",
    "loss_target": "noise",
    "content_or_style": "balanced",
    "num_train_timesteps": _LEVELS,
    "noise_multiplier": 1.0,
    "guidance_loss_schedule": "constant",
}
_NOISE_KEYS = (
    *("timestep_type", "linear_timesteps", "linear_timesteps2", "min_denoising_steps"),
    *("max_denoising_steps", "do_guidance_loss", "guidance_loss_target", "switch_boundary_every"),
)


def passes_in_step(train: Table) -> int:
    """With this older key, ai-toolkit counts each pass as a step."""
    return max(1, train.get("gradient_accumulation_steps", int, 1))


def in_steps(count: int, train: Table) -> int:
    return math.ceil(count / passes_in_step(train))


def read_training(translation: Translation, train: Table, model: Table, arch: str | None) -> None:
    """`arch` is None for a model that is not ours."""
    train.ignore(*_WITHOUT_EFFECT, *_NOISE_KEYS)
    for key, default in _DEFAULTS.items():
        train.ignore_default(key, default)
    if not train.get("train_unet", bool, True):
        translation.leave_out("train_unet is off, but mm trains nothing other than the model.")
    if train.get("train_text_encoder", bool):
        translation.leave_out("train_text_encoder: mm's text encoders stay frozen.")
    if train.get("gradient_accumulation_steps", int) == -1:
        translation.leave_out("Accumulating a whole epoch. Set train.global_batch_size for that.")
    training.set_length(translation, in_steps(train.get("steps", int, 1000), train))
    accumulation = train.get("gradient_accumulation", int, 1) * passes_in_step(train)
    training.set_batch(translation, train.get("batch_size", int, 1), accumulation)
    training.set_precision(translation, train.get("dtype", str))
    translation.set("train.max_grad_norm", train.get("max_grad_norm", float))
    _read_optimizer(translation, train)
    ema = train.table("ema_config")
    ema.ignore_default("param_multiplier", 1.0)
    decay = ema.get("ema_decay", float, 0.999)
    if ema.get("use_ema", bool):
        translation.set("ema.decay", decay)
        translation.advise("ai-toolkit saves the averaged weights. For those, use mm export --ema.")
    if arch in ("sd1", "sd15"):
        translation.set("diffusion.snr_gamma", train.get("min_snr_gamma", float) or None)
    elif arch:
        _read_noise(translation, train, arch)
        _read_guidance(translation, train, model, arch)


def _read_optimizer(translation: Translation, train: Table) -> None:
    name = train.get("optimizer", str, "adamw").lower()
    name = {"adam8": "adam8bit", "adamw8": "adamw8bit"}.get(name, name)
    options = train.table("optimizer_params")
    lr = train.get("unet_lr", float, train.get("lr", float, 1e-6))
    training.set_optimizer(
        translation,
        name,
        lr,
        betas=options.get("betas", tuple[float, float]),
        eps=1e-6,
        weight_decay=options.get("weight_decay", float, 0.01 if "adamw" in name else 0.0),
    )
    schedule = train.get("lr_scheduler", str, "constant")
    shape = train.table("lr_scheduler_params")
    shape.ignore("total_iters")  # ai-toolkit overwrites it with the steps.
    training.set_torch_schedule(translation, schedule, shape, factors=(1 / 3, 1.0))
    if schedule == "constant_with_warmup":
        warmup = shape.get("num_warmup_steps", int, 1000)
        translation.set("train.warmup_steps", in_steps(warmup, train))


def _read_noise(translation: Translation, train: Table, arch: str) -> None:
    kind = train.get("timestep_type", str, "sigmoid")
    if train.get("linear_timesteps", bool) or train.get("linear_timesteps2", bool):
        kind = "linear"
        translation.set("diffusion.weighting", "bell")
        if train.get("linear_timesteps2", bool):
            translation.leave_out("linear_timesteps2's half bell of weights. mm's bell is whole.")
    shift = 1.0
    if kind.endswith("shift"):
        shift = next((value for name, value in _SHIFTS.items() if arch.startswith(name)), 0.0)
    elif kind == "weighted":
        translation.leave_out(
            "The loss weights of timestep_type weighted. The noise levels are uniform as there, "
            "and all count alike."
        )
    elif kind not in ("sigmoid", "linear"):
        shift = 0.0
    if not shift:
        translation.leave_out(f"timestep_type {kind[:20]}. The noise levels are the preset's.")
        return
    training.set_noise(translation, "logit_normal" if kind == "sigmoid" else "uniform", shift)
    if arch.startswith("wan22_14b"):
        both = "predictor.expert" not in translation.imported.settings
        if both and train.get("switch_boundary_every", int, 1) != 1:
            translation.leave_out("switch_boundary_every: mm's experts take turns at every step.")
        return  # Each expert's own range takes the place of the next two keys.

    def level(place: int) -> float:
        """The place counts from the highest noise, in the sorted list of noise levels."""
        value = 1 - place / (_LEVELS - 1)
        if not 0 < value < 1:
            return min(max(value, 0.0), 1.0)
        if kind == "sigmoid":
            value = 1 / (1 + math.exp(-NormalDist().inv_cdf(value)))
        return round(shift * value / (1 + (shift - 1) * value), 3)

    low = level(train.get("max_denoising_steps", int, _LEVELS))
    high = level(train.get("min_denoising_steps", int, 0))
    training.set_noise_range(translation, (low, high))


def _read_guidance(translation: Translation, train: Table, model: Table, arch: str) -> None:
    if train.get("do_guidance_loss", bool):
        scale = train.get("guidance_loss_target", float | tuple[float, float], 3.0)
        if isinstance(scale, tuple):
            translation.leave_out("The range of guidance_loss_target. mm uses its middle.")
            scale = sum(scale) / 2
        translation.set("diffusion.distilled_guidance", scale)
    elif (
        arch.startswith("minimax_h3") and "lora.training_adapters" in translation.imported.settings
    ):
        translation.set("diffusion.distilled_guidance", 1)  # The adapter takes its place.
    elif arch.startswith("minimax_h3") and "assistant_lora_path" not in model:
        translation.set("diffusion.distilled_guidance", 1)
        translation.advise(
            "Without do_guidance_loss, training wears down H3's built-in guidance. To keep it, "
            "remove diffusion.distilled_guidance."
        )
