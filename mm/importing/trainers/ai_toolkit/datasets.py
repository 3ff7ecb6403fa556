"""The `datasets` list: a source for each folder at each of its resolutions."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mm.importing.trainers.folders import entries
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation

_WITH_SOUND = ("ltx2", "minimax_h3")
_OPTIONAL_FIRST_FRAME = ("wan22_5b", "ltx2", "ltx2.3", "ltx2.5", "minimax_h3")
_WITHOUT_EFFECT = (
    *("type", "cache_latents", "cache_latents_to_disk", "cache_tensors_to_disk", "debug"),
    *("cache_text_embeddings", "cache_latents_num_workers", "num_workers", "prefetch_factor"),
    *("bucket_tolerance", "fast_image_size", "keep_tokens", "trim_auto_frame_count_tail"),
    *("audio_preserve_pitch", "control_transparent_color", "full_size_control_images"),
)


@dataclass
class _Dataset:
    table: Table
    path: Path
    is_video: bool
    resolutions: list[int]
    repeats: int
    files: int  # 1 if the folder is not there
    uncaptioned: int

    @property
    def samples(self) -> int:
        """How many it gives in an epoch."""
        return self.files * self.repeats * len(self.resolutions)

    @property
    def is_reg(self) -> bool:
        return self.table.get("is_reg", bool, False)


def _caption_suffix(table: Table) -> str:
    suffix = table.get("caption_type", str, table.get("caption_ext", str, "txt"))
    return f".{suffix.removeprefix('.')}"


def _open(translation: Translation, table: Table) -> _Dataset:
    table.ignore("folder_path", *_WITHOUT_EFFECT)
    key = "dataset_path" if "dataset_path" in table else "folder_path"
    if not (path := translation.path(table, key)):
        raise table.error("folder_path", "is missing")
    resolutions = table.get("resolution", int | list[int], 512)
    resolutions = resolutions if isinstance(resolutions, list) else [resolutions]
    if min(resolutions) < 1:
        raise table.error("resolution", "should be above 0")
    is_video = table.get("auto_frame_count", bool, False) or table.get("num_frames", int, 1) > 1
    source = {"path": path.as_posix(), "caption_extension": _caption_suffix(table)}
    files = entries(source if is_video else source | {"media": "images"})
    return _Dataset(
        table=table,
        path=path,
        is_video=is_video,
        resolutions=resolutions,
        repeats=max(1, table.get("num_repeats", int, 1)),
        files=len(files) or 1,
        uncaptioned=sum(not any(map(str.strip, file.captions)) for file in files),
    )


def read_datasets(translation: Translation, process: Table, arch: str | None) -> None:
    """`arch` is None for a model that is not ours."""
    datasets = [_open(translation, table) for table in process.tables("datasets")]
    if not datasets:
        return
    trigger = process.get("trigger_word", str)
    train = process.table("train")
    reg_weight = train.get("reg_weight", float, 1.0)
    has_reg = any(dataset.is_reg for dataset in datasets)
    shares_trigger = not (has_reg or any("trigger_word" in each.table for each in datasets))
    if shares_trigger:
        translation.set("data.trigger", trigger)
    if trigger or any("trigger_word" in dataset.table for dataset in datasets):
        translation.set("data.trigger_anywhere", True)
    caches_text = any(
        table.get("cache_text_embeddings", bool) for table in (train, *process.tables("datasets"))
    )
    if train.get("unload_text_encoder", bool) and not caches_text:
        translation.leave_out(
            "unload_text_encoder, with which ai-toolkit trains on the trigger word alone. mm uses "
            "the caption files."
        )
    weights = _weights(translation, datasets)
    for dataset, weight in zip(datasets, weights, strict=True):
        table = dataset.table
        word = table.get("trigger_word", str, trigger)
        loss_weight = table.get("loss_multiplier", float, 1.0)
        if dataset.is_reg:
            word = None
            loss_weight *= reg_weight
        keys = {
            "weight": weight,
            "trigger": None if shares_trigger else word,
            "loss_weight": None if loss_weight == 1 else loss_weight,
            **_captions(translation, dataset, word),
            **_frames(translation, dataset),
            **_mask(translation, table),
            **_controls(translation, table, arch),
        }
        is_square = table.get("square_crop", bool) or not table.get("buckets", bool, True)
        for side in dataset.resolutions:
            translation.add_source(
                dataset.path,
                repeats=1 if weight else dataset.repeats,
                height=side,
                width=side,
                buckets="auto_length" if is_square else "auto",
                **keys,
            )
        for key in ("network_weight", "scale"):
            table.ignore_default(key, 1.0)
    translation.set("data.round_sizes", True)
    _read_shared(translation, datasets)
    _read_conditions(translation, datasets, train, arch)


def _weights(translation: Translation, datasets: list[_Dataset]) -> list[float | None]:
    """Each dataset's weight at one resolution. Regularisation sets have every other step."""
    totals = {
        is_reg: sum(dataset.samples for dataset in datasets if dataset.is_reg == is_reg)
        for is_reg in (False, True)
    }
    if not all(totals.values()):
        return [None] * len(datasets)
    translation.advise(
        "As in ai-toolkit, half of the samples come from the is_reg datasets. Each source's weight "
        "follows from its repeats and from the files that it has now."
    )
    shares = (50 * each.files * each.repeats / totals[each.is_reg] for each in datasets)
    return [float(f"{share:.4g}") for share in shares]


