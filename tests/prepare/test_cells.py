"""Text in clips.csv stays text in a spreadsheet, and comes back as it was."""

import csv
import io
from pathlib import Path

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from mm.config.datasets import DatasetConfig
from mm.data.sources import cells
from mm.data.sources.columns import Columns
from mm.data.sources.manifests import read_row

DATE_FORMS = (
    *("%B %Y", "%b %d", "%d-%b-%y", "%B %d, %Y", "%A, %d %B %Y", "%b %d %Y %I:%M %p", "%I %p"),
    *("%Y-%m-%dT%H:%M:%SZ", "%d.%m.%Y", "%m/%d", "%H:%M", "%Y年%m月%d日"),
)
NUMBER_FORMS = ("{}", "{:e}", "{:,.2f}", "{:.1%}", "${:.2f}", "({:.0f})", "{:.2f} €", "{:.0f} kr")
CONVERTED = st.one_of(
    st.builds(format, st.datetimes(), st.sampled_from(DATE_FORMS)),
    st.builds(str.format, st.sampled_from(NUMBER_FORMS), st.floats(-1e20, 1e20)),
    st.sampled_from(["#N/A", "#DIV/0!", "#NAME?", "#REF!", "#WERT!", "Err:502", "TRUE", "Falsch"]),
    st.sampled_from(["März 2020", "3 de marzo de 2020", "1 janv. 2021", "Sept 3", "1 1/2"]),
    st.builds(str.__add__, st.sampled_from("=+-@"), st.text()),
)
SPACES = st.text(" \t", max_size=2)


@given(SPACES, CONVERTED, SPACES)
@example("", "March 2020", "")
@example("", "#N/A", "")
def test_what_a_spreadsheet_converts_is_guarded(before, text, after):
    assert cells.guarded(before + text + after) == f"'{before}{text}{after}"


@pytest.mark.parametrize(
    "text", ["a fox", "2 cats", "March of 20 ants", "May", "#1 fan", "true love"]
)
def test_ordinary_text_has_no_guard_and_keeps_an_apostrophe_of_its_own(text):
    assert cells.guarded(text) == text
    assert cells.unguarded(f"'{text}") == f"'{text}"


CAPTIONS = st.builds(str.__add__, st.text("'", max_size=2), CONVERTED | st.text(min_size=1))


@given(st.lists(CAPTIONS.filter(lambda text: "\0" not in text), min_size=1, max_size=2))
def test_captions_come_back_from_a_csv_file(captions):
    file = io.StringIO(newline="")
    csv.writer(file).writerow(["a.mp4", cells.guarded(cells.as_cell(captions)), "no"])
    file.seek(0)
    columns = Columns(("path", "caption", "held_out"), DatasetConfig(path="clips.csv"))
    assert read_row(columns, next(csv.reader(file)), Path("clips.csv"), True).captions == captions
