"""One clip as a dataset lists it, before its file is looked at."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from mm.common.files import MIB
from mm.common.triggers import placeholder_in, with_trigger_word
from mm.config.conditions import kind_of
from mm.config.datasets import DatasetConfig
from mm.media.base import Facts, Media

MAX_CAPTION_BYTES = MIB


class NamedFile(NamedTuple):
    """A condition that a row names beside its clip: a file, or else a value."""

    kind: str  # or the slot, of a reference after the first
    column: str
    name: str  # within the dataset
    problem: str | None = None  # it matters only if the kind is in use
    media: Media = Media("")  # once it has been looked for
    value: Any = None  # what the cell holds, if it is no file
    digest: str = ""  # of the file, if its kind is a conditioner's own
    begins: float | None = None  # for a sound, its start in seconds of the clip's file, if stated


def paths_by_kind(paths: Mapping[str, str]) -> dict[str, list[str]]:
    """From each slot's path to each kind's paths, in the same order."""
    found: dict[str, list[str]] = {}
    for slot, path in paths.items():
        found.setdefault(kind_of(slot), []).append(path)
    return found


class Entry(NamedTuple):
    media: Media
    name: str  # within the dataset, so that it survives a move
    captions: Sequence[str]
    stated: Facts | None = None
    problem: str | None = None  # why it cannot be used, if that is already clear
    held_out: bool = False
    named: tuple[NamedFile, ...] = ()
    row: tuple[Sequence[str], Sequence[Any]] = ((), ())  # a manifest's headings and cells

    @property
    def lacks_only_a_caption(self) -> bool:
        return not self.problem or self.problem.startswith("no caption")

    def written(self, dataset: DatasetConfig) -> list[str]:
        """The user's own captions."""
        texts = self.captions
        if dataset.caption_lines:
            texts = [line for text in texts for line in text.splitlines()]
        return [stripped for text in texts if (stripped := text.strip())]

    def for_training(self, dataset: DatasetConfig) -> tuple[list[str], str | None]:
        """The captions that it trains on, and any problem."""
        captions, problem = self.written(dataset), self.problem
        if not captions and self.lacks_only_a_caption:
            default = (dataset.default_caption or "").strip()
            captions = [default] if default else []
            problem = None if default else problem or "no caption: it is empty"
        if trigger := dataset.trigger and dataset.trigger.strip():
            anywhere = bool(dataset.trigger_anywhere)
            captions = [with_trigger_word(text, trigger, anywhere) for text in captions]
        elif placeholder := next(filter(None, map(placeholder_in, captions)), None):
            problem = problem or f"no trigger: its caption has {placeholder}. Set data.trigger"
        return captions, problem
