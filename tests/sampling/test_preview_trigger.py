"""A preview's prompt has the trigger once, as the captions that train have it."""

import json

import mm
from mm.data.feeds.features import FeatureFeed


def test_the_trigger_is_added_once(job, monkeypatch):
    encoded, encode = [], FeatureFeed.encode_captions

    def spy(feed, captions, *more):
        encoded.append(list(captions))
        return encode(feed, captions, *more)

    monkeypatch.setattr(FeatureFeed, "encode_captions", spy)
    prompts = ["a dog", "sks, a dog", "a sks dog", "two masks"]
    preview = {"prompts": prompts, "batch": 0, "steps": 1, "negative_prompt": "blur"}
    run = mm.train(job, {"preview": preview}, "data.trigger=sks,", "train.steps=1")
    expected = ["sks, a dog", "sks, a dog", "a sks dog", "sks, two masks"]
    assert [*expected, "blur"] in encoded
    notes = json.loads((run / "previews/step-000001-prompts.json").read_text())
    assert notes["captions"] == expected
