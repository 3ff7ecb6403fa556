"""What a training sample is given, how often, and what its loss covers."""

import json
import shutil
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import mm
from mm.config.conditions import ConditionsConfig
from mm.data.loader import SampleReader
from mm.data.order import fixed_samples
from mm.data.scanning import scan
from tests.support import families, models, runs

VACE = models.every()["vace"]


def test_each_kind_comes_as_often_as_it_says():
    chances = ConditionsConfig(first_frame=0.2, first_and_last=0.3, extend=0.1, control=0.5, mask=1)
    drawn = Counter(chances.draw(seed) for seed in range(8000))
    frames = {(): 0.4, ("first_frame",): 0.2, ("first_frame", "last_frame"): 0.3, ("extend",): 0.1}
    expected = {
        frozenset({*kinds, *control, "mask"}): chance / 2
        for kinds, chance in frames.items()
        for control in ((), ("control",))
    }
    assert {kinds: count / 8000 for kinds, count in drawn.items()} == pytest.approx(
        expected, abs=0.015
    )


@given(st.lists(st.integers(0, 3), min_size=5, max_size=5).filter(any), st.integers(0, 2))
def test_the_store_holds_whatever_can_be_drawn(weights, control):
    names = ("first_frame", "last_frame", "first_and_last", "extend")
    shares = {name: weight / sum(weights) for name, weight in zip(names, weights, strict=False)}
    chances = ConditionsConfig(**shares, control=control / 2)
    assert {chances.draw(seed) for seed in range(300)} == chances.outcomes()


@pytest.mark.parametrize(
    ("key", "clean"),
    [("first_frame", [0]), ("last_frame", [3]), ("first_and_last", [0, 3]), ("extend", [0, 1])],
)
def test_given_frames_are_clean_and_add_no_loss(saved, key, clean):
    job = families.Case("ti2v", "t2v").settings(saved("ti2v"))
    model = mm.SoRAModel(mm.load_config(job, "train.device=cpu", f"conditions.{key}=1"))
    clip = torch.rand(3, 13, 32, 32, generator=torch.manual_seed(0)) * 2 - 1
    clip[:, 8:] = clip[:, -1:]  # a last frame is given as if it were held
    sample = model.encode(clip, "a cat", 1)
    inputs, prediction = model.add_noise([sample]).inputs, model([sample])
    assert (inputs.timesteps[0] == 0).nonzero().flatten().tolist() == clean
    whole, held = (model.encoders.encode_clip(own)["mean"] for own in (clip, clip[:, 8:]))
    for frame in clean:
        torch.testing.assert_close(
            inputs.latents[0, :, frame], held[:, 1] if frame == 3 else whole[:, frame]
        )
    errors = (prediction.output - prediction.target.values).square()[0]
    generated = [frame for frame in range(4) if frame not in clean]
    torch.testing.assert_close(model.compute_loss(prediction), errors[:, generated].mean())


def test_vace_is_shown_nothing_of_what_it_must_generate(saved, conditioned):
    model = mm.SoRAModel(mm.load_config(VACE.job(saved("vace"), conditioned)))
    clip, other = torch.rand(2, 3, *VACE.shape, generator=torch.manual_seed(0)) * 2 - 1
    mask = torch.from_numpy(models.moving_mask(*VACE.shape)).permute(3, 0, 1, 2) / 127.5 - 1

    def context(pixels, *kinds):
        given = model.spec.given_by(pixels, {"mask": mask}, {}).only(frozenset(kinds))
        return model.spec.conditioning.encode_one(given, model.encoders)["context"]

    assert context(clip, "mask").equal(context(torch.where(mask > 0, other, clip), "mask"))
    assert not context(clip, "mask").equal(context(other, "mask"))
    prefix = torch.cat([clip[:, :5], other[:, 5:]], 1)
    assert context(clip, "extend").equal(context(prefix, "extend"))
    assert not context(clip, "extend").equal(context(other, "extend"))


