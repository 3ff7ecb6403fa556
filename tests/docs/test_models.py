"""The tables of models say what they really accept, and the walk-through quotes real code."""

import re

import pytest

import mm
from mm.config.registry import PREDICTORS
from mm.config.sources import presets
from mm.families.capabilities import CAPABILITIES
from tests.support.runs import ROOT

KINDS = ("first_frame", "last_frame", "extend", "mask", "control", "reference")
PAGE = (ROOT / "docs/models.md").read_text()
_SECTION = PAGE.split("## Conditions\n")[1]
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
    sound = "yes" if mm.load_config(preset).audio_ae else "–"
    assert ROWS[preset] == [*(support(preset, kind) for kind in KINDS), sound]


def capabilities_table():
    models = {}
    for model_id, config in PREDICTORS.items():
        for limit in config.limits:
            models.setdefault(limit, []).append(f"`{model_id}`")
    rows = ["| `predictor.model_id` | Lacks | Because |", "|---|---|---|"]
    for limit, names in models.items():
        lacks = ", ".join(f"`{CAPABILITIES[name]}`" for name in limit.lacks)
        rows.append(f"| {', '.join(names)} | {lacks} | {limit.reason} |")
    return "\n".join(rows)


def test_the_table_of_capabilities_is_current():
    assert f"\n\n{capabilities_table()}\n\n" in PAGE, f"It should be:\n{capabilities_table()}"


def test_the_walk_through_quotes_real_code():
    source = "".join(path.read_text() for path in (ROOT / "mm/families/hunyuan15").glob("*.py"))
    section = (ROOT / "docs/plugins.md").read_text().split("### A family over")[1].split("\n## ")[0]
    lines = "".join(re.findall(r"```python\n(.*?)```", section, re.S)).splitlines()
    assert len(lines) > 5 and [line for line in lines if line not in source] == []