def _captions(translation: Translation, dataset: _Dataset, trigger: str | None) -> dict[str, Any]:
    """A file with no caption trains on the default one, or else on the trigger alone."""
    default = dataset.table.get("default_caption", str, "").strip() or trigger
    if dataset.uncaptioned and not default:
        translation.leave_out(
            f"{dataset.uncaptioned} file(s) in {dataset.path} have no caption. ai-toolkit trains "
            "them on an empty one, and mm skips them unless you set data.default_caption."
        )
    return {"default_caption": default, "caption_extension": _caption_suffix(dataset.table)}


def _frames(translation: Translation, dataset: _Dataset) -> dict[str, Any]:
    table = dataset.table
    frames = table.get("num_frames", int, 1)
    shrinks = table.get("shrink_video_to_frames", bool, True)
    if not dataset.is_video:
        return {"media": "images", "frames": 1}
    if table.get("auto_frame_count", bool):
        translation.leave_out(
            "auto_frame_count for videos that are longer than the model's usual length. To train "
            "them whole, raise that source's frames."
        )
        return {"every_length": True}
    if not shrinks:
        return {"frames": frames, "window": "random"}
    translation.leave_out(
        "shrink_video_to_frames: ai-toolkit spreads num_frames over the whole video, which changes "
        "its speed. mm takes up to that many frames from the start, at the true speed. To use the "
        "rest too, set data.window=all or random."
    )
    return {"frames": frames}


def _mask(translation: Translation, table: Table) -> dict[str, Any]:
    floor = table.get("mask_min_value", float, 0.0)
    is_inverted = table.get("invert_mask", bool)
    if table.get("alpha_mask", bool):
        translation.leave_out(
            "alpha_mask: the loss covers the whole picture. Save the masks as files of their own, "
            "and set that source's loss_mask_dir."
        )
        table.ignore("mask_path")
        return {}
    if not (folder := translation.path(table, "mask_path")):
        return {}
    if is_inverted:
        translation.leave_out(
            f"The masks in {folder}, since invert_mask is on. mm's loss counts where a mask is "
            "white: invert the files, and set that source's loss_mask_dir."
        )
        return {}
    if floor:
        translation.leave_out(f"mask_min_value: in mm, black has the weight 0, and not {floor:g}.")
    return {"loss_mask_dir": folder}


