"""From the model that another trainer's config names to our preset, and its parts' files."""

import re
from pathlib import Path

from mm.importing.comfyui.folders import ModelFile, ModelsFolder
from mm.importing.presets import closest_preset, preset_tree
from mm.importing.trainers.paths import as_written
from mm.importing.trainers.table import Table
from mm.importing.trainers.training import set_noise_range
from mm.importing.trainers.translation import Translation
from mm.weights.location import PIPELINE_INDEX

PREDICTOR = "predictor.from_pretrained"
LOW_NOISE = "predictor.low_noise_from_pretrained"

# The first pattern that a name matches gives its presets, the likeliest first.
_PRESETS = {
    r"fun.?(control|camera)|-fc\b|framepack|hunyuan.?image|animate|s2v": (),
    r"minimax.*ref": ("minimax-h3-ref",),
    r"minimax": ("minimax-h3",),
    r"ltx.*(2[._-]5|gemma.?4)": ("ltx-2.5",),
    r"ltx.*2[._-]3": ("ltx-2.3",),
    r"ltx.?2(?!b)": ("ltx-2", "ltx-2.3", "ltx-2.5"),
    r"ltx.*0[._]9[._]?[5-9]": ("ltx-video-0.9.5",),
    r"ltx": ("ltx-video", "ltx-video-0.9.5"),
    r"^(?=.*hunyuan.?video.?1[._]?5)(?=.*720p).*i2v": ("hunyuan-video-1.5-720p-i2v",),
    r"^(?=.*hunyuan.?video.?1[._]?5).*720p": ("hunyuan-video-1.5-720p",),
    r"^(?=.*hunyuan.?video.?1[._]?5).*i2v": ("hunyuan-video-1.5-i2v",),
    r"hunyuan.?video.?1[._]?5": ("hunyuan-video-1.5",),
    r"hunyuan.?video.*(i2v|image.to.video)": ("hunyuan-video-i2v",),
    r"hunyuan.?video": ("hunyuan-video",),
    r"wan.*(ti2v|(?<![\d.])5b)": ("wan2.2-ti2v-5b",),
    r"wan.*vace.*1[._]3b": ("wan2.1-vace-1.3b",),
    r"wan.*vace": ("wan2.1-vace-14b", "wan2.1-vace-1.3b"),
    r"^(?=.*wan)(?=.*(a14b|wan.?2[._]?2|(high|low).?noise)).*i2v": ("wan2.2-i2v-a14b",),
    r"wan.*(a14b|(high|low).?noise)|wan.?2[._]?2": ("wan2.2-t2v-a14b", "wan2.2-i2v-a14b"),
    r"wan.*flf2v": ("wan2.1-flf2v-14b",),
    r"wan.*i2v": ("wan2.1-i2v-14b",),
    r"wan.*(1[._]3b|(?<!\d)1b)": ("wan2.1-t2v-1.3b",),
    r"\bwan": ("wan2.1-t2v-14b", "wan2.1-t2v-1.3b", "wan2.1-i2v-14b", "wan2.2-ti2v-5b"),
    r"stable.diffusion.v?1|(?<![a-z])sd.?v?1[._-]?5|v1-5": ("stable-diffusion-1.5",),
}
_COMFYUI_FOLDERS = {
    "predictor": ("diffusion_models", "checkpoints"),
    "ae": ("vae", "checkpoints"),
    "audio_ae": ("vae", "checkpoints"),
    "text_encoder": ("text_encoders",),
    "image_encoder": ("clip_vision",),
}
_SINGLE_FILES = (".safetensors", ".gguf")
_PICKLES = (".pt", ".pth", ".ckpt", ".bin")
_HUB_ID = re.compile(r"\w[\w.\-]*/[\w.\-]+", re.ASCII)
_SHARD = re.compile(r"-\d{5}-of-\d{5}\.safetensors$")


def short_name(text: str | None, depth: int = 2) -> str:
    """The end of a path, since the folders further up say nothing of the model."""
    return "/".join(as_written(text or "").parts[-depth:])[-300:]


def is_file_name(text: str) -> bool:
    return text.lower().endswith(_SINGLE_FILES + _PICKLES)


def presets_for(*names: str | None) -> tuple[str, ...]:
    """The presets that these names fit together. Give the family's name first."""
    text = " ".join(filter(None, names)).lower()[:1000]
    return next((found for pattern, found in _PRESETS.items() if re.search(pattern, text)), ())


def choose_preset(translation: Translation, *names: str | None) -> str | None:
    """Set and return the preset. With None, the reader should set no key of the model."""
    name = " ".join(filter(None, names))[:100]
    if translation.has_workflow:
        translation.leave_out(f"The model {name}: the workflow's takes its place.")
        return None
    if not (presets := presets_for(*names)):
        if name:
            translation.leave_out(f"The model {name}, which mm does not have.")
        return None
    translation.imported.presets = presets
    translation.imported.preset = presets[0]
    return presets[0]


