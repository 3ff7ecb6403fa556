"""Text in the cells of a CSV file, where everything is a string and spreadsheets guess types."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress

_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_LIST = re.compile(rf"\s*\[\s*(?:(?:{_STRING})\s*,?\s*)*+\]\s*")
# A formula; or what has too few letters to be safe from becoming a number, a date or a flag.
_AT_RISK = re.compile(r"\s*[=+\-@'].*|[\W\d]*(?:[ap]m|e[\W\d]*)?|true|false", re.I | re.S)


def listed(cell: str) -> list[str]:
    """The items of a list as JSON, pandas or NumPy write one. Any other text is one item."""
    if "[" in cell and _LIST.fullmatch(cell):
        with suppress(ValueError):
            return list(json.loads(cell))
        with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) for item in re.findall(_STRING, cell)]
    return [cell]


def as_cell(items: Sequence[str]) -> str:
    """The inverse of `listed`."""
    plain = len(items) < 2 and not any(_LIST.fullmatch(item) or "\n" in item for item in items)
    return "".join(items) if plain else json.dumps(list(items), ensure_ascii=False)


def guarded(text: str) -> str:
    """An apostrophe in front keeps it text in a spreadsheet."""
    return f"'{text}" if text and _AT_RISK.fullmatch(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell == guarded(cell[1:]) else cell
