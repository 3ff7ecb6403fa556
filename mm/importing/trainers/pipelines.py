"""Models that a trainer names as a diffusers pipeline, or by their place on the hub."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from mm.common.errors import UserError
from mm.importing.presets import preset_tree
from mm.importing.trainers.model import LOW_NOISE, PREDICTOR, is_file_name, set_part
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation
from mm.loading.resolve import load_config
from mm.weights.location import MODULAR_INDEX, PIPELINE_INDEX

_ON_THE_HUB = re.compile(r"\w[\w.\-]*/\w[\w.\-]*(/[\w.\-/]+\.(safetensors|gguf))?", re.ASCII)
_PARTS = ("predictor", "text_encoder", "image_encoder")
# A pipeline's files do not tell these, so a preset's value contradicts nothing.
_CHOSEN_BY_PRESET = (
    "model_id",
    "subfolder",
    "max_length",
    "exact_last_frame",
    "image_crf",
    "marks_first_frame",
)


def is_pipeline(folder: Path) -> bool:
    """Whether it has the encoders too, and not only the predictor."""
    has_index = any((folder / name).is_file() for name in (PIPELINE_INDEX, MODULAR_INDEX))
    return has_index and (folder / "vae").is_dir()


def is_on_hub(translation: Translation, table: Table, key: str, text: str) -> bool:
    """Whether it is `owner/repo` or a file in one, and does not start with a local folder."""
    if not _ON_THE_HUB.fullmatch(text) or (is_file_name(text) and text.count("/") < 2):
        return False
    return not translation.locate(table, key, text.partition("/")[0])[1]


def set_local_or_hub_part(
    translation: Translation, ours: str, table: Table, key: str, text: str | None = None
) -> None:
    if not (text := text or table.get(key, str)):
        return
    if is_on_hub(translation, table, key, text):
        translation.set(ours, text)
    else:
        set_part(translation, ours, table, key, text)


def set_pipeline(translation: Translation, table: Table, key: str, text: str | None = None) -> None:
    """Take the weights from a folder or a hub id. A folder may hold the predictor alone."""
    if not (text := text or table.get(key, str)):
        return
    imported = translation.imported
    if is_on_hub(translation, table, key, text):
        if text != preset_tree(imported.preset).get("from_pretrained"):
            translation.set("from_pretrained", text)
        return
    folder, found = translation.locate(table, key, text)
    if not found:
        set_part(translation, PREDICTOR, table, key, text)
        return
    if not is_pipeline(folder):
        predictor = folder / "transformer" if (folder / "transformer").is_dir() else folder
        translation.set(PREDICTOR, predictor)
        if (low_noise := predictor.parent / f"{predictor.name}_2").is_dir():
            translation.set(LOW_NOISE, low_noise)
        return
    translation.set("from_pretrained", folder)
    with suppress(UserError):  # Loading the config says what is wrong with the folder.
        _fit_preset(translation, folder)


def _fit_preset(translation: Translation, folder: Path) -> None:
    """Choose the preset that the pipeline contradicts least, and state where it still does."""
    imported = translation.imported
    actual = load_config({"from_pretrained": folder.as_posix()}).as_tree()
    actual["text_encoder"] = actual["text_encoder"][0]

    def differences(stated: dict[str, Any], keys: dict[str, Any]) -> dict[str, Any]:
        return {
            f"{part}.{key}": actual[part][key]
            for part in _PARTS
            for key in keys.get(part, ())
            if key in (actual.get(part) or ()) and stated[part][key] != actual[part][key]
        }

    def distance(preset: str) -> int:
        published = load_config(preset).as_tree()
        return len(differences(published, {"predictor": published["predictor"]}))

    if len(imported.presets) > 1:
        imported.preset = min(imported.presets, key=distance)
    preset = preset_tree(imported.preset)
    if preset["predictor"]["model_id"] == actual["predictor"]["model_id"]:
        imported.settings |= {
            key: value
            for key, value in differences(preset, preset).items()
            if not key.endswith(_CHOSEN_BY_PRESET)
        }
