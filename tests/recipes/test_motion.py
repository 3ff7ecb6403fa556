"""`preserve` on stills: the base's clips and their loss against diffusers, and their file."""

import json
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import mm
from mm.cli import main
from mm.common.seeding import derive
from mm.config.conditions import FILE_KINDS
from mm.data.sources.sidecars import contents
from mm.sampling import base_clips
from tests.recipes.test_preserve import LAYOUTS, OFF, Plain, flat, is_close, steps_of
from tests.support import families, media, models, runs, turbo
from tests.support.subsets import in_ci

FILE = "base-clips.safetensors"
HELD = ["lora.rank=2", "data.trigger=zxq", "preserve.class_word=dog", "preserve.every=1"]
HELD += ["preserve.clips=3", "diffusion.sample_steps=2", "train.lr=1e-2"]


@pytest.fixture(scope="module")
def stills(tmp_path_factory):
    media.write_stills(folder := tmp_path_factory.mktemp("stills"), 4)
    return folder


@pytest.fixture
def held(job, stills):
    return [*job, *HELD, f"data.path={stills}"]


def curve(run, name="motion_loss"):
    return [line.get(name) for line in runs.metrics(run)]


def captions_in(run):
    with safe_open(run / FILE, "pt") as file:
        return json.loads(file.metadata()["mm_base_clips"])["captions"]


def assert_same_run(run, reference):
    runs.assert_same_curve(run, reference)
    for name in ("motion_loss", "preserve_loss", "grad_norm"):
        found, expected = ([loss or 0 for loss in curve(each, name)] for each in (run, reference))
        assert found == pytest.approx(expected, 2e-3), name
    torch.testing.assert_close(
        load_file(run / FILE), load_file(reference / FILE), atol=1e-3, rtol=1e-3
    )


@pytest.mark.slow
def test_the_clip_and_its_loss_are_those_of_diffusers_with_peft(held, wan, tmp_path):
    held += ["preserve.clips=1", "text_encoder.max_length=512", "diffusion.sample_guidance=3"]
    held += ["diffusion.noise_range=[0.7,0.9]"]  # At low noise, a prediction changes little.
    (_, plain), adapter = steps_of([*held, OFF], 2)
    (_, step), _ = steps_of([*held, "preserve.weight=200"], 2)
    (caption,) = captions_in(tmp_path / "run")
    class_caption = caption.replace("zxq", "dog")
    assert caption.startswith("zxq still")

    theirs = Plain(wan, adapter)
    theirs.model.disable_adapters()
    expected = theirs.pipeline(
        class_caption,
        **{"num_frames": 5, "height": 32, "width": 48, "output_type": "latent"},
        num_inference_steps=2,
        guidance_scale=3,
        generator=torch.Generator().manual_seed(derive(0, "base clip", 0)),
    ).frames
    clip = load_file(tmp_path / "run" / FILE)["0.mean"]
    torch.testing.assert_close(clip, expected[0], atol=1e-3, rtol=1e-3)

    (sample,), batch = step.noised[0]
    assert sample.video["mean"].equal(clip)

    def changes(prompt):
        level = batch.inputs.timesteps / 1000
        clean = batch.inputs.latents - level * theirs.predict(batch.inputs, prompt)
        return ((clean[:, :, 1:] - clean[:, :, :-1]).square().mean(1) + 1e-3).sqrt()

    with torch.no_grad():
        base = changes(class_caption)
    theirs.model.enable_adapters()
    loss = (changes(caption) - base).square().mean()
    assert step.metrics == pytest.approx({**plain.metrics, "motion_loss": loss.item()}, 1e-3)
    assert is_close(flat(step) - flat(plain), theirs.gradients(30 * 200 * loss))

    # One clip has three passes' work, and a step of two such clips has four.
    (clips_step,), _ = steps_of([*held, OFF, "data.path=" + str(one_clip(tmp_path))])
    assert step.flops - plain.flops == pytest.approx(clips_step.flops * 3 / 4)


def one_clip(root):
    (root / "clip").mkdir()
    return media.write_dataset(root / "clip", 1)


