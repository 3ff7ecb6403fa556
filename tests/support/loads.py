"""Counting what a command loads, reads and encodes."""

from collections import Counter

from mm.encoders.frozen import Encoders
from mm.encoders.text.base import TextEncoderConfig
from mm.families.spec import ModelSpec
from mm.sampling import adapters, predictors


def count(monkeypatch):
    """A counter that fills as the test runs.

    `text` and `video` count the encoders' builds, `predictor` those of a model that samples, `lora`
    the reads of adapter files, and `clip` the autoencoder's calls. `("caption", TEXT)` counts the
    text encoders' calls.
    """
    counts = Counter()

    def watch(owner, name, keys):
        original = getattr(owner, name)

        def watched(*args, **options):
            counts.update(keys(*args, **options))
            return original(*args, **options)

        monkeypatch.setattr(owner, name, watched)

    watch(ModelSpec, "build_encoders", lambda *_, **kinds: [k for k in kinds if kinds[k]])
    watch(predictors, "build_model", lambda *_: ["predictor"])
    watch(adapters, "read", lambda *_: ["lora"])
    watch(Encoders, "encode_clip", lambda *_: ["clip"])
    watch(TextEncoderConfig, "prepare", lambda _, text: [("caption", text)])
    return counts


def captions(counts):
    return {key[1]: calls for key, calls in counts.items() if isinstance(key, tuple)}
