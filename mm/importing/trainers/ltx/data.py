"""The dataset file that the trainer's latents came from, and the conditions that it trains."""

from contextlib import suppress
from pathlib import Path

from mm.common.errors import UserError, some
from mm.config.datasets import DatasetConfig
from mm.data.sources.manifests import listed_in
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation

_ROOT = "preprocessed_data_root"
_PRECOMPUTED = ".precomputed"
_FRAMES_IN_LATENT = 8


def _is_dataset_file(path: Path) -> bool:
    if path.suffix.lower() in (".json", ".jsonl", ".csv") and path.is_file():
        with suppress(UserError):
            return any(True for _ in listed_in(path, DatasetConfig(path=path.as_posix())))
    return False


def _dataset_files(folder: Path) -> list[Path]:
    found = []
    with suppress(OSError):
        found = list(filter(_is_dataset_file, sorted(folder.iterdir())))
    return [path for path in found if path.stem.lower() == "dataset"] or found


def read_data(translation: Translation, data: Table) -> None:
    """The trainer's script writes its latents beside the dataset file, unless told otherwise."""
    data.ignore("num_dataloader_workers")
    text = data.get(_ROOT, str)
    if translation.has_dataset_file or not text:
        return
    root, _ = translation.locate(data, _ROOT, text)
    folders = [root]
    if root.name == _PRECOMPUTED:
        beside = text.rstrip("/\\").removesuffix(_PRECOMPUTED) or "."
        folders = [root.parent if root.is_dir() else translation.locate(data, _ROOT, beside)[0]]
    elif not (root / _PRECOMPUTED).exists() and (root / "conditions").exists():
        folders.append(root.parent)
    found = next(filter(None, map(_dataset_files, folders)), [])
    if len(found) == 1:
        translation.add_source(found[0])
        translation.advise(
            f"mm encodes the clips itself, so it reads {found[0]} in place of the trainer's "
            "latents. If you preprocessed with a trigger word, set data.trigger."
        )
        return
    seen = f"no dataset file was found in {folders[0]}"
    if found:
        seen = f"it may have come from any of {some([path.name for path in found], 5)}"
    translation.leave_out(
        f"data.{_ROOT}: mm cannot use the trainer's latents, and {seen}. Set data.path to the "
        "JSON, JSONL or CSV file that you preprocessed, and data.trigger to any trigger word."
    )


def read_older_conditions(translation: Translation, conditioning: Table) -> None:
    conditioning.ignore("reference_latents_dir")
    chance = conditioning.get("first_frame_conditioning_p", float, 0.1)
    translation.set("conditions.first_frame", chance)
    translation.set("conditions.reference", 0)
    if conditioning.get("mode", str) == "reference_video":
        translation.leave_out(
            "The reference videos, so this config trains no IC-LoRA. mm gives references to "
            "LTX-2, and not to LTX-Video."
        )


def read_strategy(translation: Translation, strategy: Table) -> None:
    name = strategy.get("name", str, "text_to_video")
    if name == "flexible":
        _read_flexible(translation, strategy)
        return
    if name not in ("text_to_video", "video_to_video"):
        raise strategy.error("name", "should be flexible, text_to_video or video_to_video")
    strategy.ignore("audio_latents_dir", "reference_latents_dir")
    chance = strategy.get("first_frame_conditioning_p", float, 0.1)
    translation.set("conditions.first_frame", chance)
    translation.set("conditions.reference", 1 if name == "video_to_video" else 0)
    translation.set("conditions.mask", 0)
    if not strategy.get("with_audio", bool):
        _without_sound(translation)


def _without_sound(translation: Translation) -> None:
    translation.set("diffusion.audio_weight", 0)
    translation.leave_out(
        "Training with no sound at all. mm still gives the model a clip's noised sound, with no "
        "loss on it. diffusion.audio_weight=1 trains it."
    )


def _read_flexible(translation: Translation, strategy: Table) -> None:
    video = strategy.table("video")
    audio = strategy.table("audio")
    for stream in (video, audio):
        stream.ignore("latents_dir")
    if not video.get("is_generated", bool):
        translation.leave_out(
            "Training the sound alone, or for a given video. mm has no such task, so this config "
            "trains picture and sound from the caption."
        )
    if not audio.values:
        _without_sound(translation)
    elif not audio.get("is_generated", bool):
        translation.set("diffusion.audio_weight", 0)
        translation.leave_out(
            "Training the video for a given sound. mm has no such task, so this config trains the "
            "picture from the caption."
        )
    if audio.get("conditions", list):
        translation.leave_out("The conditions on the sound. mm always makes the whole track.")
    _read_video_conditions(translation, video.tables("conditions"))


def _read_video_conditions(translation: Translation, conditions: list[Table]) -> None:
    chances: dict[str, float] = {}
    for condition in conditions:
        kind = condition.get("type", str, "")
        chance = condition.get("probability", float, 1.0)
        if kind in ("first_frame", "prefix", "reference", "mask") and kind not in chances:
            chances[kind] = chance
            condition.ignore("latents_dir", "mask_dir")
            if kind == "prefix":
                latents = condition.get("temporal_boundary", int, 1)
                translation.set("conditions.extend_frames", (latents - 1) * _FRAMES_IN_LATENT + 1)
        else:
            condition.ignore_all()
            translation.leave_out(f"{condition.name}: this {kind[:20]} has no counterpart.")
    # The trainer draws each condition apart, and a prefix holds the first frame too.
    extend = chances.get("prefix", 0.0)
    first_frame = round(chances.get("first_frame", 0.0) * (1 - extend), 6)
    translation.set("conditions.first_frame", first_frame or None)
    translation.set("conditions.extend", extend or None)
    translation.set("conditions.reference", chances.get("reference", 0))
    translation.set("conditions.mask", chances.get("mask", 0))
