"""The `model` section: which weights train, and in which format they are held."""

import re
from pathlib import PurePosixPath

from mm.importing.trainers.model import (
    PREDICTOR,
    choose_preset,
    is_file_name,
    presets_for,
    set_part,
    set_whole_model,
    short_name,
)
from mm.importing.trainers.pipelines import (
    is_on_hub,
    is_pipeline,
    set_local_or_hub_part,
    set_pipeline,
)
from mm.importing.trainers.table import Table
from mm.importing.trainers.training import set_quantization
from mm.importing.trainers.translation import Translation

# ai-toolkit's names of the models that mm has, and their presets, the likeliest first.
_PRESETS = {
    "wan21": ("wan2.1-t2v-14b", "wan2.1-t2v-1.3b"),
    "wan21_i2v": ("wan2.1-i2v-14b",),
    "wan22_14b": ("wan2.2-t2v-a14b",),
    "wan22_14b_i2v": ("wan2.2-i2v-a14b",),
    "wan22_5b": ("wan2.2-ti2v-5b",),
    "ltx2": ("ltx-2",),
    "ltx2.3": ("ltx-2.3",),
    "ltx2.5": ("ltx-2.5",),
    "minimax_h3": ("minimax-h3",),
    "minimax_h3_ref2va": ("minimax-h3-ref",),
    "sd1": ("stable-diffusion-1.5",),
    "sd15": ("stable-diffusion-1.5",),
}
# Before there was `arch`, a flag named the model.
_FLAGS = {
    "is_v2": "sd2",
    "is_v3": "sd3",
    "is_xl": "sdxl",
    "is_pixart": "pixart",
    "is_pixart_sigma": "pixart_sigma",
    "is_auraflow": "auraflow",
    "is_flux": "flux",
    "is_lumina2": "lumina2",
    "is_vega": "vega",
    "is_ssd": "ssd",
}
UNETS = ("sd1", "sd15", "sd2", "sdxl", "vega", "ssd")
# These repositories hold the preset's own experts in bf16, and no other part.
_REPACKED = re.compile(r"ai-toolkit/Wan2\.2-[TI]2V-A14B-Diffusers-bf16")
# The files that ai-toolkit loads for these models, by its name for the part.
_H3_FILES = {
    "text_encoder": "text_encoders/qwen3vl_32b_minimax_h3_nvfp4_awq.safetensors",
    "video_vae": "vae/minimax_h3_video_vae_fp16.safetensors",
    "audio_vae": "vae/minimax_h3_audio_vae_fp32.safetensors",
}
_LTX25_FILES = {
    "dit": "diffusion_models/ltx-2.5-22b-dev-transformer-comfy-int8-convrot.safetensors",
    "text_encoder": "text_encoders/gemma4-12b-with-proj-ltx-2.5-comfy-int8-convrot.safetensors",
    "video_vae": "vae/ltx-2.5-video-vae-conv-bf16.safetensors",
    "audio_vae": "vae/ltx-2.5-audio-vae-bf16.safetensors",
}
_KEYS = {
    "text_encoder": "text_encoder.from_pretrained",
    "video_vae": "ae.from_pretrained",
    "audio_vae": "audio_ae.from_pretrained",
}
# mm fits a job to the card by itself.
_MEMORY_KEYS = (
    *("low_vram", "auto_memory", "layer_offloading", "layer_offloading_transformer_percent"),
    *("layer_offloading_text_encoder_percent", "compile", "block_compile", "compile_mode"),
    *("compile_fullgraph", "compile_dynamic", "cache_size_limit", "dtype", "vae_dtype", "te_dtype"),
    *("vae_device", "te_device"),
)


def architecture(model: Table) -> str:
    flagged = [name for flag, name in _FLAGS.items() if model.get(flag, bool)]
    # The web UI adds a label after a colon.
    return model.get("arch", str, "").partition(":")[0].lower() or next(iter(flagged), "sd1")


def read_model(translation: Translation, model: Table) -> str | None:
    """Return ai-toolkit's name of the model if its preset is ours, and otherwise None."""
    arch = architecture(model)
    if translation.has_workflow or arch not in _PRESETS:
        if translation.has_workflow:
            choose_preset(translation, arch)
        else:
            translation.leave_out(
                f"The model {arch[:40]}, which mm does not have, and its own settings: the noise "
                "levels, the quantisation, the adapted layers and the previews' steps and guidance."
            )
        model.ignore_all()
        return None
    if not (name := model.get("name_or_path", str)):
        raise model.error("name_or_path", "is missing")
    imported = translation.imported
    imported.presets = _PRESETS[arch]
    named = presets_for("wan", short_name(name), model.get("arch", str, "").partition(":")[2])
    imported.preset = next((p for p in named if p in imported.presets), imported.presets[0])
    model.ignore(*_MEMORY_KEYS)
    _read_weights(translation, model, arch, name)
    set_local_or_hub_part(translation, "ae.from_pretrained", model, "vae_path")
    set_local_or_hub_part(translation, "text_encoder.from_pretrained", model, "te_name_or_path")
    if arch.startswith("wan22_14b"):
        _read_experts(translation, model.table("model_kwargs"))
    _read_quantization(translation, model, arch)
    if text := model.get("inference_lora_path", str):
        on_hub = is_on_hub(translation, model, "inference_lora_path", text)
        path = None if on_hub else translation.path(model, "inference_lora_path")
        translation.set("sampling.loras", [path.as_posix() if path else text])
    return arch


