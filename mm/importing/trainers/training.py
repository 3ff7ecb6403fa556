"""The training settings that most trainers have, each under its own names."""

import re
from collections.abc import Sequence

from mm.importing.trainers.translation import Translation

_MAX_PROMPTS = 64
_SCHEDULES = {
    "constant": "constant",
    "constant_with_warmup": "constant",
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
}
# These find their own step size, so their rate means nothing to AdamW.
_ADAPTIVE = re.compile(r"prodigy|dadapt|automagic")


def set_lora(translation: Translation, rank: int | None, alpha: float | None = None) -> None:
    translation.set("lora.rank", rank)
    if alpha != rank:
        translation.set("lora.alpha", alpha)


def set_optimizer(
    translation: Translation,
    name: str | None,
    lr: float | None,
    *,
    betas: Sequence[float] | None = None,
    eps: float | None = None,
    weight_decay: float | None = None,
) -> None:
    plain = re.sub(r"[^a-z0-9]", "", (name or "adamw").rpartition(".")[2].lower())
    if _ADAPTIVE.search(plain):
        translation.leave_out(
            f"The optimizer {name} and its settings. mm uses AdamW at its default train.lr."
        )
        return
    translation.set("train.lr", lr)
    if "muon" in plain:
        translation.set("train.optimizer", "muon")
    elif not re.fullmatch(r"(paged)?adamw?(8bit|32bit)?(kahan|optimi|fused|torch)?", plain):
        translation.leave_out(f"The optimizer {name}. mm uses AdamW, at the same learning rate.")
        return
    elif "8bit" in plain:
        translation.set("train.optimizer", "adamw8bit")
    translation.set("train.betas", betas and list(betas))
    translation.set("train.eps", eps)
    translation.set("train.weight_decay", weight_decay)


def set_schedule(translation: Translation, name: str | None, warmup_steps: int = 0) -> None:
    """The warm-up is always set, since a preset has its own."""
    translation.set("train.warmup_steps", warmup_steps)
    if not (schedule := _SCHEDULES.get((name or "constant").lower())):
        translation.leave_out(f"The schedule {name}. The learning rate stays constant.")
    elif schedule != "constant":
        translation.set("train.schedule", schedule)


def set_batch(translation: Translation, size: int, accumulation: int = 1) -> None:
    """As on one card. mm splits the batch into passes by itself."""
    translation.set("train.global_batch_size", size * accumulation)


def set_length(translation: Translation, steps: int | None, epochs: float | None = None) -> None:
    """Epochs take the place of steps."""
    if epochs:
        translation.set("train.epochs", epochs)
    else:
        translation.set("train.steps", steps or None)


def set_interval(
    translation: Translation, key: str, steps: int | None, epochs: float | None = None
) -> None:
    """For a key in steps, such as `checkpoint.every`. Epochs are counted once the data is known."""
    if steps:
        translation.set(key, steps)
    elif epochs:
        translation.imported.in_epochs[key] = epochs


def set_precision(translation: Translation, name: str | None) -> None:
    """bf16 and "no" are left to mm, which chooses by the device."""
    if name and name.lower() in ("fp16", "float16"):
        translation.leave_out("Training in fp16. mm uses bf16 where the device has it.")


def set_prompts(translation: Translation, prompts: Sequence[str]) -> None:
    if prompts:
        translation.set("preview.prompts", list(prompts[:_MAX_PROMPTS]))
        translation.set("preview.batch", 0)
    if len(prompts) > _MAX_PROMPTS:
        translation.leave_out(f"The sample prompts after the first {_MAX_PROMPTS}.")
