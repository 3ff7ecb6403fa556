"""musubi-tuner's dataset config, and its `--config_file`."""

import ast
import re
import warnings
from collections import Counter
from contextlib import suppress
from typing import Any, Literal

from pydantic import PositiveInt

from mm.common.errors import UserError
from mm.importing.trainers import adapters, folders, model, training
from mm.importing.trainers.arguments import (
    PATTERNS,
    network_arguments,
    read_arguments,
    reads_patterns,
)
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation
from mm.loading.lora.names import original_layers, own_layers
from mm.media.video import open_video

_Extraction = Literal["head", "chunk", "slide", "uniform", "full"]
_PLACES = ("image_directory", "image_jsonl_file", "video_directory", "video_jsonl_file")
_DEFAULT_SIZE = (544, 960)
_PROBED = 64  # videos of each dataset, for their frame rate
_FAMILIES = {"lora_wan": "wan", "lora": "hunyuan-video", "lora_hv_1_5": "hunyuan-video-1.5"}
_PARTS = {
    "vae": "ae",
    "audio_vae": "audio_ae",
    "t5": "text_encoder",
    "text_encoder": "text_encoder.0",
    "text_encoder1": "text_encoder.0",
    "text_encoder2": "text_encoder.1",
    "byt5": "text_encoder.1",
    "clip": "image_encoder",
    "image_encoder": "image_encoder",
}


def read_datasets(translation: Translation, file: Table) -> None:
    general = file.table("general", translation.arguments)
    datasets = file.tables("datasets", general)
    rates = Counter[float]()
    resamples = False
    for dataset in datasets:
        before = len(translation.sources())
        _dataset(translation, dataset)
        added = translation.sources()[before:]
        if any(source.get("frames", 1) > 1 for source in added):
            if dataset.get("source_fps", float):
                resamples = True
            else:
                rates += _frame_rates(added[0])
    _set_rate(translation, rates, resamples)
    folders.set_dataset_batch(translation, datasets)
    folders.set_caption_dropout(translation)


