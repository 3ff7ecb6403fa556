"""A preview's prompt has the trigger once, as the captions that train have it."""

import json

import mm
from tests.support import loads


def test_the_trigger_is_added_once(job, monkeypatch):
    counts = loads.count(monkeypatch)
    prompts = ["a dog", "sks, a dog", "a sks dog", "two masks"]
    preview = {"prompts": prompts, "batch": 0, "steps": 1, "negative_prompt": "blur"}
    run = mm.train(job, {"preview": preview}, "data.trigger=sks,", "train.steps=1")
    expected = ["sks, a dog", "sks, a dog", "a sks dog", "sks, two masks"]
    assert [counts["caption", text] for text in (*expected, "blur", "a dog")] == [1, 1, 1, 1, 1, 0]
    notes = json.loads((run / "previews/step-000001-prompts.json").read_text())
    assert notes["captions"] == expected