def test_a_sample_gets_only_the_files_of_its_row_and_a_still_no_frames(saved, conditioned):
    config = mm.load_config(
        VACE.job(saved("vace"), conditioned),
        *(
            "conditions.first_and_last=1",
            "conditions.mask=1",
            "data.window=random",
            "data.crop=random",
        ),
    )
    dataset = scan(config.data, condition_kinds=config.file_kinds)
    loaded = list(map(SampleReader(dataset, 0, None, config.spec), fixed_samples(dataset, 6)))
    ends = {"first_frame", "last_frame"}
    assert {one.name.rpartition("/")[2]: one.kinds for one in loaded} == {
        **{f"{n}.mp4": ends | {"control", "reference"} for n in (0, 2, 4)},
        **{"1.mp4": ends | {"mask"}, "3.mp4": ends | {"control", "mask"}, "still.png": set()},
    }
    for one in (one for one in loaded if "control" in one.kinds):  # it is the clip's negative
        assert (255 - one.files["control"].float() - one.video).abs().mean() < 5


def test_named_files_are_used_unasked_and_never_ignored(job, saved, conditioned, tmp_path):
    job = [*job, f"data.path={conditioned}", "train.steps=1"]
    with pytest.raises(
        mm.UserError, match=r"control_path, but wan cannot take .*conditions.control=0"
    ):
        mm.train(job)
    mm.train(job, [f"conditions.{kind}=0" for kind in models.FILE_KINDS])

    job = [
        *job,
        f"from_pretrained={saved('vace')}",
        "train.global_batch_size=6",
        "train.micro_batch_size=2",
    ]
    unasked = mm.train(job, f"train.output_dir={tmp_path}/unasked")
    without = mm.train(job, "conditions.control=0", f"train.output_dir={tmp_path}/without")
    assert json.loads((unasked / "config.json").read_text())["conditions"]["control"] == 1
    assert runs.curve(unasked)[0, 1] != runs.curve(without)[0, 1]


def test_the_store_follows_a_files_content_and_the_kinds(saved, conditioned, tmp_path):
    manifest = shutil.copytree(conditioned.parent, tmp_path / "data") / conditioned.name
    job = [*VACE.job(saved("vace"), manifest), f"data.cache_dir={tmp_path}/store", "train.steps=1"]
    job += ["load_video_features=true", "conditions.mask=0", "conditions.reference=0"]
    models.run("encode", *job)
    mm.train(job, "conditions.first_and_last=0.9", f"train.output_dir={tmp_path}/other-chance")
    job.append(f"train.output_dir={tmp_path}/run")
    with pytest.raises(mm.UserError, match="lacks the latents of 6 clip"):
        mm.train(job, "conditions.extend=0.2")
    shutil.copyfile(manifest.with_name("control2.mp4"), manifest.with_name("control3.mp4"))
    with pytest.raises(mm.UserError, match=r"lacks the latents of 1 clip.*3\.mp4"):
        mm.train(job)


@pytest.mark.parametrize(
    ("model", "settings", "message"),
    [
        ("wan", "conditions.mask=0.5", "wan cannot take the condition mask"),
        ("cogvideox-2b", "conditions.first_and_last=1", "cannot take the condition first_frame"),
        (
            "wan",
            "conditions.first_frame=0.6 conditions.extend=0.6",
            "can add up to 1, and not to 1.2",
        ),
        ("wan", "conditions.extend=1 conditions.extend_frames=7", "Use 5"),
        ("wan", "conditions.extend=1 diffusion.condition_frames=[0,1]", "both choose the frames"),
        ("wan", "diffusion.audio_weight=2", "wan has no sound"),
        ("vace", "conditions.control=1", "no row of data.path has a control_path"),
        ("vace", "train.cuda_graph=true", "cuda_graph"),
    ],
)
def test_what_cannot_train_is_refused(job, saved, model, settings, message):
    with pytest.raises(mm.UserError, match=message):
        mm.train(job, f"from_pretrained={saved(model)}", settings.split())
