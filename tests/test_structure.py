"""What each owner must not know. import-linter holds the order of the layers."""

import re

import pytest

import mm
from tests.support.runs import ROOT


def test_no_source_file_is_over_400_lines():
    lengths = {path: len(path.read_text().splitlines()) for path in (ROOT / "mm").rglob("*.py")}
    assert len(lengths) > 100 and {path: n for path, n in lengths.items() if n > 400} == {}


@pytest.mark.parametrize(
    ("folder", "words"),
    [
        (
            "recipes",
            r"\branks?\b|_rank|\bmesh|\bworld|is_main|torch\.distributed|mm\.distributed\.[^p]",
        ),
        ("parallel", r"\bloss\b|compute_loss|squared_error|noise|mm\.objectives"),
        ("transforms", r"\bwan\b|cogvideo|hunyuan|\bltx|unet"),
        ("conditioning", r"\branks?\b|\bmesh|layout"),
        ("", r"\.forward = |method-assign"),
    ],
)
def test_an_owner_mentions_nothing_of_anothers(folder, words):
    assert (paths := list((ROOT / "mm" / folder).rglob("*.py")))
    assert [path.name for path in paths if re.search(words, path.read_text(), re.I)] == []


def test_using_a_config_leaves_it_as_it_was(job):
    config = mm.load_config(job, "train.steps=1")
    before = config.as_tree()
    mm.train(config)
    mm.SoRAModel(config)
    assert config.as_tree() == before and config.train.precision is None
