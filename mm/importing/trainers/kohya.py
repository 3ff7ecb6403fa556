"""The dataset config of kohya's sd-scripts, its `--config_file`, and its `10_name` folders."""

import os
import re
from pathlib import Path
from typing import Any, NamedTuple

from mm.common.errors import UserError, some
from mm.data.sources.sidecars import contents
from mm.importing.trainers import folders, model
from mm.importing.trainers.arguments import read_arguments
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation
from mm.media.base import is_media

_NUMBERED = re.compile(r"(\d{1,9})(?:_(.*))?", re.ASCII)
_MODEL = "pretrained_model_name_or_path"


class _Counted(NamedTuple):
    source: dict[str, Any]
    files: int  # 0 if it could not be read


def _samples(sources: list[_Counted]) -> int:
    """How many they give in an epoch."""
    return sum(files * source.get("repeats", 1) for source, files in sources)


class _Group(NamedTuple):
    """One dataset's subsets: those of the subject, and those with `is_reg`."""

    own: list[_Counted]
    regular: list[_Counted]

    @property
    def is_counted(self) -> bool:
        return bool(self.own) and all(files for _, files in (*self.own, *self.regular))

    @property
    def has_too_many_regular(self) -> bool:
        return self.is_counted and _samples(self.regular) > _samples(self.own)


def read_datasets(translation: Translation, file: Table) -> None:
    general = file.table("general", translation.arguments)
    datasets = file.tables("datasets", general)
    _read(translation, [dataset.tables("subsets", dataset) for dataset in datasets])
    folders.set_dataset_batch(translation, datasets)


def read_training(translation: Translation, file: Table) -> None:
    table = read_arguments(translation, file)
    text = table.get(_MODEL, str)
    if model.choose_preset(translation, model.short_name(text)):
        model.set_whole_model(translation, table, _MODEL)
    encoder_rate = table.get("text_encoder_lr", float | list[float])
    if not table.get("network_train_unet_only", bool) and encoder_rate:
        translation.leave_out("text_encoder_lr: mm's text encoders stay frozen.")
    if translation.has_dataset_file or "dataset_config" in table:
        table.ignore("train_data_dir", "reg_data_dir", "in_json")
    elif "in_json" in table:
        subset = {
            "metadata_file": table.get("in_json", str),
            "image_dir": table.get("train_data_dir", str),
            "num_repeats": table.get("dataset_repeats", int),
        }
        _read(translation, [[Table(subset, table.file, fallback=table)]])
    else:
        subsets = []
        for key in ("train_data_dir", "reg_data_dir"):
            if (root := translation.path(table, key)) and root.is_dir():
                subsets += _numbered(translation, root, table, is_reg=key == "reg_data_dir")
            elif root:
                translation.leave_out(
                    f"The folders in {key}, which was not found. Correct it, and import again."
                )
        _read(translation, [subsets])


def read_folder(translation: Translation, root: Path) -> None:
    """A `10_name` folder, a folder of them, or a project of kohya's GUI with `img` and `reg`."""
    root = Path(os.path.normpath(root.absolute()))  # The name of `..` would hold no repeats.
    shared = translation.arguments or Table({}, root)
    if (root / "img").is_dir() and not any(map(_NUMBERED.fullmatch, contents(root)[0])):
        subsets = _numbered(translation, root / "img", shared)
        if (root / "reg").is_dir():
            subsets += _numbered(translation, root / "reg", shared, is_reg=True)
    else:
        subsets = _numbered(translation, root, shared)
    if not subsets:
        raise UserError(
            f"{root} is not a file, and holds no folders that are named as kohya's 10_name. To "
            "train on a folder as it is, give it as data.path."
        )
    _read(translation, [subsets], kind=None)


def _numbered(
    translation: Translation, root: Path, shared: Table, is_reg: bool = False
) -> list[Table]:
    """The subsets that the folders' names describe."""
    names, files, _ = contents(root)
    numbered = [root / name for name in names if _NUMBERED.fullmatch(name)]
    others = [name for name in names if not _NUMBERED.fullmatch(name)]
    loose = list(filter(is_media, files))
    if _NUMBERED.fullmatch(root.name) and loose and not numbered:
        numbered = [root]
    else:
        others += loose
    if others:
        translation.leave_out(
            f"{some(others, 3)} in {root}: kohya reads only the files in folders such as 10_name."
        )
    subsets = []
    for folder in numbered:
        repeats, _, name = folder.name.partition("_")
        values = {"num_repeats": int(repeats), "class_tokens": name, "is_reg": is_reg}
        subsets.append(Table(values | {"image_dir": folder}, root, folder.name, shared))
    return subsets


