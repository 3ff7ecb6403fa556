"""CSV, TSV, JSON, JSONL and Parquet as a stream of rows. No file is held in memory whole."""

import csv
import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

from mm.common.errors import UserError, first_line
from mm.common.files import MIB
from mm.common.text import open_text, read_text
from mm.config.datasets import DatasetConfig
from mm.data.sources.columns import Columns, NoManifest, as_captions
from mm.media.base import is_media

# Column names, their values, and what is wrong with the row, if anything.
Row = tuple[tuple[str, ...], Sequence[Any], str | None]

MAX_ROW_BYTES = 4 * MIB
MAX_JSON_OBJECT_BYTES = 256 * MIB  # unlike a list, one object has to be read whole
_SEPARATORS = ",;\t|"
_TITLE_ROWS = 50
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


class _Number(str):
    """A JSON number as it is written, so that the caption 1.50 stays "1.50"."""


_JSON = json.JSONDecoder(parse_int=_Number, parse_float=_Number, strict=False)


def as_value(cell: Any) -> Any:
    """A cell as plain JSON values, with its numbers as numbers. Other types become text."""
    if isinstance(cell, _Number):
        return json.loads(cell)
    if isinstance(cell, list | tuple):
        return list(map(as_value, cell))
    if isinstance(cell, dict):
        return {str(key): as_value(value) for key, value in cell.items()}
    return cell if isinstance(cell, int | float | None) else str(cell)


def lines_of(file: IO[str], path: Path) -> Iterator[str]:
    while line := file.readline(MAX_ROW_BYTES):
        if len(line) == MAX_ROW_BYTES:
            raise UserError(f"{path} has a row above the limit of {MAX_ROW_BYTES // MIB} MiB.")
        yield line


def _find_header(path: Path, dataset: DatasetConfig) -> tuple[int, str, tuple[str, ...]]:
    """(line number, separator, names) of the first line with a file and a caption column."""
    best: Columns | None = None
    lone = None
    with open_text(path, dataset.encoding) as file:
        for number, line in enumerate(islice(lines_of(file, path), _TITLE_ROWS), 1):
            for separator in _SEPARATORS if line.strip() else "":
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                columns = Columns(tuple(cell.strip() for cell in cells), dataset)
                # Alone on its line, a word such as "Video" is more likely a title.
                if columns.complete and len(cells) == 1:
                    lone = lone or (number, separator, tuple(columns.names))
                elif columns.complete:
                    return number, separator, tuple(columns.names)
                if best is None or _promise(columns) > _promise(best):
                    best = columns
    if lone:
        return lone
    raise best.explain(path) if best else NoManifest(f"{path} is empty.")


def _promise(columns: Columns) -> tuple[bool, bool]:
    return bool(columns.paths or columns.captions), len(columns.names) > 1


def _delimited(path: Path, dataset: DatasetConfig) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    header_line, separator, names = _find_header(path, dataset)

    places = Columns(names, dataset).paths

    def is_row(line: str) -> bool:
        cells = line.split(separator)
        return len(cells) == len(names) and any(is_media(cells[i].strip()) for i in places)

    def remembered(lines: Iterator[str], taken: list[str]) -> Iterator[str]:
        for line in lines:
            taken.append(line)
            yield line

    def rows(quoting: Any) -> Iterator[Row]:
        with open_text(path, dataset.encoding) as file:
            taken: list[str] = []
            body = remembered(islice(lines_of(file, path), header_line, None), taken)
            reader = csv.reader(
                body, delimiter=separator, skipinitialspace=True, strict=True, quoting=quoting
            )
            line = header_line + 1
            try:
                for cells in reader:
                    # Two stray quotes can pair up, and swallow the rows between them.
                    if len(taken) > 1 and sum(map(is_row, taken)) > 1:
                        raise csv.Error("a quoted cell holds the next row")
                    taken.clear()
                    problem = None
                    if len(cells) != len(names):
                        if "".join(cells[len(names) :]).strip():
                            problem = (
                                f"bad row: line {line} of {path.name} has more cells than the "
                                f"header; put quotes around text that holds {separator!r}"
                            )
                        cells = (cells + [""] * len(names))[: len(names)]
                    if cells[0] != names[0] or tuple(cells) != names:  # joined files repeat it
                        yield names, cells, problem
                    line = header_line + reader.line_num + 1
            except csv.Error as error:
                raise UserError(
                    f'{path}, line {line}: its quotes do not pair up ({error}). Write "" for a '
                    "quote inside quoted text."
                ) from None

    if separator == "\t":  # spreadsheets quote tab-separated text, and scripts do not
        try:
            for _ in rows(csv.QUOTE_MINIMAL):
                pass
        except UserError:
            return rows(csv.QUOTE_NONE)
    return rows(csv.QUOTE_MINIMAL)


def _object_row(item: Any, path: Path) -> Row:
    if not isinstance(item, dict):
        raise NoManifest(f"{path} should list objects with a file and a caption, not {item!r:.40}.")
    return tuple(item), tuple(item.values()), None


def _not_json(path: Path, line: int, error: Exception) -> UserError:
    too_deep = isinstance(error, RecursionError)
    cause = "it is nested too deeply" if too_deep else getattr(error, "msg", error)
    return UserError(f"{path}, line {line}: not valid JSON ({cause}).")


