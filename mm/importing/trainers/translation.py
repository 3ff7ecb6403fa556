"""What the readers of trainers' configs write into: the settings, the sources and the notes."""

from pathlib import Path
from typing import Any

from mm.common.errors import UserError
from mm.common.text import read_text
from mm.config.foreign import parse_foreign
from mm.config.sources import MAX_BYTES
from mm.importing.imported import Imported
from mm.importing.trainers.paths import as_written, is_foreign, locate
from mm.importing.trainers.table import Table

MAX_SOURCES = 1000


class Translation:
    def __init__(self, imported: Imported, models: Path | None, has_dataset_file: bool) -> None:
        self.imported = imported
        self.models = models
        self.has_dataset_file = has_dataset_file  # It replaces any data that a config names.
        self.has_workflow = bool(imported.preset)  # It replaces any model that a config names.
        self.arguments: Table | None = None  # a `--config_file`, on which datasets fall back
        self.dataset_files: list[Path] = []  # that a training config names
        self.accumulation = 1  # passes in a step, by which a dataset's batch size is multiplied
        self._tables: list[Table] = []

    def open(self, path: Path) -> Table:
        """A file whose unused keys are listed at the end."""
        tree = parse_foreign(read_text(path, MAX_BYTES), path)
        if not isinstance(tree, dict):
            raise UserError(f"{path} should hold keys and their values.")
        return self.track(Table(tree, path))

    def track(self, table: Table) -> Table:
        self._tables.append(table)
        return table

    def set(self, key: str, value: Any) -> None:
        """Set one of our dotted keys, unless the value is None."""
        if value is not None:
            self.imported.settings[key] = _as_stored(value)

    def leave_out(self, sentence: str) -> None:
        self.imported.leave_out(sentence)

    def advise(self, sentence: str) -> None:
        if sentence not in self.imported.advice:
            self.imported.advice.append(sentence)

    def locate(self, table: Table, key: str, text: str) -> tuple[Path, bool]:
        """The place of `text`, which is the value of `key`, and whether anything is there."""
        try:
            if not text.replace("\u3000", " ").replace("\xa0", " ").isprintable():
                raise ValueError("holds a line break or a tab. Put the path in single quotes")
            path, found = locate(text, table.file)
        except ValueError as error:
            raise table.error(key, str(error)) from None
        if found and is_foreign(text):
            self.advise(f"{as_written(text)} is another system's path. It is taken to be {path}.")
        return path, found

    def path(self, table: Table, key: str, text: str | None = None) -> Path | None:
        """The key's file or folder. One that is not there is listed as missing, and still used."""
        if not (text := text or table.get(key, str)):
            return None
        path, found = self.locate(table, key, text)
        if not found:
            self.list_missing(path)
        return path

    def list_missing(self, path: Path) -> None:
        if path not in self.imported.missing:
            self.imported.missing.append(path)

    def sources(self, key: str = "data.path") -> list[dict[str, Any]]:
        return list(self.imported.settings.get(key, []))

    def add_source(
        self, path: Path, *, into: str = "data.path", repeats: float = 1, **keys: Any
    ) -> dict[str, Any] | None:
        """Add an item to `data.path`, and return it. Keys that are None are left out."""
        if repeats <= 0:
            self.leave_out(f"{path}, since it has no repeats.")
            return None
        whole = max(1, round(repeats))
        if whole != repeats:
            self.leave_out(f"{path} has {repeats:g} repeats. mm's are whole, so it gets {whole}.")
        keys = {"path": path, "repeats": whole if whole > 1 else None, **keys}
        source = {key: _as_stored(value) for key, value in keys.items() if value is not None}
        sources = self.imported.settings.setdefault(into, [])
        if len(sources) == MAX_SOURCES:
            raise UserError(f"The datasets are more than the limit of {MAX_SOURCES} sources.")
        sources.append(source)
        return source

    def finish(self) -> None:
        for table in self._tables:
            if unused := list(table.unused()):
                self.leave_out(f"From {table.file.name}: {', '.join(unused)}.")


def _as_stored(value: Any) -> Any:
    return value.as_posix() if isinstance(value, Path) else value
