"""The table of models says what they really accept, and the walk-through quotes real code."""

import re

import pytest

import mm
from mm.config.sources import presets
from mm.distributed.layout import Layout
from mm.parallel.layouts import refusal
from tests.support.runs import ROOT

KINDS = ("first_frame", "last_frame", "extend", "mask", "control", "reference")
_SECTION = (ROOT / "docs/models.md").read_text().split("## Conditions and layouts")[1]
_LINES = [
    line.split("|")[1:-1] for line in _SECTION.split("\n## ")[0].splitlines() if "| `" in line
]
ROWS = {
    preset: [cell.strip() for cell in cells]
    for names, *cells in _LINES
    for preset in re.findall(r"`(.+?)`", names)
}


def test_every_model_has_a_row():
    models = {name for name, path in presets().items() if '"predictor"' in path.read_text()}
    assert set(ROWS) == models - {"fast"}


def support(preset, kind):
    try:
        mm.load_config(preset, f"conditions.{kind}=0.5")
    except mm.UserError as error:
        assert f"cannot take the condition {kind}" in str(error)
        return "–"
    conditioning = mm.load_config(preset).spec.conditioning
    if kind in conditioning.needs_adapter:
        return "LoRA"
    if kind in conditioning.required:
        return "needed"
    return "yes" if kind in conditioning.followed else "learns"


@pytest.mark.parametrize("preset", ROWS)
def test_a_row_is_true(preset):
    config = mm.load_config(preset)
    able = [bool(config.audio_ae)]
    able += [not refusal(Layout(**{f"{name}_size": 2}), config) for name in ("pp", "tp", "cp")]
    marks = ["yes" if one else "–" for one in able]
    assert ROWS[preset] == [*(support(preset, kind) for kind in KINDS), *marks]


def test_the_walk_through_quotes_the_shortest_wrapped_family():
    sources = [path.read_text() for path in (ROOT / "mm/families").glob("*.py")]
    shortest = min((text for text in sources if "(WrappedConfig)" in text), key=len)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/add-a-model.md").read_text(), re.S)
    lines = [line.strip() for block in blocks for line in block.splitlines()]
    assert len(lines) > 10 and [line for line in lines if line not in shortest] == []
