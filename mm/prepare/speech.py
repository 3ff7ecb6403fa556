"""Speech in a caption, as the prompts of each model with sound have it."""

import re
from collections.abc import Sequence
from difflib import SequenceMatcher

_SOUNDSCAPE = re.compile(r"\s*\boverall_soundscape:|$")  # the field after H3's description
_QUOTED = re.compile(r'<d>\[.*?\](.*?)</d>|["“「](.*?)["”」]|[:,] \'(.*?)\'(?!\w)')
_SAME_WORDS = 0.6  # the likeness from which a quotation is taken for the transcript


def sentence(language: str, words: str, model_id: str) -> str:
    if model_id.startswith("minimax_h3"):
        return f"The speaker (S1) says: <d>[{language}] {words}</d>"
    says = "says" if language == "English" else f"says in {language}"
    return f'Someone {says}: "{words.replace(chr(34), chr(39))}"'


def with_speech(captions: Sequence[str], speech: str) -> list[str]:
    """Each caption with the sentence at the end of its description, unless it quotes that."""
    if not speech:
        return list(captions)
    return [_joined(caption, speech) for caption in captions] or [speech]


def _joined(caption: str, speech: str) -> str:
    said, *_ = _quotes(speech)
    if any(
        SequenceMatcher(None, said, quote, autojunk=False).ratio() > _SAME_WORDS
        for quote in _quotes(caption)
    ):
        return caption
    found = _SOUNDSCAPE.search(caption)
    assert found, "any text has an end"
    description, rest = caption[: found.start()], caption[found.start() :]
    stop = "." if description[-1:].isalnum() else ""
    return f"{description}{stop} {speech}{rest}".strip()


def _quotes(text: str) -> list[str]:
    return ["".join(groups).casefold() for groups in _QUOTED.findall(text)]
