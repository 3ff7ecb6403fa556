"""Hands each of a trainer's files to its reader."""

from collections.abc import Callable, Mapping
from pathlib import Path

from mm.common.errors import UserError
from mm.config.foreign import Format, format_of
from mm.importing.imported import Imported
from mm.importing.trainers import diffusion_pipe, kohya, musubi
from mm.importing.trainers.ai_toolkit import reader as ai_toolkit
from mm.importing.trainers.ltx import reader as ltx
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation

Reader = Callable[[Translation, Table], None]

TRAINING_READERS: dict[Format, Reader] = {
    Format.MUSUBI: musubi.read_training,
    Format.KOHYA: kohya.read_training,
    Format.PIPE: diffusion_pipe.read_training,
    Format.AI_TOOLKIT: ai_toolkit.read,
    Format.LTX: ltx.read,
}
DATASET_READERS: dict[Format, Reader] = {
    Format.MUSUBI_DATASET: musubi.read_datasets,
    Format.KOHYA_DATASET: kohya.read_datasets,
    Format.PIPE_DATASET: diffusion_pipe.read_datasets,
}


def read(files: Mapping[Path, Format], imported: Imported, models: Path | None) -> None:
    """One training config at most, and any dataset configs, which replace the data it names."""
    datasets = [path for path, kind in files.items() if kind in DATASET_READERS]
    configs = [path for path in files if path not in datasets]
    if len(configs) > 1:
        raise UserError(f"{configs[0]} and {configs[1]} are both training configs. Give one.")
    translation = Translation(imported, models, has_dataset_file=bool(datasets))
    for path in configs:
        TRAINING_READERS[files[path]](translation, translation.open(path))
    for path in (*translation.dataset_files, *datasets):
        if path.is_dir():
            kohya.read_folder(translation, path)
            continue
        table = translation.open(path)
        if (kind := format_of(table.values)) is None or kind not in DATASET_READERS:
            raise UserError(f"{path}, which {configs[0]} names as its data, lists no datasets.")
        DATASET_READERS[kind](translation, table)
    translation.finish()
