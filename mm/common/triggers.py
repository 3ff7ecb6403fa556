"""The place of a trigger word in a caption or a prompt."""

import re
import unicodedata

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


def _word(trigger: str) -> str:
    """A trigger may end in a comma, which sets it apart at the start of a caption."""
    return trigger.strip().rstrip(",")


def _places(text: str, word: str) -> list[int]:
    """Where it stands as a whole word."""
    found = re.finditer(re.escape(word), text)
    return [m.start() for m in found if not any(_is_inside_word(text, at) for at in m.span())]


def _is_inside_word(text: str, place: int) -> bool:
    pair = text[max(0, place - 1) : place + 1]
    is_letter = (c.isalnum() or c == "_" or unicodedata.category(c)[0] == "M" for c in pair)
    return len(pair) == 2 and all(is_letter) and not _UNSPACED.search(pair)
