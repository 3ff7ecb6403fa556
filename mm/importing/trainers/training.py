"""The training settings that most trainers have, each under its own names."""

import re
from collections.abc import Sequence

from mm.common.names import composed
from mm.importing.trainers.paths import as_written
from mm.importing.trainers.table import Table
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


def set_lokr(translation: Translation, factor: int | None, is_whole: bool) -> None:
    """`is_whole` says whether the second factor is never split into two of a low rank."""
    translation.set("lora.type", "lokr")
    if factor and factor > 0:
        translation.set("lora.lokr_factor", factor)
    if not is_whole:
        translation.leave_out("The LoKr's rank and alpha. mm trains its second factor whole.")


def set_no_lora(translation: Translation) -> None:
    """The TOML trainers keep every checkpoint, as mm does only for a LoRA."""
    translation.set("checkpoint.keep", 0)
    translation.advise("The config has no LoRA, so all weights train. For one, add lora.rank=16.")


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


def set_torch_schedule(
    translation: Translation, name: str, options: Table, factors: tuple[float, float]
) -> None:
    """For the schedulers of `torch.optim`. `factors` are the trainer's own for `LinearLR`."""
    lr = translation.imported.settings.get("train.lr")
    if lr and name == "linear":
        start = options.get("start_factor", float, factors[0])
        end = options.get("end_factor", float, factors[1])
        if start < end:
            name = "linear, which here rises to the end"
        else:
            translation.set("train.lr", float(f"{lr * start:.6g}"))
            translation.set("train.min_lr", float(f"{lr * end:.6g}"))
    elif lr and name == "cosine":
        translation.set("train.min_lr", options.get("eta_min", float))
    elif name == "polynomial" and options.get("power", float, 1.0) == 1:
        name = "linear"
    set_schedule(translation, name)


def set_quantization(translation: Translation, part: str, name: str) -> None:
    """The format of ours that is nearest to one such as `qfloat8`, `uint4` or `int8-quanto`."""
    if re.search(r"(float|fp)8", name):
        ours = "fp8"
    elif re.search(r"[5-8]", name):
        ours = "int8"
    else:
        ours = "nf4"
    translation.set(f"{part}.quantize", ours)
    if not re.search(r"(float|fp|int)8|nf4", name):
        translation.leave_out(f"The format {name[:20]} of the {part}. mm's nearest is {ours}.")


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


def set_noise(translation: Translation, method: str, shift: float, spread: float = 1.0) -> None:
    """Only for a flow model: `uniform` or `logit_normal`, and then shifted."""
    translation.set("diffusion.timesteps", method)
    translation.set("diffusion.shift", shift)
    if method == "logit_normal" and spread != 1:
        translation.set("diffusion.logit_std", spread)


def set_noise_range(translation: Translation, span: tuple[float, float]) -> None:
    if span != (0, 1):
        translation.set("diffusion.noise_range", list(span))


def set_run_name(translation: Translation, name: str | None, folder: str | None) -> None:
    """The other trainer's folder stays its own. The run takes its name, or else the folder's."""
    name = composed(name or as_written(folder or "").name)
    if name := re.sub(r"[^\w.\-]+", "-", name)[:60].strip(".-"):
        translation.set("train.output_dir", f"runs/{name}")


def leave_to_device(translation: Translation, table: Table, *keys: str) -> None:
    """Settings for memory and speed, which do not change what is learned."""
    unused = set(table.unused())
    if given := [key for key in keys if table.key(key) in unused]:
        translation.leave_out(f"{', '.join(given)}: mm chooses these to fit the device.")
    table.ignore(*keys)


def name_dataset_file(translation: Translation, table: Table, key: str) -> None:
    """Have the dataset config that `key` names read, unless the user gave one."""
    if translation.has_dataset_file:
        table.ignore(key)
    elif (path := translation.path(table, key)) and path.is_file():
        translation.dataset_files.append(path)
    elif path:
        translation.leave_out(
            f"The data, since {path.name} was not found. Give it to mm import as a second FILE."
        )
