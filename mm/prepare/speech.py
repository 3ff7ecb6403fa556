"""Speech in a caption, as the prompts of each model with sound have it."""

import re
from collections.abc import Sequence

_SOUNDSCAPE = re.compile(r"\s*\boverall_soundscape:|$")  # the field after H3's description


def sentence(language: str, words: str, model_id: str) -> str:
    if model_id.startswith("minimax_h3"):
        return f"The speaker (S1) says: <d>[{language}] {words}</d>"
    says = "says" if language == "English" else f"says in {language}"
    return f'Someone {says}: "{words.replace(chr(34), chr(39))}"'


def with_speech(captions: Sequence[str], speech: str) -> list[str]:
    """Each caption with the sentence at the end of its description, unless it quotes speech."""
    if not speech:
        return list(captions)
    return [_joined(caption, speech) for caption in captions] or [speech]


def _joined(caption: str, speech: str) -> str:
    if re.search(r"<d>|\b(says?|saying|said|asks?|shouts?|whispers?)\b[^.\"“]*[\"“]", caption):
        return caption
    found = _SOUNDSCAPE.search(caption)
    assert found, "any text has an end"
    description, rest = caption[: found.start()], caption[found.start() :]
    stop = "." if description[-1:].isalnum() else ""
    return f"{description}{stop} {speech}{rest}".strip()
