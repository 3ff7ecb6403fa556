"""diffusion-pipe's main config, and the dataset config that it names."""

import math
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt

from mm.common.errors import UserError
from mm.config.values import Beta
from mm.importing.trainers import adapters, folders, model, training
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation
from mm.media.base import is_media

_Pair = tuple[PositiveInt, PositiveInt]
_MAX_ASPECTS = 64
_FAMILIES = {"ltx2": "ltx-2.3", "hunyuan_video_15": "hunyuan-video-1.5"}
_PARTS = {
    "vae": "ae",
    "vae_path": "ae",
    "audio_vae": "audio_ae",
    "llm_path": "text_encoder.0",
    "text_encoder": "text_encoder.0",
    "clip_path": "text_encoder.1",
}
_DEVICE_KEYS = (
    *("activation_checkpointing", "reentrant_activation_checkpointing", "blocks_to_swap"),
    *("compile", "pipeline_stages", "partition_method", "caching_batch_size", "map_num_proc"),
    *("eval_micro_batch_size_per_gpu", "eval_gradient_accumulation_steps"),
)


def read_datasets(translation: Translation, file: Table, into: str = "data.path") -> None:
    for table in file.tables("directory", file):
        if not (folder := translation.path(table, "path")):
            raise UserError(f"{table.file}: {table.name} needs a path.")
        repeats = table.get("num_repeats", float, 1.0)
        keys: dict[str, Any] = {
            "repeats": repeats if into == "data.path" else 1,
            "trigger": table.get("caption_prefix", str, "").strip() or None,
            "loss_mask_dir": translation.path(table, "mask_path"),
            "control_dir": folders.control_folder(translation, table, "control_path"),
        }
        if not table.get("skip_empty_caption", bool, True):
            translation.leave_out(
                "Training on files without a caption. For that, set data.default_caption."
            )
        for buckets in _bucket_lists(table):
            has_videos = any(frames > 1 for frames, _, _ in buckets)
            path, options = _files(translation, folder, None if has_videos else "images")
            window = "start" if has_videos else None
            translation.add_source(
                path, into=into, **keys, **options, buckets=buckets, window=window
            )
    translation.set("data.round_sizes", True)
    folders.set_caption_dropout(translation)


def _files(
    translation: Translation, folder: Path, kind: folders.Kind | None
) -> tuple[Path, dict[str, Any]]:
    if (captions := folder / "captions.json").is_file():
        return captions, {"media": kind}
    suffixes = folders.suffixes_in(folder)
    if ".tar" in suffixes and not any(map(is_media, suffixes)):
        return folder, {"media": kind, "recursive": False}
    return folder, folders.selection(translation, folder, kind, ".txt")


def _bucket_lists(table: Table) -> list[list[list[int]]]:
    """Every file trains once for each resolution, so each has a list of its own."""
    if listed := table.get("size_buckets", list[tuple[PositiveInt, PositiveInt, PositiveInt]]):
        return [[[frames, height, width] for width, height, frames in listed]]
    if not (resolutions := table.get("resolutions", list[PositiveFloat | _Pair])):
        raise UserError(f"{table.file}: {table.name} needs resolutions or size_buckets.")
    areas = {math.prod(item) if isinstance(item, tuple) else item**2 for item in resolutions}
    lengths = sorted({1, *table.get("frame_buckets", list[PositiveInt], [])})
    aspects = _aspects(table)
    lists = []
    for area in sorted(areas):
        sizes = dict.fromkeys(_size_with(area, aspect) for aspect in aspects)
        lists.append([[frames, *size] for size in sizes for frames in lengths])
    return lists


def _size_with(area: float, aspect: float, step: int = 32) -> tuple[int, int]:
    """The height and width, in multiples of `step`, for about this area and width / height."""
    width = math.sqrt(area * aspect)
    return max(1, round(width / aspect / step)) * step, max(1, round(width / step)) * step


def _aspects(table: Table) -> list[float]:
    """Each bucket's width over its height."""
    listed = table.get("ar_buckets", list[PositiveFloat | _Pair])
    least = table.get("min_ar", PositiveFloat, 0.5)
    most = table.get("max_ar", PositiveFloat, 2.0)
    count = table.get("num_ar_buckets", PositiveInt, 7)
    if not table.get("enable_ar_bucket", bool):
        return [1.0]
    if len(listed or []) > _MAX_ASPECTS or count > _MAX_ASPECTS:
        key = "ar_buckets" if listed else "num_ar_buckets"
        raise table.error(key, f"is above the limit of {_MAX_ASPECTS} proportions")
    if listed:
        return [item[0] / item[1] if isinstance(item, tuple) else item for item in listed]
    return list(map(float, np.geomspace(least, most, count)))


def read_training(translation: Translation, table: Table) -> None:
    _model(translation, table.table("model"))
    _adapter(translation, table.table("adapter"))
    adapters.set_merged_adapters(translation, table.table("model"), "merge_adapters")
    optimizer = table.table("optimizer")
    rate = optimizer.get("lr", float)
    training.set_optimizer(
        translation,
        optimizer.get("type", str),
        table.get("force_constant_lr", float) or rate,
        betas=optimizer.get("betas", list[float]),
        eps=optimizer.get("eps", float),
        weight_decay=optimizer.get("weight_decay", float),
    )
    if "force_constant_lr" in table:
        training.set_schedule(translation, "constant")
    else:
        warmup = table.get("warmup_steps", int, 0)
        training.set_schedule(translation, table.get("lr_scheduler", str), warmup)
    batch = _batch(translation, table)
    steps, epochs = table.get("max_steps", int), table.get("epochs", float)
    training.set_length(translation, steps, None if steps else epochs)
    if steps and epochs:
        translation.leave_out(f"Stopping after {epochs:g} epochs, if that is before max_steps.")
    _interval(translation, "checkpoint.every", table, "save", batch)
    translation.set("train.max_grad_norm", table.get("gradient_clipping", float))
    folders.set_caption_dropout(translation, table.get("uncond_fraction", float, 0.0))
    if (mode := table.get("video_clip_mode", str, "single_beginning")) != "single_beginning":
        translation.leave_out(
            f"video_clip_mode {mode}. Clips train from their start. A source's window can also be "
            "random or all."
        )
    monitoring = table.table("monitoring")
    if monitoring.get("enable_wandb", bool):
        translation.set("logging.wandb_project", monitoring.get("wandb_tracker_name", str, "mm"))
    training.set_run_name(translation, None, table.get("output_dir", str))
    training.leave_to_device(translation, table, *_DEVICE_KEYS)
    table.ignore("steps_per_print")
    training.name_dataset_file(translation, table, "dataset")
    _validation(translation, table, batch)


