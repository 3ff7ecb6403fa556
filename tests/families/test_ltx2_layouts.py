"""LTX-2 on two ranks, where the shared matrix does not reach: rings, silent clips and sampling."""

import json
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest

import mm
from mm.media.audio import Sound
from mm.media.writing import write_video
from tests.support import gradients, models, runs, sound
from tests.support.models import ltx2
from tests.support.subsets import in_ci

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ltx2-layouts")]

MODEL = ltx2.MODELS["ltx2"]._replace(conditions={"first_and_last": 1}, shape=(9, 24, 24))
SHORT = "text_encoder.max_length=16"
PP, TP, CP = (f"parallel.{name}=2" for name in ("pp", "tp", "cp"))
# Two ranks do not divide three heads, so they form a ring.
THREE_HEADS = {"num_attention_heads": 3, "cross_attention_dim": 24, "rope_type": "interleaved"}
SAVED = {"later": ("2.3", {}), "three-heads": ("2", THREE_HEADS)}
COMPILED = ["train.compile=true", "train.recompute=selective"]
LAYOUTS = {
    "shard": ("later", []),
    "pp": ("later", [PP, "train.recompute=full"]),
    "ring": ("three-heads", [CP, "train.recompute=selective"]),
    "compiled-shard": ("later", [*COMPILED, "train.recompute=full"]),
    "compiled-tp": ("later", [*COMPILED, TP]),
    "compiled-cp": ("later", [*COMPILED, CP, "train.feed_forward_chunks=2"]),
}


@pytest.fixture(scope="module")
def jobs(tmp_path_factory):
    """Of the two clips in a step, one has sound."""
    root = tmp_path_factory.mktemp("ltx2")
    heard = Sound(sound.click(9 / 8, 0.5, 16_000), 16_000)
    for index, track in enumerate((heard, None)):
        write_video(root / f"{index}.mp4", models.pixels(index, *MODEL.shape), 8, sound=track)
    rows = (json.dumps({"video": f"{index}.mp4", "caption": "a cat"}) for index in range(2))
    (root / "data.jsonl").write_text("\n".join(rows))

    @cache
    def settings(name):
        version, sizes = SAVED[name]
        ltx2.save(root / name, version, **sizes)
        return [*MODEL.job(root / name, root / "data.jsonl"), SHORT]

    @cache
    def alone(name):
        gradients.record(folder := root / f"{name}-alone", *settings(name))
        return folder

    return SimpleNamespace(settings=settings, alone=alone)


@pytest.mark.parametrize("layout", in_ci(LAYOUTS, ["shard", "pp", "ring"]))
def test_a_silent_clip_and_one_with_sound_give_the_gradients_of_one_process(jobs, tmp_path, layout):
    name, overrides = LAYOUTS[layout]
    runs.succeed_on_ranks(2, ["gradients", tmp_path, *jobs.settings(name), *overrides])
    gradients.assert_same(tmp_path, jobs.alone(name))


def test_two_shards_train_a_lora_as_one_process_when_one_rank_has_sound(jobs, tmp_path):
    job = [*jobs.settings("later"), "lora.rank=2", "train.recompute=full"]
    runs.succeed_on_ranks(2, ["train", *job, f"train.output_dir={tmp_path}/two"])
    runs.assert_same_curve(tmp_path / "two", mm.train(job, f"train.output_dir={tmp_path}/alone"))
    for line in runs.metrics(tmp_path / "two"):
        assert line["loss"] == pytest.approx(line["video_loss"] + line["audio_loss"] / 2, 1e-4)


def test_tp_must_divide_the_heads_of_sound_too(jobs, tmp_path):
    sizes = ["predictor.audio_num_attention_heads=1", "predictor.audio_attention_head_dim=8"]
    job = [*jobs.settings("later"), "predictor.from_pretrained=null", *sizes, TP]
    with pytest.raises(mm.UserError, match=r"parallel\.tp=2 must divide"):
        mm.train(job, f"train.output_dir={tmp_path}")


def test_two_ranks_sample_the_video_of_one(saved, tmp_path):
    """Without CFG they split the tokens. The rescaling needs the appended ones from both."""
    more = [SHORT, "--guidance", 1, "diffusion.stg_blocks=[1]", "diffusion.stg_scale=2"]
    more += ["diffusion.modality_scale=3", "diffusion.guidance_rescale=0.7", "conditions.control=1"]
    two, alone = (
        [*MODEL.sample(saved("ltx2.3"), tmp_path, tmp_path / name), *more]
        for name in ("two.npy", "alone.npy")
    )
    runs.succeed_on_ranks(2, [*two, "train.device=cpu"])
    models.run(*alone)
    got, expected = np.load(tmp_path / "two.npy"), np.load(tmp_path / "alone.npy")
    np.testing.assert_allclose(got, expected, atol=2e-4, rtol=0)
