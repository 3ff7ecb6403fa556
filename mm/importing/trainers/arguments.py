"""The `--config_file` of kohya's sd-scripts and of musubi-tuner, which share most names."""

import re
from typing import Any

from pydantic import PositiveInt

from mm.common.errors import some
from mm.common.text import read_text
from mm.config.foreign import flat_arguments, parse_foreign
from mm.config.sources import MAX_BYTES
from mm.config.values import Beta
from mm.importing.trainers import adapters, training
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation

_DEVICE_KEYS = (
    *("sdpa", "flash_attn", "flash3", "sage_attn", "xformers", "split_attn", "mem_eff_attn"),
    *("gradient_checkpointing", "gradient_checkpointing_cpu_offload", "blocks_to_swap", "compile"),
    *("max_data_loader_n_workers", "persistent_data_loader_workers", "offload_inactive_dit"),
    *("cache_latents", "cache_latents_to_disk", "cache_text_encoder_outputs", "vae_cache_cpu"),
    *("cache_text_encoder_outputs_to_disk", "use_pinned_memory_for_block_swap"),
)
# kohya's GUI saves every key, and with these values they do nothing.
_DEFAULTS: dict[str, str | float] = {
    "dynamo_backend": "no",
    "loss_type": "l2",
    "lr_scheduler_num_cycles": 1,
    "lr_scheduler_power": 1.0,
    "max_timestep": 1000,
    "max_token_length": 75,
    "clip_skip": 1,
    "prior_loss_weight": 1.0,
    "save_model_as": "safetensors",
}
# These belong to another key, which is listed if it is on, or change nothing that is learned.
_WITHOUT_EFFECT = (
    *("huber_c", "huber_scale", "huber_schedule", "multires_noise_discount", "noise_offset_type"),
    *("logging_dir", "save_precision", "save_state", "sample_sampler", "bucket_reso_steps"),
)
PATTERNS = ("exclude_patterns", "include_patterns")  # among `network_args`
_WHOLE_LOKR_RANK = 4096  # A rank that no factor is large enough for asks for a whole one.
_NUMBER = re.compile(r"\d*\.?\d+(?:e[-+]?\d{1,2})?", re.IGNORECASE)
_PROMPT_OPTIONS = {"s": "sample_steps", "d": "seed", "l": "cfg_scale", "n": "negative_prompt"}


def read_arguments(translation: Translation, file: Table) -> Table:
    """Read what both trainers have, and return the arguments without their headings."""
    file.ignore_all()
    table = translation.track(Table(flat_arguments(dict(file.values)), file.file))
    translation.arguments = table
    table.ignore(*_WITHOUT_EFFECT)
    for key, default in _DEFAULTS.items():
        table.ignore_default(key, default)
    translation.accumulation = table.get("gradient_accumulation_steps", PositiveInt, 1)
    training.set_batch(translation, table.get("train_batch_size", int, 1), translation.accumulation)
    _network(translation, table)
    strengths = table.get("base_weights_multiplier", list[float] | float, [])
    strengths = strengths if isinstance(strengths, list) else [strengths]
    adapters.set_merged_adapters(translation, table, "base_weights", strengths)
    _optimizer(translation, table)
    _length(translation, table)
    _previews(translation, table)
    translation.set("train.seed", table.get("seed", int))
    translation.set("train.max_grad_norm", table.get("max_grad_norm", float))
    training.set_precision(translation, table.get("mixed_precision", str))
    training.set_run_name(translation, table.get("output_name", str), table.get("output_dir", str))
    training.leave_to_device(translation, table, *_DEVICE_KEYS)
    if table.get("log_with", str) in ("wandb", "all"):
        translation.set("logging.wandb_project", table.get("log_tracker_name", str, "mm"))
    training.name_dataset_file(translation, table, "dataset_config")
    return table


