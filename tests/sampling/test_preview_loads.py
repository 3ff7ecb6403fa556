"""However many prompts and previews a run has, it loads each part a fixed number of times."""

import numpy as np
import pytest

import mm
from mm.media.writing import as_bytes
from mm.sampling import previews
from tests.sampling.test_sampling_loras import frames, loras, panels  # noqa: F401
from tests.support import loads, models, turbo

pytestmark = pytest.mark.slow

PROMPTS = ["a cat", "a dog", "a red ball"]
PREVIEW = {"preview": {"prompts": PROMPTS, "every": 1, "steps": 2, "batch": 1}}


@pytest.fixture
def counts(monkeypatch):
    return loads.count(monkeypatch)


def test_the_store_holds_the_prompts_with_their_trigger(job, wan, held_out, tmp_path, counts):
    path = turbo.write(wan, tmp_path / "turbo.safetensors")
    job = [*job, PREVIEW, "data.trigger=sks", "encode_once=true", loras(path)]
    job.append(f"validation.path={held_out}")
    mm.train(job, "train.steps=1")
    assert (counts["text"], counts["video"], counts["lora"]) == (1, 1, 1)
    assert set(loads.captions(counts).values()) == {1}
    assert counts["caption", "sks a dog"] == 1
    counts.clear()
    mm.train(job, "train.steps=2")
    assert counts == {"lora": 1}


def test_prompts_with_pictures_share_one_text_encoder(saved, conditioned, tmp_path, counts):
    model = models.every()["minimax_h3"]._replace(conditions={"first_frame": 1})
    job = [*model.job(saved("minimax_h3"), conditioned), PREVIEW, "encode_once=true"]
    job += [f"train.output_dir={tmp_path}/run", "lora.rank=2", "preview.steps=1", "preview.batch=0"]
    mm.train(job, "train.steps=1")
    assert counts["text"] == 2  # The first one filled the store.
    counts.clear()
    mm.train(job, "train.steps=2")
    assert counts["text"] == 1 and not counts["clip"]
    # The third prompt is paired with a still, which gives no picture, so the store has it.
    assert loads.captions(counts) == dict.fromkeys(PROMPTS[:2], 1)


@pytest.mark.parametrize(("ahead", "builds"), [(32, 2), (2, 3)])
def test_an_adapted_text_encoder_serves_later_previews_too(
    job,
    wan,
    tmp_path,
    counts,
    panels,  # noqa: F811
    monkeypatch,
    ahead,
    builds,
):
    monkeypatch.setattr(previews, "_ROWS_AHEAD", ahead)
    path = turbo.write(wan, tmp_path / "turbo.safetensors", text=True)
    settings = ["encode_once=true", "train.steps=3", "lora.rank=2", "train.lr=1e-12"]
    mm.train(job, PREVIEW, "preview.prompts=[]", settings, loras(path))
    assert counts["text"] == builds
    assert len({panels[step, "batch"][1] for step in range(4)}) > 1
    for step in (1, 2, 3):
        shown, caption = panels[step, "batch"]
        expected = frames(wan, prompt=caption, lora=path)
        np.testing.assert_allclose(shown, as_bytes(expected), atol=1)


@pytest.mark.exhaustive
@pytest.mark.parametrize("stored", ["true", "false"])
def test_distillation_encodes_its_negative_prompt_once(job, counts, stored):
    settings = ["recipe=distill", "distill.steps=1", "distill.teacher_steps=2", "train.steps=2"]
    negative = "diffusion.sample_negative_prompt=blur"
    mm.train(job, PREVIEW, settings, negative, "data.trigger=sks", f"encode_once={stored}")
    assert counts["text"] == counts["caption", "blur"] == 1
    assert set(loads.captions(counts).values()) == {1}
