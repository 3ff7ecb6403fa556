"""Text in the cells of a CSV file, where everything is a string and spreadsheets guess types."""

import ast
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress

_STRING = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_LIST = re.compile(rf"\s*\[\s*(?:(?:{_STRING})\s*,?\s*)*+\]\s*")
# What a spreadsheet converts. These may only grow: `unguarded` must undo every guard ever written.
_FORMULA = re.compile(r"\s*[=+\-@'\uff1d\uff0b\uff0d\uff20].*", re.S)
_NUMBER = re.compile(r"[\W\d]*(?:[ap]m|e[\W\d]*)?", re.I)
_ERROR = re.compile(r"#\S+|err:\d+", re.I)  # such as #N/A, #WERT! and #¡DIV/0!
_BOOLEANS = (
    "true false wahr falsch vrai faux verdadero verdadeiro falso vero waar onwaar prawda fałsz "
    "pravda nepravda sant sand sann falskt falsk usann tosi epätosi igaz hamis истина ложь"
)
# The words that may stand beside the digits of a date, a time or an amount. A name may be cut
# short, to no fewer than three letters.
_NAMES = (
    "january february march april may june july august september october november december "
    "monday tuesday wednesday thursday friday saturday sunday "
    "januar jänner februar märz mrz mai juni juli oktober dezember "
    "janvier février mars avril juin juillet août septembre octobre novembre décembre "
    "enero febrero marzo abril mayo junio julio agosto septiembre octubre noviembre diciembre "
    "janeiro fevereiro março maio junho julho setembro outubro novembro dezembro "
    "gennaio febbraio aprile maggio giugno luglio settembre ottobre dicembre "
    "januari februari maart mrt mei maj marts augustus augusti desember "
    "январь февраль март апрель май июнь июль август сентябрь октябрь ноябрь декабрь "
    "января февраля марта апреля мая июня июля августа сентября октября ноября декабря"
)
_MARKS = (
    "am pm a p m t z utc gmt e st nd rd th of de г 年 月 日 時 时 分 秒 년 월 일 "  # noqa: RUF001
    "usd eur gbp chf r kr zł kč ft руб"  # noqa: RUF001
)
_BOOLEAN_WORDS = frozenset(_BOOLEANS.split())
_NUMBER_WORDS = frozenset(
    [*_MARKS.split(), *(name[:end] for name in _NAMES.split() for end in range(3, len(name) + 1))]
)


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


def _is_converted(text: str) -> bool:
    """Whether a spreadsheet may take it for a formula, number, date, error or boolean."""
    if _FORMULA.fullmatch(text) or _NUMBER.fullmatch(text):
        return True
    text = text.strip().lower()
    if text in _BOOLEAN_WORDS or _ERROR.fullmatch(text):
        return True
    words = (match[0] for match in re.finditer(r"[^\W\d]+", text))
    return all(word in _NUMBER_WORDS for word in words) and bool(re.search(r"\d", text))


def guarded(text: str) -> str:
    """An apostrophe in front keeps it text in a spreadsheet."""
    return f"'{text}" if text and _is_converted(text) else text


def unguarded(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and cell == guarded(cell[1:]) else cell
