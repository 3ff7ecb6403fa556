"""The times, frames and crop that a manifest's row gives, in their usual spellings."""

import math
import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from mm.media.span import Crop, Span

MAX_SECONDS = 1e7
_SIDES = {"start": "start|begin|in|from", "end": "end|stop|out|to"}
_OF = "(?:clip|segment|scene|shot|video|trim)?"
_UNITS = {  # the first that a row fills wins
    "seconds": (
        "{of}(?:{side})(?:time|timestamp|timecode|ts|tc|point)?(?:s|secs?|seconds?)?"
        "|(?:t|time|timestamp|timecode)(?:{side})"
    ),
    "ms": "{of}(?:{side})(?:time|timestamp)?(?:ms|msecs?|millis|milliseconds)",
    "frames": "{of}(?:{side})frame(?:idx|index|id|no|num|number)?|frame(?:{side})",
}
_PAIRS = {
    "seconds": ("timestamp", "timestamps", "timerange", "span", "segment"),
    "frames": ("cut", "framerange"),
}
_ORDINARY_WORDS = ("in", "out", "from", "to")  # these count only where they hold a time
_NUMBER = r"\d{1,12}(?:[.,]\d+)?"
_CLOCK = re.compile(rf"(?:(\d{{1,6}}):)?(\d{{1,6}}):({_NUMBER})")
_SMPTE = re.compile(r"(\d\d?):(\d\d):(\d\d):(\d{1,3})")
_SPELLED = re.compile(
    rf"(?:({_NUMBER})h)?(?:({_NUMBER})m(?:in)?)?(?:({_NUMBER})(?:s|secs?|seconds?))?"
)
_IN_A_LIST = re.compile(r"(?:(?<![\d ])-|(?<=, )-)?\d[\d:.]*")

Time = tuple[float, int | None]  # as in `Span`


def is_blank(value: Any) -> bool:
    return str(value).strip().lower() in ("", "none", "null", "nan", "nat", "n/a", "-", "[]")


def parse_time(value: Any, unit: str = "seconds") -> Time:
    """Raises `ValueError` if it is no time."""
    text = "".join(unicodedata.normalize("NFKC", str(value)).lower().split())
    if unit == "seconds" and (code := _SMPTE.fullmatch(text)):
        return _seconds(code.groups()[:3]), int(code[4])
    if unit == "seconds" and text and (parts := _CLOCK.fullmatch(text) or _SPELLED.fullmatch(text)):
        number = _seconds(parts.groups())
    else:
        number = float(text.replace(",", ".") if unit == "seconds" else text)
    if not abs(number) < MAX_SECONDS * (1 if unit == "seconds" else 1000):
        raise ValueError(text)
    if unit == "frames" and not number.is_integer():
        raise ValueError(text)
    return (
        (0.0, int(number)) if unit == "frames" else (number / (1000 if unit == "ms" else 1), None)
    )


def _seconds(parts: Sequence[str | None]) -> float:
    hours, minutes, seconds = (float((part or "0").replace(",", ".")) for part in parts)
    return 3600 * hours + 60 * minutes + seconds


def parse_crop(value: Any) -> Crop | None:
    """[left, right, top, bottom], FFmpeg's width:height:x:y, or an object with such names."""
    if not re.search(r"\d", text := str(value)):  # a word, such as "center"
        return None
    named = dict(re.findall(r"""(\w+)['"]?\s*[:=]\s*['"]?(-?[\d.]+)""", text.lower()))
    numbers = [round(float(number)) for number in re.findall(r"-?\d{1,9}(?:\.\d+)?", text)]
    sides = {name[0]: round(float(number)) for name, number in named.items() if name.isalpha()}
    if sides.keys() == set("xywh"):
        numbers = [sides["x"], sides["x"] + sides["w"], sides["y"], sides["y"] + sides["h"]]
    elif sides.keys() == set("lrtb"):
        numbers = [sides[side] for side in "lrtb"]
    elif re.fullmatch(r"\s*(crop=)?\d+(:\d+){3}\s*", text) and len(numbers) == 4:
        width, height, x, y = numbers
        numbers = [x, x + width, y, y + height]
    elif re.search("[a-z]", text, re.I):
        raise ValueError(text)
    left, right, top, bottom = numbers
    if not (0 <= left < right and 0 <= top < bottom):
        raise ValueError(text)
    return Crop(left, right, top, bottom)


