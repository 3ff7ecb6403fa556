"""What a reader makes of another program's files."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass
class Imported:
    preset: str = ""  # empty if the files name no model that mm has
    presets: tuple[str, ...] = ()  # all that its name fits, among which its file decides
    settings: dict[str, Any] = field(default_factory=dict)  # by dotted key
    awaited: dict[str, str] = field(default_factory=dict)  # the parts' files that are absent
    in_epochs: dict[str, float] = field(default_factory=dict)  # keys in steps, yet to be counted
    missing: list[Path] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)  # what was not carried over, in sentences
    advice: list[str] = field(default_factory=list)  # what to know before training with it
    commands: list[str] = field(default_factory=list)  # what to type next
    problem: str | None = None  # why the config does not load

    def leave_out(self, sentence: str) -> None:
        if sentence not in self.left_out:
            self.left_out.append(sentence)
