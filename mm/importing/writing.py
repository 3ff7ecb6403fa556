"""An import as YAML for people to read and edit."""

import math
import textwrap
from typing import Any

import yaml

from mm.common.terminal import printable
from mm.importing.imported import Imported

_SECTIONS = (
    *("task", "predictor", "text_encoder", "image_encoder", "ae", "audio_ae", "data", "diffusion"),
    "sampling",
)


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_list(self, data: Any) -> yaml.SequenceNode:
        """Numbers share a line, and each file has its own."""
        numbers = all(isinstance(item, int | float) for item in data)
        return self.represent_sequence("tag:yaml.org,2002:seq", data, flow_style=numbers)

    def represent_float(self, data: float) -> yaml.ScalarNode:
        if data.is_integer() and abs(data) < 1e9:
            return self.represent_int(int(data))
        return super().represent_float(data)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(float, _Dumper.represent_float)


def _dump(tree: dict[str, Any]) -> str:
    return yaml.dump(tree, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)


def _comment(text: str) -> str:
    """Text from a workflow must not end its comment, and YAML has more line breaks than one."""
    safe = printable(text).replace("\ufffe", "").replace("\uffff", "")
    return "".join(f"# {line}\n" for line in safe.splitlines())


def as_tree(imported: Imported) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for key, value in imported.settings.items():
        section, _, name = key.partition(".")
        if name:
            tree.setdefault(section, {})[name] = value
        else:
            tree[key] = value
    return {name: tree[name] for name in _SECTIONS if name in tree} | tree


def as_yaml(imported: Imported, origin: str) -> str:
    preset = {"preset": imported.preset} if imported.preset else {}
    blocks = [_comment(f"Imported from {origin}.") + _dump(preset | as_tree(imported))]
    if imported.awaited:
        heading = (
            "Each of these files is used once it is there. Remove its line to use the preset's."
        )
        awaited = [f"{key}={path}" for key, path in imported.awaited.items()]
        blocks.append(_comment(heading) + _dump({"missing_files": awaited}))
    blocks += [
        _comment(textwrap.fill(line, 98, break_long_words=False)) for line in imported.advice
    ]
    if imported.left_out:
        wrapper = textwrap.TextWrapper(98, "- ", "  ", break_long_words=False)
        lines = ["Not carried over:", *map(wrapper.fill, imported.left_out)]
        blocks.append(_comment("\n".join(lines)))
    return "\n".join(blocks)