def network_arguments(table: Table) -> dict[str, str]:
    given = table.get("network_args", list[str] | str, [])
    items = (item.partition("=") for item in (given.split() if isinstance(given, str) else given))
    return {name.strip(): value.strip() for name, _, value in items}


def reads_patterns(table: Table) -> bool:
    """Only for Wan are musubi-tuner's layer names known to be those that its files have."""
    return table.get("network_module", str, "").endswith("lora_wan")


def _network(translation: Translation, table: Table) -> None:
    if not ("network_module" in table or "network_dim" in table):
        training.set_no_lora(translation)
        return
    arguments = {name: value.lower() for name, value in network_arguments(table).items()}
    by_rank = Table(
        {"rank_dropout": arguments.pop("rank_dropout", None)}, table.file, "network_args"
    )
    adapters.set_dropout(
        translation, table.get("network_dropout", Beta), by_rank.get("rank_dropout", Beta)
    )
    if reads_patterns(table):
        arguments = {name: value for name, value in arguments.items() if name not in PATTERNS}
    is_lokr = _network_type(translation, table, arguments) == "lokr"
    if arguments:
        translation.leave_out(f"The network's argument(s) {some(list(arguments), 8)}.")
    start = translation.path(table, "network_weights")
    translation.set("lora.from_pretrained", start)
    if not (start and table.get("dim_from_weights", bool)) and not is_lokr:
        # Both trainers scale by 1 / rank unless they are given an alpha. An alpha of 0 is the rank.
        rank = table.get("network_dim", int, 4)
        training.set_lora(translation, rank, table.get("network_alpha", float, 1.0) or None)


def _network_type(translation: Translation, table: Table, arguments: dict[str, str]) -> str:
    """Pops the arguments that it carries over. LyCORIS names its type in one of them."""
    module = table.get("network_module", str, "")
    kind = arguments.pop("algo", "lora") if "lycoris" in module else module.rpartition(".")[2]
    if kind == "lokr":
        table.ignore("network_alpha")
        is_whole = arguments.pop("full_matrix", "") == "true"
        is_whole |= table.get("network_dim", int, 4) >= _WHOLE_LOKR_RANK
        factor = None
        if re.fullmatch(r"-?\d{1,4}", arguments.get("factor", "")):
            factor = int(arguments.pop("factor"))
        training.set_lokr(translation, factor, is_whole)
    elif "lycoris" in module and kind in ("lora", "locon"):
        if arguments.pop("dora_wd", "") == "true":
            translation.set("lora.type", "dora")
    elif re.search(r"lycoris|loha|oft|dylora", module):
        name = f"{module} ({kind[:20]})" if "lycoris" in module else module
        translation.leave_out(f"The network {name}. mm trains a plain LoRA of the same rank.")
    return kind


def _optimizer(translation: Translation, table: Table) -> None:
    name = table.get("optimizer_type", str) or table.get("optimizer", str)
    if table.get("use_8bit_adam", bool):
        name = name or "AdamW8bit"
    items = table.get("optimizer_args", list[str] | str, [])
    options: dict[str, Any] = {}
    for item in items.split() if isinstance(items, str) else items:
        key, _, text = (part.strip() for part in item.partition("="))
        numbers = [float(number) for number in _NUMBER.findall(text[:100])]
        if key == "betas" and len(numbers) == 2:
            options[key] = numbers
        elif key in ("eps", "weight_decay") and numbers:
            options[key] = numbers[0]
        else:
            translation.leave_out(f"The optimizer's argument {key}.")
    rate = table.get("learning_rate", float)
    rate = table.get("unet_lr", float) or rate
    if rate is None:
        translation.advise("The config has no learning_rate, so train.lr is mm's default.")
    training.set_optimizer(translation, name, rate, **options)