def _controls(translation: Translation, table: Table, arch: str | None) -> dict[str, Any]:
    if table.get("controls", str | list[str]):
        translation.leave_out(
            "controls, which ai-toolkit makes by itself. mm prepare makes them with --control."
        )
    listed = table.get("control_path", str | list[str], [])
    numbered = [table.get(f"control_path_{number}", str) for number in (1, 2, 3)]
    folders = list(filter(None, numbered)) or ([listed] if isinstance(listed, str) else listed)
    if not folders:
        return {}
    if arch not in (None, "minimax_h3_ref2va"):
        translation.leave_out(
            f"{table.key('control_path')}, which ai-toolkit does not give to this model either. "
            "For a model that takes a control, set that source's control_dir."
        )
        return {}
    if len(folders) > 1:
        translation.leave_out(
            f"The folders after the first in {table.key('control_path')}. A source has one, and a "
            "manifest can list several references."
        )
    key = "reference_dir" if arch else "control_dir"
    return {key: translation.path(table, "control_path", folders[0])}


def _mean(datasets: list[_Dataset], value: Callable[[Table], float]) -> tuple[float, bool]:
    """The mean over the samples of an epoch, and whether the datasets differ."""
    values = [value(dataset.table) for dataset in datasets]
    total = sum(each * dataset.samples for each, dataset in zip(values, datasets, strict=True))
    return round(total / sum(dataset.samples for dataset in datasets), 4), len(set(values)) > 1


def _read_shared(translation: Translation, datasets: list[_Dataset]) -> None:
    """What ai-toolkit has for each dataset, and mm once for all."""
    dropout, differs = _mean(datasets, lambda table: table.get("caption_dropout_rate", float, 0.0))
    translation.set("data.caption_dropout", dropout)
    if differs:
        translation.leave_out("Each dataset's own caption_dropout_rate. All get their mean.")
    crops = {dataset.table.get("random_crop", bool, False) for dataset in datasets}
    if crops == {True}:
        translation.set("data.crop", "random")
    elif True in crops:
        translation.leave_out("random_crop for some datasets. data.crop=random sets it for all.")
    rates = []
    for dataset in datasets:
        table = dataset.table
        shrinks = table.get("shrink_video_to_frames", bool, True)
        is_timed = table.get("auto_frame_count", bool) or not shrinks
        rate = table.get("fps", float, 24.0 if is_timed else 0.0)
        if dataset.is_video and rate:
            rates.append(rate)
    translation.set("data.fps", next(iter(rates), None))
    if len(set(rates)) > 1:
        translation.leave_out(f"Each dataset's own fps. All are read at {rates[0]:g}.")


def _read_conditions(
    translation: Translation, datasets: list[_Dataset], train: Table, arch: str | None
) -> None:
    for dataset in datasets:
        dataset.table.ignore("do_i2v", "do_audio")
    audio_weight = train.get("audio_loss_multiplier", float, 1.0)
    videos = [dataset for dataset in datasets if dataset.is_video]
    if arch and arch.endswith("_i2v") and len(videos) < len(datasets):
        translation.set("data.skip_stills", False)
        translation.advise(
            "The stills train, as in ai-toolkit. An image-to-video model is given each one as its "
            "first frame, and learns little from it."
        )
    if not (videos and arch):
        return
    if arch in _OPTIONAL_FIRST_FRAME:
        share, differs = _mean(videos, lambda table: float(table.get("do_i2v", bool, False)))
        translation.set("conditions.first_frame", share or None)
        if differs:
            translation.leave_out(
                f"do_i2v for some datasets only. Every video gets its first frame {share:.0%} of "
                "the time."
            )
    if arch.startswith(_WITH_SOUND):
        share, differs = _mean(videos, lambda table: float(table.get("do_audio", bool, False)))
        translation.set("diffusion.audio_weight", audio_weight if share else 0)
        if differs:
            translation.leave_out("do_audio for some datasets only. Every video's sound trains.")
        elif not share:
            translation.advise(
                "do_audio is off, so the sound has no loss. diffusion.audio_weight=1 trains it."
            )