def _batch(translation: Translation, table: Table) -> int:
    size = table.get("micro_batch_size_per_gpu", PositiveInt | list[_Pair], 1)
    if isinstance(size, list):
        size = min(batch for _, batch in size)
        translation.leave_out(f"A batch size for each resolution. All take the smallest, {size}.")
    translation.accumulation = table.get("gradient_accumulation_steps", PositiveInt, 1)
    training.set_batch(translation, size, translation.accumulation)
    return int(size * translation.accumulation)


def _interval(translation: Translation, ours: str, table: Table, verb: str, batch: int) -> None:
    steps = table.get(f"{verb}_every_n_steps", int)
    if examples := table.get(f"{verb}_every_n_examples", int):
        steps = max(1, examples // batch)
    training.set_interval(translation, ours, steps, table.get(f"{verb}_every_n_epochs", float))


def _validation(translation: Translation, table: Table, batch: int) -> None:
    for item in table.get("eval_datasets", list[str | dict[str, str]], []):
        text = item if isinstance(item, str) else item.get("config")
        if text and (path := translation.path(table, "eval_datasets", text)) and path.is_file():
            read_datasets(translation, translation.open(path), "validation.path")
    if translation.sources("validation.path"):
        _interval(translation, "validation.every", table, "eval", batch)
    elif "eval_datasets" not in table:
        table.ignore(*(key for key in table.values if key.startswith("eval_")))


def _adapter(translation: Translation, table: Table) -> None:
    if not table.values:
        training.set_no_lora(translation)
        return
    table.ignore("dtype")
    adapters.set_dropout(translation, table.get("dropout", Beta), table.get("rank_dropout", Beta))
    if (kind := table.get("type", str, "lora")) == "lora":
        training.set_lora(translation, table.get("rank", int, 16))
        translation.set("lora.from_pretrained", translation.path(table, "init_from_existing"))
    elif kind == "lokr":
        table.ignore("rank")
        training.set_lokr(translation, table.get("decompose_factor", int), is_whole=False)
        translation.set("lora.from_pretrained", translation.path(table, "init_from_existing"))
    else:
        training.set_lora(translation, 16)
        translation.leave_out(f"The adapter type {kind}. mm trains a plain LoRA, of rank 16.")


def _model(translation: Translation, table: Table) -> None:
    kind = table.get("type", str, "")
    keys = ("transformer_path", "diffusion_model", "single_file_path", "ckpt_path")
    given = [key for key in keys if key in table]
    names = [model.short_name(table.get(key, str), 1) for key in given]
    if not (preset := model.choose_preset(translation, _FAMILIES.get(kind, kind), *names)):
        return
    training.set_precision(translation, table.get("dtype", str))
    span = table.get("min_t", NonNegativeFloat, 0.0), table.get("max_t", PositiveFloat, 1.0)
    model.set_whole_model(translation, table, "diffusers_path")
    if given and (kind == "ltx2" or given[0] == "single_file_path"):
        model.set_whole_model(translation, table, given[0])
    elif given and (given[0] != "ckpt_path" or kind == "wan"):
        model.set_predictor(translation, table, given[0], span)
    if "ckpt_path" in given:
        translation.leave_out(
            "The VAE and the encoders in model.ckpt_path. The preset's are downloaded, unless "
            "another key names their .safetensors files."
        )
    training.set_noise_range(translation, span)
    for key, part in _PARTS.items():
        if key in table and (ours := model.part_in(preset, part)):
            model.set_part(translation, f"{ours}.from_pretrained", table, key)
    for encoder in table.tables("text_encoders")[:1]:
        encoder.ignore("type")
        key = "paths" if "paths" in encoder else "path"
        texts = encoder.get(key, list[str] | str, [])
        for index, text in enumerate([texts] if isinstance(texts, str) else texts):
            if ours := model.part_in(preset, f"text_encoder.{index}"):
                model.set_part(translation, f"{ours}.from_pretrained", encoder, key, text)
    dtypes = [table.get(key, str, "") for key in ("transformer_dtype", "diffusion_model_dtype")]
    if any(dtype.startswith("float8") for dtype in dtypes):
        model.set_fp8(translation, names[0] if names else "")
    training.set_noise(
        translation,
        table.get("timestep_sample_method", str, "logit_normal"),
        table.get("shift", float, 1.0),
        table.get("sigmoid_scale", float, 1.0),
    )
    if preset.startswith("minimax"):
        translation.set("diffusion.image_shift", table.get("image_shift", float))
        translation.set("diffusion.distilled_guidance", table.get("cfg", float, 1.0))
    if preset == "hunyuan-video":
        translation.set("predictor.train_guidance", table.get("guidance", float))
    if preset.startswith("ltx"):
        translation.set("conditions.first_frame", table.get("first_frame_conditioning_p", float))