@pytest.mark.slow
def test_a_run_resumes_exactly_from_its_mirror_on_the_same_clips(held, tmp_path, monkeypatch):
    reference = mm.train(held, f"train.output_dir={tmp_path}/unbroken")
    assert [bool(loss) for loss in curve(reference)] == [False, True, False, True]
    assert [loss is not None for loss in curve(reference, "preserve_loss")] == [True, False] * 2
    run = mm.train(held, "train.steps=1", f"logging.mirror={tmp_path}/mirror")
    assert len(set(captions_in(run))) == 3
    assert FILE not in contents(run)[1]
    shutil.rmtree(run)
    shutil.copytree(tmp_path / "mirror", run)
    with monkeypatch.context() as patch:
        patch.delattr(base_clips, "sample_latents")
        mm.train(held, "diffusion.sample_steps=3")
    assert runs.curve(run).tolist() == runs.curve(reference).tolist()
    assert curve(run) == curve(reference)

    mm.train(held, "train.steps=5", "preserve.clip_shape=[9,32,32]")
    assert load_file(run / FILE)["2.mean"].shape == (4, 3, 4, 4)


@pytest.mark.slow
@pytest.mark.parametrize("is_weights", [True, False])
def test_another_file_of_that_name_is_kept(held, tmp_path, is_weights):
    (path := tmp_path / "run" / FILE).parent.mkdir()
    path.write_text("mine")
    if is_weights:
        save_file({"0.mean": torch.ones(1)}, path)
    before = path.read_bytes()
    with pytest.raises(mm.UserError, match=f"cannot tell that it wrote .*{FILE}"):
        mm.train(held)
    assert path.read_bytes() == before


@pytest.mark.slow
@pytest.mark.parametrize(
    ("of_stills", "of_clips", "expected"),
    [
        ({}, {}, False),
        ({"repeats": 2}, {}, True),
        ({"repeats": 3}, {"repeats": 2}, False),
        ({"weight": 0.6}, {"weight": 0.4}, True),
    ],
)
def test_more_than_half_of_the_samples_must_be_stills(
    held, stills, clips, tmp_path, of_stills, of_clips, expected
):
    """There are four stills and six clips."""
    sources = [{"path": str(stills), **of_stills}, {"path": str(clips), **of_clips}]
    (_, step), _ = steps_of([*held, f"data.path={json.dumps(sources)}"], 2)
    assert ("motion_loss" in step.metrics) == (tmp_path / "run" / FILE).exists() == expected
    assert ("preserve_loss" in step.metrics) != expected


@pytest.mark.slow
def test_stills_without_a_trigger_keep_their_motion_too(held):
    held += ["data.trigger=null", "preserve.class_word=null", "preserve.weight=1"]
    (first, second), _ = steps_of(held, 2)
    assert list(first.metrics) == ["loss"] and second.metrics["motion_loss"] > 0
    with pytest.raises(mm.UserError, match="nothing to hold"):
        mm.train(held, "preserve.clips=0")


