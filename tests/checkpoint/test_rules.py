"""A key's field decides what a resume does with another value, in plug-ins too."""

import pytest

import mm
from mm.config.keys import Key, Resume, declared_keys
from mm.plugins import Section, SoraRecipe, free, tunable


class Weighted(SoraRecipe):
    class Options(Section):
        plain: float = 1.0
        weight: float = tunable(1.0, "A weight.")
        note: str = free("", "A note.")


def test_a_plugins_options_follow_their_fields(job, caplog):
    job += [f"recipe={__name__}:Weighted"]
    mm.train(job, "train.steps=1")
    with pytest.raises(mm.UserError, match="options.plain was 1.0 and is now 2.0"):
        mm.train(job, "train.steps=2", "options.plain=2")
    mm.train(job, "train.steps=2", "options.weight=2", "options.note=hello")
    assert "changed settings: options.weight was 1.0 and is now 2.0." in caplog.text


def test_a_key_that_is_declared_again_keeps_its_description_and_rule():
    class Other(Weighted.Options):
        weight: float = 2.0
        note: str = tunable("")

    assert declared_keys(Other) == {
        "plain": Key(),
        "weight": Key("A weight.", Resume.TUNABLE, pinned=True),
        "note": Key("A note.", Resume.TUNABLE, pinned=True),
    }
