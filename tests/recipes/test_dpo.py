import math
import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import mm
from mm.cli import main
from mm.nn.features import Latents
from mm.recipes.dpo import DpoRecipe
from tests.support import families, media, models, pipelines, runs
from tests.support.pipelines import DPO
from tests.support.subsets import in_ci


@pytest.fixture
def pairs(clips, tmp_path):
    return [*DPO, f"data.path={media.write_pairs(tmp_path / 'pairs.csv', clips)}"]


@pytest.mark.slow
def test_a_step_is_the_papers_on_diffusers_models(job, wan, clips, tmp_path, monkeypatch):
    data = media.write_pairs(tmp_path / "pairs.csv", clips, [(0, 1)] * 4)
    job = [*job, *DPO, f"data.path={data}", "train.global_batch_size=4", "train.micro_batch_size=2"]
    run, seen, loss = mm.train(job, "train.steps=1"), [], DpoRecipe.loss
    monkeypatch.setattr(DpoRecipe, "loss", lambda s, p, b: seen.append(b) or loss(s, p, b))
    first, line = runs.metrics(mm.train(job, "train.steps=2"))
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6)

    policy = pipelines.trained_wan(wan, run, "predictor", 1)
    reference, model = (
        families.open_pipeline(wan, "t2v").transformer,
        mm.SoRAModel(mm.load_config(job)),
    )
    size = {"frames": 5, "height": 32, "width": 48, "fps": 8}
    chosen, rejected = (
        model.encode(mm.data.read_clip(clips / f"clip{n}.mp4", **size), "a", 0).video["mean"]
        for n in (0, 1)
    )
    margins = []
    for inputs, target, *_ in seen:
        level = inputs.timesteps.view(-1, 1, 1, 1, 1) / 1000
        noise, clean = (inputs.latents + (end - level) * target.values for end in (1, 0))
        torch.testing.assert_close(noise[::2], noise[1::2])
        assert torch.equal(level[::2], level[1::2]) and level[0] != level[2]
        assert (
            F.cosine_similarity(*(d.flatten() for d in (clean[0] - clean[1], chosen - rejected)), 0)
            > 0.5
        )
        ours, theirs = (
            (pipelines.velocity(own, inputs) - target.values).square().flatten(1).mean(1)
            for own in (policy, reference)
        )
        margins.append(-0.5 * 20 * ((ours[::2] - ours[1::2]) - (theirs[::2] - theirs[1::2])))
    (expected := -F.logsigmoid(margin := torch.cat(margins)).mean()).backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in policy.parameters()])
    assert [line["loss"], line["grad_norm"]] == pytest.approx([expected.item(), norm.item()], 1e-4)
    assert line["accuracy"] == (margin > 0).float().mean()
    assert line["margin"] == pytest.approx(margin.mean().item(), abs=1e-4) != 0