def _json_lines(path: Path, dataset: DatasetConfig) -> Iterator[Row]:
    with open_text(path, dataset.encoding) as file:
        for number, line in enumerate(lines_of(file, path), 1):
            if line := line.strip().lstrip("\ufeff"):
                try:
                    item = _JSON.decode(line)
                except (ValueError, RecursionError) as error:
                    raise _not_json(path, number, error) from None
                yield _object_row(item, path)


def _json(path: Path, dataset: DatasetConfig) -> Iterator[Row]:
    """A list, an object or lines of objects, whatever the file is called."""
    with open_text(path, dataset.encoding) as file:
        text = file.read(MIB)
        if text.lstrip().startswith("["):
            yield from _json_list(file, text, path)
            return
    named = path.suffix.lower() != ".json" and not re.match(r"\s*\{[ \t]*\n", text)
    if named or re.match(r"\s*\{.*\}\s*\n\s*\{", text):
        yield from _json_lines(path, dataset)
        return
    try:
        whole = _JSON.decode(read_text(path, MAX_JSON_OBJECT_BYTES, dataset.encoding))
    except (json.JSONDecodeError, RecursionError) as error:
        raise _not_json(path, getattr(error, "lineno", 1), error) from None
    for item in _items_of(whole, dataset):
        yield _object_row(item, path)


def _items_of(whole: Any, dataset: DatasetConfig) -> list[Any]:
    """From {"a.mp4": caption or fields, ...}, {"data": [rows]}, or a single row."""
    if not isinstance(whole, dict):
        return [whole]
    path, caption = dataset.path_column or "path", dataset.caption_column or "caption"
    # kohya's keys may lack their suffix.
    kohya = all(isinstance(v, dict) and v.keys() & {"caption", "tags"} for v in whole.values())
    if whole and (kohya or all(map(is_media, whole))):
        return [
            (_with_tags(value) if isinstance(value, dict) else {caption: value}) | {path: name}
            for name, value in whole.items()
        ]
    lists = [v for v in whole.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return lists[0] if len(lists) == 1 else [whole]


def _with_tags(fields: dict[str, Any]) -> dict[str, Any]:
    """kohya trains on the caption followed by the tags."""
    if not fields.get("tags") or not isinstance(caption := fields.get("caption") or "", str):
        return fields
    rest = {key: value for key, value in fields.items() if key != "tags"}
    return rest | {"caption": ", ".join(filter(None, [caption, *as_captions(fields["tags"])]))}


def _json_list(file: IO[str], text: str, path: Path) -> Iterator[Row]:
    position, lines_before = text.index("[") + 1, 0
    while True:
        gap = _BETWEEN_ITEMS.match(text, position)
        position = gap.end() if gap else position
        if text.startswith("]", position):
            if (text[position + 1 :] + file.read(MIB)).strip():
                raise UserError(f"{path} goes on after its list ends. Join the lists into one.")
            return
        try:
            item, position = _JSON.raw_decode(text, position)
        except (json.JSONDecodeError, RecursionError) as error:
            # The item may only be cut by the end of the buffer.
            more = file.read(MIB) if len(text) - position < MAX_ROW_BYTES else ""
            if not more:
                raise _not_json(path, lines_before + getattr(error, "lineno", 1), error) from None
            lines_before += text.count("\n", 0, position)
            text, position = text[position:] + more, 0
        else:
            yield _object_row(item, path)


def _parquet(path: Path, dataset: DatasetConfig, every_column: bool = False) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=MIB, pre_buffer=False) as file:
            columns = Columns(file.schema_arrow.names, dataset)
            if not columns.complete:
                raise columns.explain(path)
            names = tuple(columns.names[index] for index in columns.used)
            if every_column:  # apart from embedded files
                fields = (field for field in file.schema_arrow if "binary" not in str(field.type))
                names = tuple(dict.fromkeys([*names, *(field.name for field in fields)]))
            types = (str(field.type) for field in file.schema_arrow if field.name in names)
            rows = 16 if any("binary" in kind for kind in types) else 4096  # It may embed sound.
            for batch in file.iter_batches(rows, columns=list(names), use_threads=False):
                for values in zip(*(batch[name].to_pylist() for name in names), strict=True):
                    yield names, values, None
    except (pyarrow.ArrowException, OSError) as error:
        raise UserError(f"Cannot read {path}: {first_line(error)}") from None


READERS: dict[str, Callable[[Path, DatasetConfig], Iterator[Row]]] = {
    ".csv": _delimited,
    ".tsv": _delimited,
    ".json": _json,
    ".jsonl": _json,
    ".ndjson": _json,
    ".parquet": _parquet,
}


def is_delimited(path: Path) -> bool:
    return READERS.get(path.suffix.lower(), _delimited) is _delimited


def read_rows(path: Path, dataset: DatasetConfig, every_column: bool = False) -> Iterator[Row]:
    """Any other suffix is delimited text: Excel saves its Unicode tables as .txt."""
    if path.suffix.lower() == ".parquet":  # the one format whose unused columns can be skipped
        return _parquet(path, dataset, every_column)
    return READERS.get(path.suffix.lower(), _delimited)(path, dataset)
