"""The `model` and `lora` sections."""

import re

from mm.config.values import Beta
from mm.importing.trainers.adapters import set_dropout
from mm.importing.trainers.model import (
    PREDICTOR,
    choose_preset,
    is_file_name,
    set_part,
    set_whole_model,
    short_name,
)
from mm.importing.trainers.pipelines import set_pipeline
from mm.importing.trainers.table import Table
from mm.importing.trainers.training import set_lora
from mm.importing.trainers.translation import Translation

# The versions that the earlier trainer knows by name: a pipeline, or a predictor's file.
_VERSIONS = {
    "LTXV_2B_0.9.0": "Lightricks/LTX-Video",
    "LTXV_2B_0.9.1": "Lightricks/LTX-Video-0.9.1",
    "LTXV_2B_0.9.5": "Lightricks/LTX-Video-0.9.5",
    "LTXV_2B_0.9.6_DEV": "Lightricks/LTX-Video/ltxv-2b-0.9.6-dev-04-25.safetensors",
    "LTXV_2B_0.9.6_DISTILLED": "Lightricks/LTX-Video/ltxv-2b-0.9.6-distilled-04-25.safetensors",
    "LTXV_13B_097_DEV": "Lightricks/LTX-Video-0.9.7-dev",
    "LTXV_13B_097_DISTILLED": "Lightricks/LTX-Video-0.9.7-distilled",
}
_ATTENTION = ["to_k", "to_q", "to_v", "to_out.0"]
_STEP = re.compile(r"step_(\d{1,12})\.safetensors$")


def read_ltx2(translation: Translation, model: Table) -> bool:
    """Return whether the preset is this config's."""
    path = model.get("model_path", str, "")
    encoder = short_name(model.get("text_encoder_path", str), 1)
    if not choose_preset(translation, "ltx-2", short_name(path, 1), encoder):
        model.ignore("video_vae_path", "audio_vae_path")
        return False
    if path and not is_file_name(path):
        set_pipeline(translation, model, "model_path")
    else:
        set_part(translation, PREDICTOR, model, "model_path")
    set_part(translation, "text_encoder.from_pretrained", model, "text_encoder_path")
    for part, key in (("ae", "video_vae_path"), ("audio_ae", "audio_vae_path")):
        if key in model or is_file_name(path):  # One checkpoint holds all three parts.
            set_part(
                translation, f"{part}.from_pretrained", model, key if key in model else "model_path"
            )
    return True


def read_ltx_video(translation: Translation, model: Table) -> bool:
    source = model.get("model_source", str, "LTXV_13B_097_DEV")
    name = _VERSIONS.get(source, source)
    if not choose_preset(translation, "ltx-video", short_name(name, 1).replace("-2b", "")):
        return False
    if not is_file_name(name):
        set_pipeline(translation, model, "model_source", name)
    elif source in _VERSIONS:
        translation.set(PREDICTOR, name)
    else:
        set_whole_model(translation, model, "model_source")
    return True


def read_adapter(translation: Translation, model: Table, lora: Table) -> None:
    mode = model.get("training_mode", str, "lora")
    if mode not in ("lora", "full"):
        raise model.error("training_mode", "should be lora or full")
    if mode == "lora":
        set_lora(translation, lora.get("rank", int, 64), lora.get("alpha", float, 64))
        translation.set("lora.target_modules", lora.get("target_modules", list[str], _ATTENTION))
        set_dropout(translation, lora.get("dropout", Beta), None)
    else:
        lora.ignore_all()
    if not (start := translation.path(model, "load_checkpoint")):
        return
    if start.is_dir():
        found = ((_STEP.search(path.name), path) for path in start.rglob("*.safetensors"))
        steps = {int(match[1]): path for match, path in found if match}
        if not steps:
            translation.leave_out(f"model.load_checkpoint: {start} holds no checkpoint.")
            return
        start = steps[max(steps)]
    key = "lora.from_pretrained" if mode == "lora" else PREDICTOR
    if start.is_file():
        translation.set(key, start)
    else:
        translation.imported.settings.pop(key, None)
        translation.imported.awaited[key] = start.as_posix()
    translation.leave_out(
        "The step and the optimizer's state of load_checkpoint. mm starts from its weights, and "
        "trains all of train.steps."
    )
