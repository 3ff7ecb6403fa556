"""JSON and YAML text to plain values, within limits. The schema decides the types."""

import json
import re
from typing import Any

import yaml

from mm.common.errors import UserError, first_line

MAX_DEPTH = 16
MAX_VALUES = 50_000
_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_QUOTED_DRIVE = re.compile(r'"[A-Za-z]:\\(?!\\)')


def _backslash_hint(text: str) -> str:
    if not _QUOTED_DRIVE.search(text):
        return ""
    return " In double quotes a backslash starts an escape, so write a path as C:/clips."


def parse_json(text: str, name: object) -> Any:
    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for key, value in pairs:
            if key in mapping:
                raise UserError(f"{name} sets {key} twice. Keep one.")
            mapping[key] = value
        return mapping

    try:
        value = json.loads(text, object_pairs_hook=unique)
    except UserError:
        raise
    except json.JSONDecodeError as error:
        hint = _backslash_hint(text)
        where = f"{name}, line {error.lineno}"
        raise UserError(f"{where}: not valid JSON ({error.msg}).{hint}") from None
    except ValueError as error:
        raise UserError(f"{name}: not valid JSON ({first_line(error)}).") from None
    except RecursionError:
        raise _too_deep(name) from None
    check_limits(value, name)
    return value


def check_limits(value: Any, name: object) -> None:
    _Budget(name).check(value)


def parse_yaml(text: str, name: object) -> Any:
    """Scalars stay text, so YAML's guesses (`007`, `no`, `1e-4`) never change a value."""
    budget = _Budget(name)
    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
    try:
        # The composer recurses, so depth is checked on the flat event stream first.
        depth = 0
        for event in yaml.parse(text, loader):
            if isinstance(event, yaml.CollectionStartEvent):
                depth += 1
            elif isinstance(event, yaml.CollectionEndEvent):
                depth -= 1
            if isinstance(event, yaml.NodeEvent):
                budget.spend(depth)
        root = yaml.compose(text, loader)
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{name}, line {mark.line + 1}" if mark else name
        cause = getattr(error, "problem", None) or first_line(error)
        raise UserError(f"{where}: not valid YAML ({cause}).{_backslash_hint(text)}") from None
    return None if root is None else _plain(root, _Budget(name), 0)


def _plain(node: yaml.Node, budget: "_Budget", depth: int) -> Any:
    budget.spend(depth)  # aliases count once per use, which stops a bomb as it unfolds
    where = f"{budget.name}, line {node.start_mark.line + 1}"
    if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
        raise UserError(f"{where}: the YAML tag {node.tag} is not allowed.")
    if isinstance(node, yaml.ScalarNode):
        return None if node.tag == _NULL else node.value
    if isinstance(node, yaml.SequenceNode):
        return [_plain(item, budget, depth + 1) for item in node.value]
    inherited: dict[str, Any] = {}
    written: dict[str, Any] = {}
    for key, child in node.value:
        value = _plain(child, budget, depth + 1)
        if key.tag == _MERGE:
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise UserError(f"{where}: << needs a mapping.")
                inherited = base | inherited
        elif not isinstance(key, yaml.ScalarNode):
            raise UserError(f"{where}: a key must be plain text.")
        elif key.value in written:
            raise UserError(f"{budget.name} sets {key.value} twice. Keep one.")
        else:
            written[key.value] = value
    return inherited | written


class _Budget:
    def __init__(self, name: object) -> None:
        self.name = name
        self.left = MAX_VALUES

    def spend(self, depth: int) -> None:
        self.left -= 1
        if depth > MAX_DEPTH:
            raise _too_deep(self.name)
        if self.left < 0:
            raise UserError(f"{self.name} expands to more than the limit of {MAX_VALUES} values.")

    def check(self, value: Any, depth: int = 0) -> None:
        self.spend(depth)
        if isinstance(value, dict | list):
            for child in value.values() if isinstance(value, dict) else value:
                self.check(child, depth + 1)


def _too_deep(name: object) -> UserError:
    return UserError(f"{name} is nested deeper than the limit of {MAX_DEPTH} levels.")