def in_models(translation: Translation, section: str, name: str) -> Path | None:
    if not translation.models:
        return None
    folder = ModelsFolder(translation.models)
    kinds = _COMFYUI_FOLDERS.get(section, ("loras",))
    found = next(filter(None, (folder.find(ModelFile(kind, name)) for kind in kinds)), None)
    return found or next(filter(Path.exists, [folder.root / name]), None)


def set_part(
    translation: Translation, ours: str, table: Table, key: str, text: str | None = None
) -> None:
    """Give our key, such as `ae.from_pretrained`, the file or folder that `key` names.

    A single file that is absent is used once it is there. For anything else that is absent or that
    mm cannot read, the preset's part is downloaded.
    """
    if not (text := text or table.get(key, str)):
        return
    imported = translation.imported
    path, found = translation.locate(table, key, text)
    if not found and (other := in_models(translation, ours.partition(".")[0], path.name)):
        path, found = other, True
    if _SHARD.search(path.name):
        path = path.parent
    suffix = path.suffix.lower()
    if suffix in _PICKLES:
        translation.leave_out(
            f"{table.key(key)}: {path.name} is a pickle, which mm does not load, so the preset's "
            f"is downloaded. To use a .safetensors file of yours, set {ours}."
        )
    elif found:
        translation.set(ours, path)
        if ours == PREDICTOR and path.is_file() and len(imported.presets) > 1:
            imported.preset, differences = closest_preset(imported.presets, path)
            imported.settings |= differences
    else:
        translation.list_missing(path)
        if suffix in _SINGLE_FILES:
            imported.awaited[ours] = path.as_posix()
        else:
            translation.leave_out(
                f"{table.key(key)} is not there, so the preset's weights are downloaded. To use "
                f"yours, set {ours}."
            )


def set_expert(translation: Translation, expert: str, table: Table, key: str) -> None:
    """Train one of Wan 2.2's experts, `high` or `low`, from the file that `key` names."""
    translation.set("predictor.expert", expert)
    set_part(translation, LOW_NOISE if expert == "low" else PREDICTOR, table, key)


def named_expert(text: str | None) -> str | None:
    found = re.findall(r"(?<![a-z])(high|low)(?:[_\- ]?noise|(?![a-z]))", short_name(text).lower())
    return found[-1] if found else None


def set_predictor(
    translation: Translation, table: Table, key: str, noise: tuple[float, float] = (0, 1)
) -> None:
    """Of two experts, one file is the one that its name says, or else its range of `noise`."""
    set_noise_range(translation, noise)
    text = table.get(key, str)
    expert = named_expert(text)
    if not expert and noise != (0, 1):
        expert = "high" if noise[1] == 1 else "low"
    if expert and translation.imported.preset.endswith("a14b"):
        set_expert(translation, expert, table, key)
        if noise == (0, 1):
            translation.leave_out(f"Training the {expert}-noise expert outside its noise levels.")
    else:
        set_part(translation, PREDICTOR, table, key)


def set_whole_model(translation: Translation, table: Table, key: str) -> None:
    """A diffusers pipeline as a folder or a hub id, or one checkpoint with several parts."""
    if not (text := table.get(key, str)):
        return
    path, found = translation.locate(table, key, text)
    if path.suffix.lower() in _SINGLE_FILES:
        parts = ["predictor", "ae", "audio_ae"]
        if translation.imported.preset.startswith("stable-diffusion"):
            parts.append("text_encoder")
        for part in parts:
            if part_in(translation.imported.preset, part):
                set_part(translation, f"{part}.from_pretrained", table, key)
    elif not found and _HUB_ID.fullmatch(text) and not is_file_name(text):
        translation.set("from_pretrained", text)
    else:
        is_pipeline = not found or (path / PIPELINE_INDEX).is_file()
        set_part(translation, "from_pretrained" if is_pipeline else PREDICTOR, table, key)


def part_in(preset: str, part: str) -> str | None:
    """The key of a part such as `text_encoder.1` in this preset, or None if it has no such part."""
    section, _, index = part.partition(".")
    held = preset_tree(preset).get(section)
    if isinstance(held, list):
        return f"{section}.{index or 0}" if int(index or 0) < len(held) else None
    return section if held and index in ("", "0") else None


def set_fp8(translation: Translation, file_name: str | None) -> None:
    """Keep the frozen weights in fp8, unless their file is quantised already."""
    if not re.search(r"fp8|int8|fp4|gguf", short_name(file_name, 1).lower()):
        translation.set("predictor.quantize", "fp8")
