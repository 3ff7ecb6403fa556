"""Telling the user of a prompt that lacks the words that a model was trained with."""

import logging
from collections.abc import Iterable, Sequence

from mm.common.errors import UserError
from mm.common.triggers import filled_in, has_trigger_word, placeholder_in
from mm.config.data import DataConfig
from mm.loading.exported import carried_by
from mm.loading.source import ModelSource
from mm.sampling.adapters import Lora

log = logging.getLogger(__name__)


def has_trigger(prompt: str, triggers: Iterable[str]) -> bool:
    return any(has_trigger_word(prompt, trigger) for trigger in triggers)


def with_trigger(prompt: str, data: DataConfig) -> str:
    """For a preview. The first dataset's trigger fills its placeholders.

    Without any, it goes before a prompt that has no dataset's trigger.
    """
    triggers = [word for source in data.datasets if (word := (source.trigger or "").strip())]
    if not triggers and (placeholder := placeholder_in(prompt)):
        raise UserError(f"preview.prompts has {placeholder}. Set data.trigger to its word.")
    if not (triggers and prompt.strip()):
        return prompt
    prompt = filled_in(prompt, triggers[0])
    if has_trigger(prompt, triggers):
        return prompt
    return f"{triggers[0]} {prompt}"


class Triggers:
    """A prompt needs one of each model's. It is never changed, since leaving one out is a test."""

    def __init__(self, source: ModelSource, loras: Sequence[Lora]) -> None:
        found = [
            (lora.name, entry.triggers)
            for lora in loras
            if lora.strength
            for entry in lora.metadata
        ]
        if (run := source.trained) and source.adapted:
            found.append((str(run.folder), run.triggers))
        elif not run:
            predictor = source.config.spec.predictor
            found.append((str(predictor.location), carried_by(predictor).triggers))
        self._unmentioned = {words: name for name, words in found if words}
        self.tests = set[str]()  # prompts that are known to leave it out on purpose

    def check(self, prompt: str) -> None:
        """Each trigger is mentioned once."""
        if prompt in self.tests:
            return
        for words, name in list(self._unmentioned.items()):
            if not has_trigger(prompt, words):
                del self._unmentioned[words]
                log.warning(
                    "The prompt %.60r lacks the trigger that %s was trained with: %s.",
                    *(prompt, name, " or ".join(words)),
                )