def _dataset(translation: Translation, table: Table) -> None:
    key = next((key for key in _PLACES if key in table), None)
    if not (key and (path := translation.path(table, key))):
        raise UserError(f"{table.file}: {table.name} needs one of {', '.join(_PLACES)}.")
    table.ignore("cache_directory")
    is_video = key.startswith("video")
    extension = table.get("caption_extension", str, ".txt")
    keys: dict[str, Any] = {"repeats": table.get("num_repeats", int, 1)}
    if key.endswith("directory"):
        kind: folders.Kind = "videos" if is_video else "images"
        keys |= folders.selection(translation, path, kind, extension)
    keys["control_dir"] = folders.control_folder(translation, table, "control_directory")
    keys |= folders.size_keys(translation, table, folders.resolution(table) or _DEFAULT_SIZE)
    if not is_video:
        translation.add_source(path, **keys)
        return
    extraction = table.get("frame_extraction", _Extraction, "head")
    lengths = table.get("target_frames", list[PositiveInt], [1])
    most = table.get("max_frames", PositiveInt, 129)
    window = _window(table, extraction)
    if extraction == "full":
        keys["buckets"] = "auto" if keys["buckets"] else "auto_length"
        translation.add_source(path, **keys, frames=most, every_length=True, **window)
        return
    # Each length makes clips of its own. Two that round down to the same 4n + 1 count once.
    for steps, frames in {(frames - 1) // 4: frames for frames in sorted(lengths)}.items():
        translation.add_source(path, **keys, frames=frames if steps else 1, **window)


def _window(table: Table, extraction: str) -> dict[str, Any]:
    stride = table.get("frame_stride", PositiveInt, 1)
    count = table.get("frame_sample", PositiveInt, 1)
    if extraction == "slide":
        return {"window_stride": stride}
    if extraction == "uniform" and count > 1:
        return {"window_count": count}
    return {"window": "all" if extraction == "chunk" else "start"}


def _frame_rates(source: dict[str, Any]) -> Counter[float]:
    rates = Counter[float]()
    for entry in folders.entries(source, _PROBED):
        if not (entry.media.is_folder or entry.media.is_image):
            with suppress(UserError), open_video(entry.media, threads=1, exact=False) as video:
                rates[round(video.frame_rate(), 4)] += 1
    return rates


def _set_rate(translation: Translation, rates: Counter[float], resamples: bool) -> None:
    """Without `source_fps` musubi-tuner takes every frame, as mm does at the videos' own rate."""
    has_videos = any(source.get("frames", 1) > 1 for source in translation.sources())
    if rates and not resamples:
        rate = rates.most_common(1)[0][0]
        translation.set("data.fps", rate)
        translation.advise(
            f"data.fps is the videos' own {rate:g}, since musubi-tuner takes every frame unless it "
            "has source_fps. Remove that line to train at the model's rate."
        )
        if len(rates) > 1:
            translation.leave_out(
                f"Every frame of the videos that are not at {rate:g} fps. They are read at that "
                "rate and at their true speed, so they give other numbers of frames."
            )
    elif rates or (has_videos and not resamples):
        translation.leave_out(
            "Every frame of the videos without source_fps. They are read at the model's rate and "
            "at their true speed. To take every frame, set data.fps to their own rate."
        )


def read_training(translation: Translation, file: Table) -> None:
    table = read_arguments(translation, file)
    preset = _preset(translation, table)
    if reads_patterns(table) and network_arguments(table).keys() & PATTERNS:
        _layers(translation, table, preset)
    if not preset:
        return
    low, high = table.get("min_timestep", int, 0), table.get("max_timestep", int, 1000)
    if preset.endswith("a14b") and "dit_high_noise" in table:
        model.set_part(translation, model.PREDICTOR, table, "dit_high_noise")
        model.set_part(translation, model.LOW_NOISE, table, "dit")
        training.set_noise_range(translation, (low / 1000, high / 1000))
    else:
        model.set_predictor(translation, table, "dit", (low / 1000, high / 1000))
    for key, part in _PARTS.items():
        if key in table and (ours := model.part_in(preset, part)):
            model.set_part(translation, f"{ours}.from_pretrained", table, key)
    if table.get("fp8_base", bool):
        table.ignore("fp8_scaled")
        model.set_fp8(translation, table.get("dit", str))
    _noise(translation, table)
    if not table.get("preserve_distribution_shape", bool) and (low, high) != (0, 1000):
        translation.leave_out(
            "Squeezing all timesteps between min_timestep and max_timestep. mm draws those that "
            "lie there, as preserve_distribution_shape does."
        )


def _layers(translation: Translation, table: Table, preset: str | None) -> None:
    """A layer trains unless it is excluded, and then only if it is also included."""
    cause = f"The network's {' and '.join(PATTERNS)}"
    if not preset:
        translation.leave_out(f"{cause}.")
        return
    excluded, included = (_patterns(table, name) for name in PATTERNS)
    predictor = adapters.predictor_of(translation)
    outline = predictor.build()
    theirs = {
        layer["weight"][0].name.removesuffix(".weight"): name
        for name, layer in original_layers(own_layers(outline), predictor.file_spec).items()
    }

    def matches(layer: str, patterns: list[re.Pattern[str]]) -> bool:
        return any(pattern.fullmatch(theirs[layer]) for pattern in patterns)

    def is_chosen(layer: str) -> bool:
        return not matches(layer, excluded) or matches(layer, included)

    adapters.set_layers(translation, outline, is_chosen, cause)


def _patterns(table: Table, name: str) -> list[re.Pattern[str]]:
    """The argument is a Python list of regular expressions."""
    try:
        with warnings.catch_warnings(action="ignore"):  # about a backslash in a plain string
            patterns = ast.literal_eval(network_arguments(table).get(name, "[]"))
        if isinstance(patterns, list | tuple):
            return [re.compile(pattern) for pattern in patterns]
    except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError, re.error):
        pass
    raise table.error("network_args", f"should give {name} as a list of regular expressions")


def _preset(translation: Translation, table: Table) -> str | None:
    network = table.get("network_module", str, "").rpartition(".")[2]
    task = table.get("task", str, "")
    name = model.short_name(table.get("dit", str), 1)
    family = _FAMILIES.get(network, network)
    if "t5" in table or task.upper().endswith("B"):
        family = "wan"
    elif "byt5" in table:
        family = "hunyuan-video-1.5"
    if family == "wan" and task:
        return model.choose_preset(translation, family, task)
    return model.choose_preset(translation, family, task, name)


def _noise(translation: Translation, table: Table) -> None:
    method = table.get("timestep_sampling", str, "sigma")
    shift = table.get("discrete_flow_shift", float, 1.0)
    weighting = table.get("weighting_scheme", str, "none")
    if method in ("shift", "sigmoid"):
        scale = table.get("sigmoid_scale", float, 1.0)
        training.set_noise(translation, "logit_normal", shift if method == "shift" else 1.0, scale)
    elif method == "uniform":
        training.set_noise(translation, "uniform", 1.0)
    elif method == "sigma" and weighting == "none":
        training.set_noise(translation, "uniform", shift)
    else:
        translation.leave_out(f"timestep_sampling {method}. The preset's noise levels train.")
    if weighting != "none":
        translation.leave_out(f"weighting_scheme {weighting}.")