def _read_weights(translation: Translation, model: Table, arch: str, name: str) -> None:
    if arch.startswith("minimax_h3"):
        usual = "ref2va_pruned" if arch.endswith("ref2va") else "fl2va_pruned"
        partition = model.table("model_kwargs").get("partition", str, usual)
        if not re.fullmatch(r"(fl|ref)2va(_pruned)?", partition):
            raise model.error("model_kwargs", "has a partition other than fl2va or ref2va")
        predictor = f"diffusion_models/minimax_h3_{partition}_int8_convrot.safetensors"
        files = {f"dit_{partition}": predictor} | _H3_FILES
        _read_files(translation, model, files, "Comfy-Org/MiniMax-H3")
    elif arch == "ltx2.5":
        _read_files(translation, model, _LTX25_FILES, "Lightricks/LTX-2.5")
    elif is_file_name(name):
        if is_on_hub(translation, model, "name_or_path", name):
            # Loading a config reads an autoencoder's file, so naming this one would download it.
            translation.set(PREDICTOR, name)
        elif arch.startswith("wan"):
            set_part(translation, PREDICTOR, model, "name_or_path")
        else:
            set_whole_model(translation, model, "name_or_path")
    elif not _REPACKED.fullmatch(name):
        set_pipeline(translation, model, "name_or_path")


def _read_files(translation: Translation, model: Table, files: dict[str, str], repo: str) -> None:
    """Each part is named, or lies in a models folder as ComfyUI's, or comes from the hub."""
    name = model.get("name_or_path", str, "")
    folders = ["models"]
    if translation.models:
        folders.insert(0, translation.models.absolute().as_posix())
    if not is_file_name(name):
        if is_on_hub(translation, model, "name_or_path", name):
            repo = name
        elif folder := translation.path(model, "name_or_path"):
            if is_pipeline(folder):
                set_pipeline(translation, model, "name_or_path")
                return
            folders.append(folder.as_posix())
    named = model.table("model_kwargs")
    for part, file in files.items():
        ours = _KEYS.get(part, PREDICTOR)
        if f"{part}_path" in named:
            set_part(translation, ours, named, f"{part}_path")
        elif ours == PREDICTOR and is_file_name(name):
            set_local_or_hub_part(translation, ours, model, "name_or_path")
        else:
            places = (
                translation.locate(model, "name_or_path", f"{folder}/{inside}")
                for folder in folders
                for inside in (file, PurePosixPath(file).name)
            )
            found = (path.as_posix() for path, is_there in places if is_there)
            # The preset's autoencoders are the same weights, and need no download to be checked.
            published = None if part.endswith("vae") else f"{repo}/{file}"
            translation.set(ours, next(found, published))


def _read_experts(translation: Translation, options: Table) -> None:
    high = options.get("train_high_noise", bool, True)
    low = options.get("train_low_noise", bool, True)
    if not (high or low):
        raise options.error("train_high_noise", "and train_low_noise are both false")
    if high != low:
        translation.set("predictor.expert", "high" if high else "low")
    if translation.imported.preset == "wan2.2-i2v-a14b":
        translation.leave_out(
            "ai-toolkit changes experts at the noise level 0.875, and mm at the model's own 0.9."
        )


def _read_quantization(translation: Translation, model: Table, arch: str) -> None:
    quantize = model.get("quantize", bool, False)
    parts = {
        "predictor": (quantize, model.get("qtype", str, "qfloat8")),
        "text_encoder": (
            model.get("quantize_te", bool, quantize),
            model.get("qtype_te", str, "qfloat8"),
        ),
    }
    for part, (is_on, kind) in parts.items():
        if not is_on or arch in UNETS:
            continue
        name, _, adapter = kind.partition("|")
        file = translation.imported.settings.get(f"{part}.from_pretrained", "")
        if name.removesuffix("8") in short_name(file, 1):
            continue  # The file is stored in that format, and mm keeps it so.
        set_quantization(translation, part, name)
        if adapter:
            translation.leave_out("The accuracy recovery adapter of the quantised model.")
