"""Which keys the user stated. The others are defaults, which yield to the weights and to a run."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


def flatten(tree: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The values of each `key` and `section.key`. Items of a list of sections share their keys."""
    flat: dict[str, list[Any]] = {}

    def visit(path: list[str], value: Any) -> None:
        items = value if isinstance(value, list) else [value]
        if len(path) >= 2 or not any(isinstance(item, dict) for item in items):
            flat.setdefault(".".join(path[:2]), []).append(value)
            return
        for section in (item for item in items if isinstance(item, dict)):
            for key, inner in section.items():
                visit([*path, *(p for p in str(key).split(".") if not p.isdecimal())], inner)

    visit([], dict(tree))
    return flat


@dataclass(frozen=True)
class Origins:
    """It never makes two configs unequal."""

    stated: frozenset[str] = field(default=frozenset(), compare=False)
    loaded: Mapping[str, list[Any]] = field(default_factory=dict, compare=False)

    def stated_in(self, tree: Mapping[str, Any]) -> frozenset[str]:
        """A value that was changed after loading counts too."""
        return self.stated.union(k for k, v in flatten(tree).items() if self.loaded.get(k) != v)