class SpanColumns:
    def __init__(self, names: Sequence[str]) -> None:
        """The names are in lower case, without spaces or underscores."""
        self.names = names = [re.sub(r"[()\[\]]", "", name) for name in names]
        self._sides = {
            side: [
                (index, unit)
                for unit, pattern in _UNITS.items()
                for index, name in enumerate(names)
                if re.fullmatch(pattern.format(of=_OF, side=words), name)
            ]
            for side, words in _SIDES.items()
        }
        self._pairs = [(i, u) for u in _PAIRS for i, name in enumerate(names) if name in _PAIRS[u]]
        self._crop = [index for index, name in enumerate(names) if name == "crop"]
        self._length = [i for i, name in enumerate(names) if name in ("duration", "length")]
        timed = [i for i, _ in (*self._sides["start"], *self._sides["end"], *self._pairs)]
        self.used = [*timed, *self._crop, *(self._length if timed else ())]

    def read(self, row: Sequence[Any]) -> Span:
        """Raises `ValueError` with a reason to skip the row."""
        start, end = self._side("start", row), self._side("end", row)
        if not (start or end):
            start, end = self._pair(row)
        elif start and not end and start[1] is None and self._length:
            with suppress(ValueError):
                end = start[0] + parse_time(row[self._length[0]])[0], None
        if end and min(end[0], end[1] or 0) < 0:  # -1 for the file's end
            end = None
        start, end = start or (0.0, None), end or (math.inf, None)
        ordered = (start[1] is None) != (end[1] is None) or start < end
        if min(start[0], start[1] or 0) < 0 or not ordered:
            raise ValueError("bad span: it should start at 0 or later, and end after that")
        try:
            crop = parse_crop(row[self._crop[0]]) if self._crop else None
        except (ValueError, OverflowError):
            raise ValueError(
                f"bad crop: {str(row[self._crop[0]])[:60]!r} should be [left, right, top, bottom] "
                "or width:height:x:y, in pixels"
            ) from None
        return Span(start[0], end[0], crop, start[1], end[1])

    def _side(self, side: str, row: Sequence[Any]) -> Time | None:
        for index, unit in self._sides[side]:
            try:
                if not is_blank(row[index]):
                    return parse_time(row[index], unit)
            except ValueError:
                if self.names[index] not in _ORDINARY_WORDS:
                    raise _unclear(self.names[index], row[index], unit) from None
        return None

    def _pair(self, row: Sequence[Any]) -> tuple[Time | None, Time | None]:
        for index, unit in self._pairs:
            value = row[index]
            text = str([value.get("start"), value.get("end")] if isinstance(value, dict) else value)
            ends = _IN_A_LIST.findall(text)
            listed = text.lstrip().startswith(("[", "("))
            # Anything else under these names is a date, a label or a flag.
            if len(ends) > 1 and (listed or re.fullmatch(r"[\d:.]+[\s,;-]+[\d:.]+", text.strip())):
                try:
                    start, end = ends
                    return parse_time(start, unit), parse_time(end, unit)
                except ValueError:
                    raise _unclear(
                        self.names[index], value, f"one [start, end] in {unit}"
                    ) from None
        return None, None


def _unclear(column: str, value: Any, unit: str) -> ValueError:
    expected = "seconds or a timecode, such as 62.5 or 1:02.5" if unit == "seconds" else unit
    return ValueError(
        f"bad span: {column} is {str(value)[:60]!r}, and should be {expected}. To ignore that "
        "column, set data.spans=false"
    )