def _length(translation: Translation, table: Table) -> None:
    steps = table.get("max_train_steps", int)
    epochs = table.get("max_train_epochs", int)
    table.ignore("epoch")  # kohya's GUI saves its field under this name, beside the steps.
    if not (steps or epochs):
        epochs = table.get("epoch", int)
    steps = steps or 1600
    training.set_length(translation, steps, epochs)
    # Below 1, it is a share of the run. kohya's GUI also has it in percent.
    percent = table.get("lr_warmup", float, 0.0)
    warmup = table.get("lr_warmup_steps", float) or min(percent / 100, 0.999)
    schedule = table.get("lr_scheduler", str)
    if schedule == "cosine_with_restarts" and table.get("lr_scheduler_num_cycles", int, 1) == 1:
        schedule = "cosine"
    if schedule == "polynomial" and table.get("lr_scheduler_power", float, 1.0) == 1:
        schedule = "linear"
    training.set_schedule(translation, schedule, int(warmup if warmup >= 1 else warmup * steps))
    if 0 < warmup < 1 and epochs:
        translation.set("train.warmup_steps", 0)
        training.set_interval(translation, "train.warmup_steps", None, warmup * epochs)
    rate = translation.imported.settings.get("train.lr")
    if rate and (ratio := table.get("lr_scheduler_min_lr_ratio", float)):
        translation.set("train.min_lr", float(f"{rate * ratio:.6g}"))
    every = table.get("save_every_n_steps", int), table.get("save_every_n_epochs", int)
    training.set_interval(translation, "checkpoint.every", *every)
    if every[0] and (kept_steps := table.get("save_last_n_steps", int)):
        translation.set("checkpoint.keep", kept_steps // every[0] + 1)
    elif every[1] and not every[0]:
        translation.set("checkpoint.keep", table.get("save_last_n_epochs", int) or None)


def _prompt_line(line: str) -> dict[str, str]:
    """`a cat --s 20 --n blurry` as the keys that a TOML file of prompts has."""
    prompt, *options = line.split(" --")
    named = (option.partition(" ") for option in options)
    values = {_PROMPT_OPTIONS.get(flag, f"--{flag}"): text.strip() for flag, _, text in named}
    return {"prompt": prompt.strip()} | values


def _prompt_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip() and not line.startswith("#")]


def _prompts(translation: Translation, table: Table) -> list[Table]:
    """Each sample's keys. kohya's GUI saves the lines themselves, in place of a file's name."""
    value = table.get("sample_prompts", str, "")
    if not value.lower().endswith((".txt", ".toml", ".json")):
        return [Table(_prompt_line(line), table.file) for line in _prompt_lines(value)]
    path = translation.path(table, "sample_prompts")
    if not (path and path.is_file()):
        return []
    text = read_text(path, MAX_BYTES)
    shared = None
    if path.suffix.lower() == ".toml":
        shared = Table(parse_foreign(text, path), path).table("prompt")
        items = shared.get("subset", list[Any], [])
    elif path.suffix.lower() == ".json":
        items = Table({"prompts": parse_foreign(text, path)}, path).get("prompts", list[Any], [])
    else:
        items = _prompt_lines(text)
    return [
        Table(item if isinstance(item, dict) else _prompt_line(str(item)), path, fallback=shared)
        for item in items
    ]


def _previews(translation: Translation, table: Table) -> None:
    table.ignore("sample_prompts")
    every = table.get("sample_every_n_steps", int), table.get("sample_every_n_epochs", int)
    if not (any(every) and (prompts := _prompts(translation, table))):
        return
    training.set_prompts(translation, [prompt.get("prompt", str, "") for prompt in prompts])
    training.set_interval(translation, "preview.every", *every)
    first = prompts[0]
    translation.set("preview.steps", first.get("sample_steps", int))
    translation.set("preview.seed", first.get("seed", int))
    translation.set("preview.guidance", first.get("cfg_scale", float))
    translation.set("preview.negative_prompt", first.get("negative_prompt", str))
    if first.fallback or any(len(prompt.values) > 1 for prompt in prompts):
        translation.leave_out(
            "Each sample prompt's own options. Previews have the size that trains, and the first "
            "prompt's steps, guidance, seed and negative prompt."
        )