def _read(
    translation: Translation, datasets: list[list[Table]], kind: folders.Kind | None = "images"
) -> None:
    groups = []
    for subsets in datasets:
        group = _Group([], [])
        for subset in _distinct(subsets):
            if source := _subset(translation, subset, kind):
                counted = _Counted(source, _count(translation, source))
                (group.regular if subset.get("is_reg", bool) else group.own).append(counted)
        groups.append(group)
    if any(group.has_too_many_regular for group in groups):
        _use_weights(translation, groups)
    else:
        for group in groups:
            _repeat_regular(translation, group)
    everything = [subset for subsets in datasets for subset in subsets]
    rates = {subset.get("caption_dropout_rate", float, 0.0) for subset in everything}
    folders.set_caption_dropout(translation, max(rates, default=0.0))
    if len(rates) > 1:
        translation.leave_out("A caption_dropout_rate for each subset. All take the largest.")
    if any(subset.get("random_crop", bool) for subset in everything):
        translation.set("data.crop", "random")


def _distinct(subsets: list[Table]) -> list[Table]:
    """kohya takes only the first of a dataset's subsets that have the same files."""
    found: dict[object, Table] = {}
    for subset in subsets:
        place = str(subset.values.get("metadata_file") or subset.values.get("image_dir"))
        found.setdefault(place, subset)
    return list(found.values())


def _subset(
    translation: Translation, table: Table, kind: folders.Kind | None
) -> dict[str, Any] | None:
    """The source that it adds, if it has any repeats."""
    folder = table.values.get("image_dir")
    if not isinstance(folder, Path):
        folder = translation.path(table, "image_dir")
    keys: dict[str, Any] = {"repeats": table.get("num_repeats", int, 1)}
    if path := translation.path(table, "metadata_file"):
        keys["media_root"] = folder
    elif path := folder:
        # kohya's default is .caption, and its GUI's is .txt.
        usual = ".caption" if ".caption" in folders.suffixes_in(path) else ".txt"
        extension = table.get("caption_extension", str) or table.get("caption_extention", str)
        keys |= folders.selection(translation, path, kind, extension or usual)
        keys["default_caption"] = table.get("class_tokens", str)
    else:
        raise UserError(f"{table.file}: {table.name} needs image_dir or metadata_file.")
    keys["trigger"] = table.get("caption_prefix", str)
    keys["caption_lines"] = table.get("enable_wildcard", bool) or None
    if keys["caption_lines"]:
        translation.leave_out("Wildcards such as {a|b}, which stay as they are written.")
    if table.get("is_reg", bool) and (weight := table.get("prior_loss_weight", float, 1.0)) != 1:
        keys["loss_weight"] = weight
    if table.get("masked_loss", bool, not translation.arguments):
        keys["loss_mask_dir"] = translation.path(table, "conditioning_data_dir")
        if keys["loss_mask_dir"] and not translation.arguments:
            translation.advise(
                "conditioning_data_dir is taken to hold loss masks. If it holds control pictures, "
                "rename loss_mask_dir to control_dir."
            )
    else:
        keys["control_dir"] = folders.control_folder(translation, table, "conditioning_data_dir")
    size = folders.resolution(table) or folders.resolution(table, "max_resolution")
    keys |= folders.size_keys(translation, table, size)
    table.ignore("cache_info")
    return translation.add_source(path, **keys)


def _count(translation: Translation, source: dict[str, Any]) -> int:
    """The number of its files. Captions that kohya reads otherwise are pointed out."""
    found = folders.entries(source)
    if not source.get("default_caption") and any(not entry.captions for entry in found):
        translation.leave_out(
            f"The files without a caption in {source['path']}. To train on them, give that source "
            "a default_caption."
        )
    texts = (text.strip() for entry in found for text in entry.captions)
    reads_first_line = "caption_extension" in source and "caption_lines" not in source
    if reads_first_line and any("\n" in text for text in texts):
        translation.leave_out(f"Only each caption's first line. mm reads all, in {source['path']}.")
    return len(found)


def _repeat_regular(translation: Translation, group: _Group) -> None:
    """Repeat the regularisation pictures until they are half of the samples, as kohya does."""
    if not group.regular:
        return
    if not group.is_counted:
        translation.leave_out(
            "Making regularisation pictures half of the samples, since not all files could be "
            "counted. Set their repeats."
        )
        return
    wanted = _samples(group.own)
    files = sum(counted.files for counted in group.regular)
    if more := round((wanted - _samples(group.regular)) / files):
        for source, _ in group.regular:
            source["repeats"] = source.get("repeats", 1) + more
    if (present := _samples(group.regular)) != wanted:
        translation.leave_out(
            f"Exactly {wanted} regularisation samples an epoch. Whole repeats give {present}."
        )


def _use_weights(translation: Translation, groups: list[_Group]) -> None:
    listed = sum(len(group.own) + len(group.regular) for group in groups)
    if listed < len(translation.sources()) or not all(group.is_counted for group in groups):
        translation.leave_out("Making regularisation pictures half of the samples.")
        return
    for group in groups:
        total = _samples(group.own)
        for half in (group.own, group.regular):
            weights = [total * _samples([counted]) / _samples(half) for counted in half]
            for (source, _), weight in zip(half, weights, strict=True):
                source.pop("repeats", None)
                source["weight"] = round(weight, 3)
    translation.leave_out(
        "Dropping the regularisation pictures beyond the number of training samples. All are used, "
        "with weights that make them half of the samples, so an epoch has another length."
    )
