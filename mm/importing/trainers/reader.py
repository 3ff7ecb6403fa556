"""Hands each of a trainer's files to its reader."""

from collections.abc import Callable, Mapping
from pathlib import Path

from mm.common.errors import UserError
from mm.config.foreign import Format
from mm.importing.imported import Imported
from mm.importing.trainers.table import Table
from mm.importing.trainers.translation import Translation

Reader = Callable[[Translation, Table], None]

TRAINING_READERS: dict[Format, Reader] = {}
DATASET_READERS: dict[Format, Reader] = {}


def read(files: Mapping[Path, Format], imported: Imported, models: Path | None) -> None:
    """One training config at most, and any dataset configs, which replace the data it names."""
    datasets = [path for path, kind in files.items() if kind in DATASET_READERS]
    configs = [path for path in files if path not in datasets]
    if len(configs) > 1:
        raise UserError(f"{configs[0]} and {configs[1]} are both training configs. Give one.")
    translation = Translation(imported, models, has_dataset_file=bool(datasets))
    for path in configs:
        TRAINING_READERS[files[path]](translation, translation.open(path))
    for path in datasets:
        DATASET_READERS[files[path]](translation, translation.open(path))
    translation.finish()
