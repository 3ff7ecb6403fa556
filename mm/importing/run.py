"""`mm import`: reads another program's files, and writes them as a config."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from mm.common.errors import UserError
from mm.common.outputs import Ledger
from mm.common.progress import Progress, silent
from mm.common.terminal import command_line
from mm.common.text import read_text
from mm.config.foreign import Format, format_of, parse_foreign
from mm.config.sources import MAX_BYTES
from mm.importing.comfyui import reader as comfyui
from mm.importing.epochs import count_epochs
from mm.importing.imported import Imported
from mm.importing.trainers import reader as trainers
from mm.importing.writing import as_tree, as_yaml
from mm.loading.resolve import load_config

_EXAMPLE_PRESET = "wan2.1-t2v-1.3b"


def import_files(
    files: Sequence[Path], output: Path, models: Path | None = None, progress: Progress = silent
) -> Imported:
    """A config that does not load is written too, since an edit may mend it."""
    if output.suffix.lower() not in (".yaml", ".yml"):
        raise UserError(f"--output: {output} should end in .yaml.")
    if models and not models.is_dir():
        raise UserError(f"--models: {models} is not a folder.")
    formats = {path: _format(path) for path in files}
    workflows = [path for path in files if formats[path] is Format.COMFYUI]
    if len(workflows) > 1:
        raise UserError(f"A config comes from one workflow, and {len(workflows)} files were given.")
    # People add their training settings to the config, so only an unedited one is replaced.
    ledger = Ledger.outside(output.parent, "--output")
    if not ledger.may_write(output):
        raise UserError(
            f"--output: {output} exists, and is not as mm import left it. Choose another name."
        )
    imported = comfyui.read(workflows[0], models) if workflows else Imported()
    if others := {path: kind for path, kind in formats.items() if path not in workflows}:
        trainers.read(others, imported, models)
        is_data_alone = all(kind in trainers.DATASET_READERS for kind in others.values())
        _complete(imported, output, is_data_alone, progress)
    with ledger.replacing(output) as scratch:
        scratch.write_text(as_yaml(imported, ", ".join(path.name for path in files)), "utf-8")
    try:
        load_config(output)
    except UserError as error:
        imported.problem = str(error)
    return imported


def _format(path: Path) -> Format:
    """What is no trainer's goes to the reader of workflows, which also takes videos."""
    if path.is_dir():
        return Format.KOHYA_DATASET
    if not path.is_file():
        raise UserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}.")
    if path.suffix.lower() not in (".toml", ".yaml", ".yml"):  # The content tells.
        with suppress(UserError):
            return format_of(parse_foreign(read_text(path, MAX_BYTES), path)) or Format.COMFYUI
        return Format.COMFYUI
    tree = parse_foreign(read_text(path, MAX_BYTES), path)
    if found := format_of(tree):
        return found
    if isinstance(tree, dict) and {"general", "datasets", "resolutions"} & set(tree):
        raise UserError(
            f"{path} names no folder of data. musubi-tuner has image_directory or video_directory "
            "in [[datasets]], kohya has image_dir in [[datasets.subsets]], and diffusion-pipe has "
            "path in [[directory]]."
        )
    hint = "" if path.suffix.lower() == ".toml" else " A config of mm needs no import."
    raise UserError(
        f"{path} names no dataset or model as musubi-tuner, kohya's sd-scripts, diffusion-pipe, "
        f"ai-toolkit or the LTX trainer does.{hint}"
    )


def _complete(imported: Imported, output: Path, is_data_alone: bool, progress: Progress) -> None:
    """Turn epochs into steps, and say what to type next."""
    if imported.in_epochs:
        sections = as_tree(imported)
        batch = {"global_batch_size": imported.settings.get("train.global_batch_size", 1)}
        config = None
        with suppress(UserError):
            tree = {"data": sections.get("data", {}), "train": batch}
            config = load_config([imported.preset] if imported.preset else [], tree)
        count_epochs(imported, config, progress)
    words = [str(output)]
    if not imported.preset:
        words.insert(0, _EXAMPLE_PRESET)
        if "train.global_batch_size" in imported.settings:
            imported.settings["train.micro_batch_size"] = 1  # A preset's may not divide the batch.
        imported.advice.append(
            f"Put your model's preset, such as {_EXAMPLE_PRESET}, before this config in a "
            "command. mm train --help lists the presets."
        )
    if is_data_alone:
        words.append("lora.rank=16")
    if "data.path" not in imported.settings:
        words.append("data.path=FOLDER")
    imported.commands.append(f"To see what would train: {command_line(['mm', 'check', *words])}")
    imported.commands.append(f"To train: {command_line(['mm', 'train', *words])}")