@pytest.mark.slow
def test_adapters_for_sampling_or_training_do_not_change_the_clips(held, wan, tmp_path):
    """Without the run's few steps, the base takes its family's guidance and the most steps."""
    path = turbo.write(wan, tmp_path / "turbo.safetensors")
    held += ["preserve.clips=1", "train.steps=1"]
    plain = mm.train(held, "diffusion.sample_steps=20", f"train.output_dir={tmp_path}/plain")
    held += [f"sampling.loras={path}", "diffusion.sample_guidance=1"]
    run = mm.train(held, f"lora.training_adapters={path}")
    torch.testing.assert_close(load_file(run / FILE), load_file(plain / FILE), atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("layout", in_ci(LAYOUTS, ["shard"]))
def test_two_ranks_train_as_one_process(held, tmp_path, layout):
    """A step has three clips, so one rank has a filler."""
    held += ["train.global_batch_size=12", "train.steps=3", "train.micro_batch_size=3"]
    held += ["train.token_routing=0.3", "train.recompute=full", "lora.dropout=0.2"]
    one = mm.train(held, f"train.output_dir={tmp_path}/one")
    more = ["train.micro_batch_size=1"] if "packed" in layout else []
    runs.succeed_on_ranks(2, ["train", *held, *LAYOUTS[layout], *more])
    assert_same_run(tmp_path / "run", one)


@pytest.mark.slow
def test_each_of_two_experts_is_held_and_one_trains_without_the_other(held, saved, tmp_path):
    held += [f"from_pretrained={saved('a14b')}", "preserve.clips=1"]
    assert [bool(loss) for loss in curve(mm.train(held))] == [False, False, True, True]
    held += ["predictor.expert=low", "train.steps=2", f"train.output_dir={tmp_path}/low"]
    assert curve(mm.train(held))[1] > 0


CASES = {str(case): case for case in families.CASES}


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci([*CASES, *models.every()], ["wan-i2v", "ltx2.3"]))
def test_every_family_gives_one_curve_with_stored_features(held, saved, stills, tmp_path, name):
    """Among them are models with sound, with a first frame, and with a blank control video."""
    if name in CASES:
        held += CASES[name].settings(saved(CASES[name].model))
    else:
        held += models.every()[name].job(saved(name), stills)
        held += [f"conditions.{kind}=0" for kind in FILE_KINDS]
    held += ["train.steps=3", "data.skip_stills=false", "preserve.clips=1"]
    online = mm.train(held, f"train.output_dir={tmp_path}/online")
    assert any(curve(online))
    held += [f"data.cache_dir={tmp_path}/store", "load_video_features=true"]
    models.run("encode", *held, "load_text_features=true")
    assert_same_run(mm.train(held, "load_text_features=true"), online)


@pytest.mark.parametrize(
    ("settings", "shape"),
    [
        (["wan2.1-t2v-1.3b"], (33, 480, 832)),
        (
            ["wan2.1-t2v-1.3b", "data.frames=1", "data.height=1024", "data.width=1024"],
            (33, 624, 624),
        ),
        (["wan2.1-t2v-1.3b", "data.frames=17", "data.height=256"], (17, 256, 832)),
        (["ltx-2.3"], (49, 512, 768)),
        (["cogvideox-5b-i2v"], (49, 480, 720)),
    ],
)
def test_the_usual_shape_suits_the_model(hub, settings, shape):
    assert mm.load_config(settings, "lora.rank=2", "preserve.weight=1").preserve.clip_shape == shape


@pytest.mark.slow
def test_a_base_that_is_a_run_gives_its_own_length(job):
    run = mm.train(job, "train.steps=1")
    stills = [f"from_pretrained={run}", "data.frames=1", "data.height=64", "data.width=96"]
    assert mm.load_config(stills, HELD).preserve.clip_shape == (5, 32, 48)


@pytest.mark.parametrize(
    ("shape", "message"), [("[1,32,48]", "has one frame"), ("[6,32,48]", "frames=6 .* Use 5")]
)
def test_a_shape_that_does_not_suit_is_refused(held, shape, message):
    with pytest.raises(mm.UserError, match=f"preserve.clip_shape.*{message}"):
        mm.train(held, f"preserve.clip_shape={shape}")


@pytest.mark.slow
def test_the_plan_counts_a_clips_memory_and_passes(hub, capsys):
    def planned(*settings):
        job = ["wan2.1-t2v-1.3b", "lora.rank=8", "train.global_batch_size=1", "data.trigger=zxq"]
        job += ["train.recompute=none", "--devices", "1", "--memory-gb", "500", "--json"]
        assert main(["plan", job[0], *settings, *job[1:]]) == 0
        (row,) = json.loads(capsys.readouterr().out)
        return row["step_seconds"], row["breakdown"]["activations"]

    still, _ = planned("data.frames=1", OFF)
    clip, activations = planned("data.frames=33", OFF)
    seconds, held_activations = planned("data.frames=1", "preserve.weight=1")
    # One step in eight has one and a half times the stills' work more, and one that of a clip.
    assert seconds == pytest.approx(still + 1.5 * (still + clip) / 8)
    assert held_activations == pytest.approx(activations)
