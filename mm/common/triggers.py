"""The place of a trigger word in a caption or a prompt."""

import re
import unicodedata
from collections.abc import Sequence
from functools import reduce

from mm.common.names import composed

_PLACEHOLDER = r"[\[{<] ?trigger(?:[ _]?word)? ?[\]}>]"
_CERTAIN = re.compile(_PLACEHOLDER, re.IGNORECASE)
# ai-toolkit also fills in [name], which is ordinary text where there is no trigger.
_ANY = re.compile(rf"{_PLACEHOLDER}|\[name\]", re.IGNORECASE)
# Scripts that put no space after a word: Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese.
# In Korean, a particle follows without one.
_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u3000-\u9fff\uac00-\ud7af\uf900-\ufaff\uff66-\uffdc"
    "\U00020000-\U0003ffff]"
)
_BRACKETS = ("()", "[]", "{}", "<>", '""', "''", "\u201c\u201d", "\u300c\u300d", "\uff08\uff09")
_COMMAS = ",;:\u3001\uff0c\uff1b\uff1a"
_STOPS = ".!?\u3002\uff01\uff1f"
_ATTACHED = re.compile(r"['\u2019]s\b|-(?=\w)", re.IGNORECASE)  # as in "X's hat" and "X-style"


def placeholder_in(text: str) -> str | None:
    return found[0] if (found := _CERTAIN.search(text)) else None


def filled_in(text: str, trigger: str) -> str:
    """With the trigger in place of each placeholder."""
    return _ANY.sub(lambda _: _word(trigger), text)


def with_trigger_word(caption: str, trigger: str, anywhere: bool = False) -> str:
    """It goes in place of any placeholders, and otherwise first, unless it is there already.

    With `anywhere`, it also counts as there if it stands further in.
    """
    if _ANY.search(caption):
        return filled_in(caption, trigger)
    places = _places(composed(caption), _word(composed(trigger)))
    if 0 in places or (anywhere and places):
        return caption
    return f"{trigger.strip()} {caption}"


def has_trigger_word(text: str, trigger: str) -> bool:
    return bool(_places(composed(text), _word(composed(trigger))))


def with_other_trigger(text: str, old: str, new: str) -> str:
    old = _word(old)
    for place in reversed(_places(text, old)):
        text = text[:place] + _word(new) + text[place + len(old) :]
    return text


def with_class_word(caption: str, triggers: Sequence[str], class_word: str) -> str | None:
    """With that word in place of each trigger, in any letter case. None if it has no trigger.

    Without a word, a trigger goes with the spaces and punctuation that set it apart.
    """
    text = composed(caption)
    words = sorted((_word(composed(trigger)) for trigger in triggers), key=len, reverse=True)
    spans: list[tuple[int, int]] = []
    for word in filter(None, words):  # One trigger may be a part of another.
        for start in _places(text, word, re.IGNORECASE):
            end = start + len(word)
            if all(end <= first or last <= start for first, last in spans):
                spans.append((start, end))
    if not spans:
        return None
    spans.sort()
    starts = [*(start for start, _ in spans), len(text)]
    ends = [0, *(end for _, end in spans)]
    pieces = [text[end:start] for end, start in zip(ends, starts, strict=True)]
    return class_word.join(pieces) if class_word else reduce(_closed_up, pieces).strip()


def _closed_up(before: str, after: str) -> str:
    """The text on both sides of a word that has gone."""
    if attached := _ATTACHED.match(after):
        after = after[attached.end() :]
    if before[-1:] + after[:1] in _BRACKETS:
        before, after = before[:-1], after[1:]
    left, right = before.rstrip(" \t"), after.lstrip(" \t")
    if not left or left[-1] in "\r\n":  # It began a line, or was all of it.
        right = right.lstrip(f"{_COMMAS}{_STOPS} \t")
        return left + right.removeprefix("\r").removeprefix("\n")
    if left[-1] in _STOPS:
        right = right.lstrip(_COMMAS + _STOPS)
        return left + right if right[:1] in " \r\n" else before + right
    if not right or right[0] in f"{_COMMAS}{_STOPS}\r\n":
        return left.rstrip(_COMMAS) + right
    return left + right if right[0] in ")]}" else before + right


def _word(trigger: str) -> str:
    """A trigger may end in a comma, which sets it apart at the start of a caption."""
    return trigger.strip().rstrip(",")


def _places(text: str, word: str, flags: int = 0) -> list[int]:
    """Where it stands as a whole word."""
    found = re.finditer(re.escape(word), text, flags)
    return [m.start() for m in found if not any(_is_inside_word(text, at) for at in m.span())]


def _is_inside_word(text: str, place: int) -> bool:
    pair = text[max(0, place - 1) : place + 1]
    is_letter = (c.isalnum() or c == "_" or unicodedata.category(c)[0] == "M" for c in pair)
    return len(pair) == 2 and all(is_letter) and not _UNSPACED.search(pair)
