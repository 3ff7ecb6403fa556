"""`lora.blocks`: block numbers and ranges of them, such as `0-3,10-39`."""

import re
from itertools import groupby
from typing import Annotated, Any

from pydantic import BeforeValidator

# Word processors turn a hyphen between numbers into an en dash.
_DASH = re.compile(r"\s?[-\N{EN DASH}]\s?")
_ITEM = re.compile(r"([0-9]{1,4})(?:-([0-9]{1,4}))?")
_MOST_ITEMS = 1024


def block_numbers(text: str) -> set[int]:
    """Commas or spaces part the items, and a range includes both of its ends."""
    items = _DASH.sub("-", " ".join(text.split())).replace(",", " ").split()
    matches = [match for item in items if (match := _ITEM.fullmatch(item))]
    if len(matches) < len(items) or not 0 < len(items) <= _MOST_ITEMS:
        raise ValueError("should be block numbers or ranges of them, such as 10-39 or 0-3,7")
    numbers = set[int]()
    for match in matches:
        first, last = int(match[1]), int(match[2] or match[1])
        if first > last:
            raise ValueError(f"should have the lower number first, as in {last}-{first}")
        numbers.update(range(first, last + 1))
    return numbers


def as_ranges(numbers: set[int]) -> str:
    """The shortest spelling, so that a resume can compare two of them."""
    runs = groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0])
    ranges = ([number for _, number in run] for _, run in runs)
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in ranges)


def _normalised(value: Any) -> str:
    items = value if isinstance(value, list | tuple) else [value]
    return as_ranges(block_numbers(",".join(map(str, items))))


Blocks = Annotated[str, BeforeValidator(_normalised)]