def _error_alone(model, clip, with_sound):
    """In a pass of its own: the video's squared error, and a quarter of the sound's."""
    video = Latents({k: v for k, v in clip.video.items() if with_sound or k != "audio"})
    prediction = model([replace(clip, video=video)])
    error = prediction.target.squared_error(prediction.output)[0]
    if with_sound:
        sound = prediction.outputs["audio"], prediction.targets["audio"].values
        return error + 0.25 * F.mse_loss(*sound)
    return error


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(["minimax_h3", "ltx2.3", "hunyuan15_i2v"], ["minimax_h3"]))
def test_a_pair_counts_its_sound_if_both_clips_have_it(
    saved, conditioned, tmp_path, monkeypatch, name
):
    rows = [  # Clips 0 and 3 are silent.
        f"{conditioned.parent}/{chosen}.mp4,{conditioned.parent}/{rejected}.mp4,pair {'a' * chosen}"
        for chosen, rejected in ((1, 2), (4, 0), (3, 1))
    ]
    (tmp_path / "pairs.csv").write_text("\n".join(["chosen,rejected,caption", *rows]))
    case = models.every()[name]
    plain = [*case.job(saved(name), tmp_path / "pairs.csv"), "diffusion.distilled_guidance=1"]
    plain += ["diffusion.audio_weight=0.25"] if case.sound else []
    job = [*plain, *DPO, "train.global_batch_size=3", f"train.output_dir={tmp_path}/run"]
    run = mm.train(job, "train.steps=1")
    policy = mm.SoRAModel(mm.load_config(plain, f"predictor.from_pretrained={run}"))
    reference = mm.SoRAModel(mm.load_config(plain))
    seen = []
    add_noise = DpoRecipe.add_noise
    monkeypatch.setattr(DpoRecipe, "add_noise", lambda s, p: seen.append(p) or add_noise(s, p))
    _, line = runs.metrics(mm.train(job, "train.steps=2"))

    sounds = [all("audio" in clip.video for clip in pair) for pair in seen]
    assert sorted(sounds) == [False, False, case.sound]
    margins = []
    for pair, sound in zip(seen, sounds, strict=True):
        chosen, rejected = (
            _error_alone(reference, clip, sound).detach() - _error_alone(policy, clip, sound)
            for clip in pair
        )
        margins.append(20 / 2 * (chosen - rejected))
    expected = -F.logsigmoid(torch.stack(margins)).mean()
    expected.backward()
    norm = torch.nn.utils.get_total_norm(
        [w.grad for w in policy.parameters() if w.grad is not None]
    )
    assert [line["loss"], line["grad_norm"]] == pytest.approx([expected.item(), norm.item()], 1e-4)
    assert line["loss"] != pytest.approx(math.log(2), 1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("start", ["full", "lora", "its own lora"])
def test_it_starts_at_ln_2_and_resumes_without_its_parent(job, pairs, unbroken, tmp_path, start):
    parent = mm.train(job, "lora.rank=2", "train.lr=2e-2", f"train.output_dir={tmp_path}/parent")
    more = {
        "full": [f"from_pretrained={parent}"],
        "lora": [f"from_pretrained={parent}", "lora.rank=2"],
        "its own lora": [f"lora.from_pretrained={parent}"],
    }[start]
    whole = unbroken(*pairs, *more)
    losses = [line["loss"] for line in runs.metrics(whole)]
    assert losses[0] == pytest.approx(math.log(2), abs=1e-6) != losses[1]
    mm.train(job, pairs, more, "train.steps=2")
    shutil.rmtree(parent / "checkpoints")
    runs.assert_same_curve(mm.train(job, pairs, more), whole, 0)
    if start == "its own lora":
        with pytest.raises(mm.UserError, match="lora.from_pretrained was set"):
            mm.train(job, pairs, "lora.rank=2", "lora.from_pretrained=null")


@pytest.mark.slow
def test_stored_features_give_the_same_run(job, pairs, unbroken, tmp_path):
    stored = [
        f"data.cache_dir={tmp_path}/store",
        "load_video_features=true",
        "load_text_features=true",
    ]
    assert main(["encode", *job, *pairs, *stored]) == 0
    assert len(list(tmp_path.glob("store/video/*/*"))) == 6  # of ten clips in pairs
    runs.assert_same_curve(mm.train(job, pairs, stored), unbroken(*pairs), 0)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["cogvideox-2b t2v", "ltx i2v", "wan-i2v i2v", "a14b t2v"])
def test_other_models_start_at_ln_2_in_bf16(job, pairs, saved, case):
    case = families.Case(*case.split())
    more = ["predictor.expert=low", "lora.rank=2"] * (case.model == "a14b")
    own = ["train.steps=2", "train.precision=bf16", "train.micro_batch_size=2"]
    first, second = runs.metrics(mm.train(job, pairs, case.settings(saved(case.model)), own, more))
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-6) != second["loss"]


@pytest.mark.slow
def test_a_clip_that_fails_to_decode_takes_its_pair_out(job, tmp_path, monkeypatch):
    clips, seen, loss = media.write_dataset(tmp_path / "clips", 4), [], DpoRecipe.loss
    media.damage(clips / "clip1.mp4")
    data = media.write_pairs(tmp_path / "pairs.csv", clips, [(0, 1), (2, 3)])
    monkeypatch.setattr(DpoRecipe, "loss", lambda s, p, b: seen.append(b.weight) or loss(s, p, b))
    (line,) = runs.metrics(mm.train(job, DPO, f"data.path={data}", "train.steps=1"))
    assert sorted(seen) == [0, 2] and line["loss"] == pytest.approx(math.log(2), abs=1e-6)


@pytest.mark.slow
def test_a_tuned_run_distils_on_its_chosen_clips(job, pairs, tmp_path, caplog):
    teacher = mm.train(job, pairs, "train.steps=1")
    own = [s for s in pipelines.SMALL_JOB if not s.startswith("data.")]
    with caplog.at_level("INFO", "mm"):
        place = [f"train.output_dir={tmp_path}/student", "train.steps=1"]
        mm.train(own, "recipe=distill", f"distill.teacher={teacher}", place)
    assert "5 usable clips (" in caplog.text


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ("data.pairs=false", "trains on pairs"),
        ("data.window=all", "does not work with pairs"),
        ("predictor.quantize=int8", "a quantised reference"),
        ("predictor.from_pretrained=null", "tunes a trained model"),
        ("data.path={clips}", "has no pairs"),
        ("recipe=sora dpo=null data.pairs=true", "would train on the rejected clips too"),
        ("recipe=sora", "dpo has no effect"),
    ],
)
def test_what_would_train_on_the_wrong_thing_is_refused(job, pairs, clips, more, message):
    with pytest.raises(mm.UserError, match=message):
        mm.train(job, pairs, more.format(clips=clips).split())
