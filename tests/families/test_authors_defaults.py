"""Noise levels, schedules and sampling defaults, against the formulas in the authors' source.

docs/models.md names the file behind each value.
"""

import json
import math
import shutil
from statistics import NormalDist

import diffusers
import numpy as np
import pytest
import torch
from diffusers.pipelines.ltx.pipeline_ltx_condition import linear_quadratic_schedule

import mm
from mm.cli import main
from mm.nn.features import Features, Latents
from mm.sampling.pipeline import Pipeline
from tests.support import families, runs

PROMPT, DRAWS = "a dog runs", 2000
LTX_NEGATIVE = "worst quality, inconsistent motion, blurry, jittery, distorted"
LTX_DECODE = {"decode_timestep": 0.05, "decode_noise_scale": 0.025}


def assert_same(got, expected):
    np.testing.assert_allclose(got, expected, atol=2e-4, rtol=0)


def assert_distributed(levels, cdf):
    """Kolmogorov and Smirnov's test, at one in a thousand."""
    expected = np.array([cdf(level) for level in sorted(levels)])
    assert np.abs(expected - (np.arange(len(levels)) + 0.5) / len(levels)).max() < 1.95 / DRAWS**0.5


def levels(diffusion, tokens=1, span=(0, 1)):
    clean = torch.zeros(1, tokens, 1, 1)[:0]  # no channels, so that no noise is drawn
    seeded = (torch.Generator().manual_seed(seed) for seed in range(DRAWS))
    return [diffusion.noise(clean, generator, span).timestep / 1000 for generator in seeded]


def ltx_mean(tokens):
    return 0.95 + 1.1 * (tokens - 1024) / 3072


def logit_normal(mean):
    return lambda level: NormalDist(mean).cdf(math.log(level / (1 - level)))


@pytest.mark.parametrize("tokens", [96, 1024, 7392])
@pytest.mark.parametrize("preset", ["ltx-video", "ltx-video-0.9.5"])
def test_ltx_trains_on_its_authors_noise(preset, tokens):
    drawn = levels(mm.load_config(preset).diffusion, tokens)
    assert_distributed(drawn, logit_normal(ltx_mean(tokens)))
    if tokens == 7392:  # the preset's size
        assert np.median(drawn) == pytest.approx(0.96, abs=0.01)
        assert np.mean(np.array(drawn) > 0.9) == pytest.approx(0.85, abs=0.03)


def test_each_ltx_sample_follows_its_own_token_count(saved):
    model = mm.SoRAModel(mm.load_config(f"from_pretrained={saved('ltx')}", "train.device=cpu"))

    def logit(*shape):
        sample = Features(Latents(mean=torch.zeros(4, *shape)), (torch.zeros(2, 16),), 5)
        return (model.add_noise([sample]).inputs.timesteps / 1000).logit().item()

    assert logit(4, 32, 32) - logit(1, 32, 32) == pytest.approx(1.1, abs=1e-3)


def test_hunyuan_trains_on_a_shifted_logit_normal():
    """A shift of s adds log s to the logit."""
    assert_distributed(levels(mm.load_config("hunyuan-video").diffusion), logit_normal(math.log(7)))


def test_a_users_own_logit_mean_stays_the_mean():
    config = mm.load_config("ltx-video", "diffusion.logit_mean=0.5")
    assert_distributed(levels(config.diffusion, 7392), logit_normal(0.5))


@pytest.mark.parametrize(
    ("preset", "shift"),
    [
        *[("wan2.1-t2v-1.3b", 3), ("wan2.1-t2v-14b", 3), ("wan2.1-i2v-14b", 3)],
        *[("wan2.2-ti2v-5b", 5), ("wan2.2-t2v-a14b", 12), ("wan2.2-i2v-a14b", 5)],
    ],
)
def test_each_expert_trains_on_its_part_of_the_shifted_line(preset, shift):
    spec = mm.load_config(preset).spec

    def unshifted(level):
        return level / (shift - (shift - 1) * level)

    for expert in spec.predictor.experts():
        low, high = map(unshifted, expert.noise)
        drawn = levels(spec.diffusion, span=expert.noise)
        assert_distributed(drawn, lambda level: (unshifted(level) - low) / (high - low))  # noqa: B023


@pytest.mark.parametrize("preset", ["cogvideox-2b", "cogvideox-5b", "stable-diffusion-1.5"])
def test_discrete_models_train_on_every_timestep_alike(preset):
    assert_distributed(levels(mm.load_config(preset).diffusion), lambda level: level)


@pytest.mark.parametrize(("preset", "shift"), [("cogvideox-2b", 3.0), ("cogvideox-5b", 1.0)])
def test_cogvideox_has_its_authors_loss(saved, preset, shift):
    """They weigh the error of the clean latents by 1 / (1 - alpha bar)."""
    settings = diffusers.CogVideoXDDIMScheduler.load_config(saved("cogvideox-2b") / "scheduler")
    scheduler = diffusers.CogVideoXDDIMScheduler.from_config(settings, snr_shift_scale=shift)
    clean, output = torch.randn(2, 1, 4, 2, 2, generator=torch.manual_seed(0))
    for seed in range(10):
        noised = mm.load_config(preset).diffusion.noise(clean, torch.manual_seed(seed))
        time = torch.tensor([noised.timestep])
        error = (scheduler.get_velocity(output, noised.latents, time) - clean).square().mean()
        ours = noised.weight * (output - noised.target).square().mean()
        assert ours.item() == pytest.approx(error / (1 - scheduler.alphas_cumprod[time]), 1e-3)


def shifted_line(steps, shift, top=1.0):
    line = np.linspace(top, 0, steps + 1)[:-1]
    return shift * line / (1 + (shift - 1) * line)


def ltx_line(steps, tokens):
    rest = 1 - shifted_line(steps, math.exp(ltx_mean(tokens)))
    return 1 - rest * 0.9 / rest[-1]


# Wan's line starts at 0.999 and diffusers' ends at 0.001, and both round down to a timestep.
WAN_SLACK = 0.008
SCHEDULES = {
    "wan2.1-t2v-1.3b": ("wan", 5.0, shifted_line(50, 5, 0.999)),
    "wan2.1-t2v-14b": ("wan", 5.0, shifted_line(50, 5, 0.999)),
    "wan2.1-i2v-14b": ("wan", 5.0, shifted_line(40, 3, 0.999)),
    "wan2.2-ti2v-5b": ("wan", 5.0, shifted_line(50, 5, 0.999)),
    "wan2.2-t2v-a14b": ("wan", (4.0, 3.0), shifted_line(40, 12, 0.999)),
    "wan2.2-i2v-a14b": ("wan", 3.5, shifted_line(40, 5, 0.999)),
    "hunyuan-video": ("hunyuan", 6.0, shifted_line(50, 7)),
    "ltx-video": ("ltx", 3.0, ltx_line(40, 7392)),
    "ltx-video-0.9.5": ("ltx-0.9.5", 3.0, linear_quadratic_schedule(40).numpy()),
    "cogvideox-2b": ("cogvideox-2b", 6.0, np.arange(999, 0, -20) / 1000),
    "cogvideox-5b": ("cogvideox-2b", 6.0, np.arange(999, 0, -20) / 1000),
    "cogvideox1.5-5b": ("cogvideox-2b", 6.0, np.arange(999, 0, -20) / 1000),
}


@pytest.mark.parametrize("preset", SCHEDULES)
def test_a_preset_samples_on_its_authors_schedule(saved, preset):
    model, guidance, sigmas = SCHEDULES[preset]
    config = mm.load_config(preset, f"diffusion.from_pretrained={saved(model)}")
    spec = config.spec
    steps, usual = spec.sampling_defaults()
    sampler = spec.diffusion.start_sampling(steps, spec.tokens(config.data.shapes[0]), None)
    assert usual == guidance
    slack = WAN_SLACK if model == "wan" else 1e-5
    np.testing.assert_allclose(sampler.timesteps / 1000, sigmas, atol=slack, rtol=0)
    negative = spec.negative_prompt()
    assert (
        negative.endswith("倒着走")
        if model == "wan"
        else negative == LTX_NEGATIVE * ("ltx" in model)
    )


@pytest.mark.parametrize("steps", [1, 2, 3, 7, 8, 50])
def test_the_linear_quadratic_schedule_holds_at_any_length(saved, steps):
    diffusion = mm.load_config(f"from_pretrained={saved('ltx-0.9.5')}").diffusion
    times = diffusion.start_sampling(steps, 100, None).timesteps
    torch.testing.assert_close(times / 1000, linear_quadratic_schedule(steps))


def preset_frames(preset, folder, tmp_path, *flags):
    sizes = families.tiny_preset(preset, folder)
    return families.our_frames(preset, "t2v", tmp_path, PROMPT, *flags, *sizes)


@pytest.mark.parametrize(
    ("flags", "guidance"),
    [([], (4, 3)), (["--guidance", 2], (2, 2)), (["diffusion.sample_guidance=[3,0]"], (3, 1))],
    ids=str,
)
def test_each_expert_samples_with_its_own_guidance(saved, tmp_path, monkeypatch, flags, guidance):
    """On latents: the tiny VAE magnifies their rounding a hundredfold in a few pixels."""
    decoded, decode = [], Pipeline.decode_with_sound
    monkeypatch.setattr(
        Pipeline, "decode_with_sound", lambda *a: decoded.append(a[1]["video"]) or decode(*a)
    )
    folder = families.edited(saved("a14b"), tmp_path / "base", boundary_ratio=0.875)
    pipeline = families.open_pipeline(folder, "t2v")
    pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config, flow_shift=12.0)
    expected = families.their_frames(
        pipeline,
        PROMPT,
        negative_prompt=mm.load_config("wan2.2-t2v-a14b").diffusion.sample_negative_prompt,
        guidance_scale=guidance[0],
        guidance_scale_2=guidance[1],
        output_type="latent",
    )
    assert pipeline.scheduler.timesteps[-1] < 875  # so both experts ran
    preset_frames("wan2.2-t2v-a14b", folder, tmp_path, *flags)
    torch.testing.assert_close(decoded[0], expected, atol=2e-5, rtol=0)


def test_the_ltx_preset_samples_with_its_text_length_and_negative_prompt(saved, tmp_path):
    pipeline = families.open_pipeline(saved("ltx"), "t2v")
    for flags, negative in (([], LTX_NEGATIVE), (["--negative-prompt", ""], "")):
        theirs = {"negative_prompt": negative, "max_sequence_length": 256}
        expected = families.their_frames(pipeline, PROMPT, **theirs)
        assert_same(preset_frames("ltx-video", saved("ltx"), tmp_path, *flags), expected)


def test_ltx_decodes_from_slightly_noisy_latents_where_its_decoder_denoises(saved, tmp_path):
    pipeline = families.open_pipeline(saved("ltx-0.9.1"), "t2v")
    ours = families.our_frames(saved("ltx-0.9.1"), "t2v", tmp_path, PROMPT)
    assert_same(ours, families.their_frames(pipeline, PROMPT, **LTX_DECODE))
    assert np.abs(ours - families.their_frames(pipeline, PROMPT)).max() > 2e-3


def test_ltx_095_samples_and_exports_as_its_own_pipeline(job, saved, tmp_path):
    def theirs(folder, kind):
        pipeline = kind.from_pretrained(folder)
        assert isinstance(pipeline, diffusers.LTXConditionPipeline)
        return families.their_frames(pipeline, PROMPT, **LTX_DECODE)

    base = saved("ltx-0.9.5")
    ours = families.our_frames(base, "t2v", tmp_path, PROMPT)
    assert_same(ours, theirs(base, diffusers.LTXConditionPipeline))
    run = mm.train(job, f"from_pretrained={base}", "train.steps=1")
    assert main(["export", str(run), "--output", f"{tmp_path}/out"]) == 0
    ours = families.our_frames(run, "t2v", tmp_path, PROMPT)
    assert_same(ours, theirs(tmp_path / "out", diffusers.DiffusionPipeline))


def test_cogvideox_5b_samples_with_dynamic_guidance(saved, tmp_path):
    pipeline = families.open_pipeline(saved("cogvideox-5b"), "t2v")
    config = pipeline.scheduler.config
    pipeline.scheduler = pipeline.scheduler.from_config(config, snr_shift_scale=1.0)
    expected = families.their_frames(pipeline, PROMPT, use_dynamic_cfg=True, num_inference_steps=7)
    ours = preset_frames("cogvideox-5b", saved("cogvideox-5b"), tmp_path, "--steps", 7)
    assert_same(ours, expected)


def test_a_bare_pipeline_keeps_diffusers_defaults_unless_they_are_wrong_for_it(saved):
    def bare(model, *more):
        return mm.load_config(f"from_pretrained={saved(model)}", more)

    a14b = bare("a14b").spec
    assert (*a14b.sampling_defaults(), a14b.negative_prompt()) == (50, 5, "")
    assert a14b.diffusion.scheduler().config.flow_shift == 3
    assert (bare("wan").data.shapes, bare("wan").data.fps) == ([(81, 480, 832)], 16)
    assert (bare("ti2v").data.shapes, bare("ti2v").data.fps) == ([(121, 704, 1280)], 24)
    assert bare("ltx").text_encoder[0].max_length == 128


@pytest.mark.parametrize(
    ("more", "tiled"),
    [([], True), (["sampling.tiled_decoding=false"], False), (["ae.tiling=false"], False)],
)
def test_hunyuan_decodes_in_tiles_and_encodes_whole(saved, monkeypatch, more, tiled):
    kind, calls = diffusers.AutoencoderKLHunyuanVideo, []
    decode = kind.tiled_decode
    monkeypatch.setattr(kind, "tiled_decode", lambda *a, **k: calls.append(1) or decode(*a, **k))
    model = mm.load(saved("hunyuan"), "train.device=cpu", *more)
    model.generate("a", frames=1, height=16, width=272, steps=1)
    assert bool(calls) == tiled and not model.config.ae.tiling


def test_a_preset_without_weights_cannot_be_sampled():
    for preset in ("demo", "vae", "mnist"):
        with pytest.raises(mm.UserError, match=f"{preset} has no published weights"):
            mm.load(preset)


def test_a_run_inherits_its_presets_sampling_defaults(job, saved, tmp_path):
    sizes = families.tiny_preset("wan2.2-t2v-a14b", saved("a14b"))
    previews = ["preview.prompts=a", "preview.batch=0", "preview.steps=2"]
    run = mm.train("wan2.2-t2v-a14b", job, sizes, previews, "train.lr=0", "train.steps=1")
    small = {"frames": 1, "height": 16, "width": 16}
    expected = mm.load("wan2.2-t2v-a14b", *sizes).generate(PROMPT, **small)
    assert_same(mm.load(run).generate(PROMPT, **small), expected)


def as_first_released(run):
    """Without the keys that the first release did not write."""
    for path in run.glob("checkpoints/*/checkpoint.json"):
        manifest = json.loads(path.read_text())
        for key in ("stated", "checksum", "last_finite"):
            manifest.pop(key, None)
        for section in manifest["config"].values():
            for key in ("causal_stride", "linear_quadratic", "sample_negative_prompt", *LTX_DECODE):
                section.pop(key, None) if isinstance(section, dict) else None
        path.write_text(json.dumps(manifest))


OLD_LTX = ["diffusion.timesteps=logit_normal", "text_encoder.max_length=128"]
OLD_095 = ["predictor.causal_stride=null", "text_encoder.padding=encoded"]
OLD_095 += ["diffusion.decode_timestep=0", "diffusion.decode_noise_scale=0"]
STORED = ["load_text_features=true", "load_video_features=true"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "model", "old"),
    [
        ("ltx-video", "ltx", OLD_LTX),
        ("ltx-video", "ltx-0.9.5", [*OLD_LTX, *OLD_095]),
        ("wan2.2-t2v-a14b", "a14b", ["diffusion.shift=3", "diffusion.sample_shift=null"]),
    ],
)
def test_a_resumed_run_keeps_the_defaults_that_it_began_with(
    job, saved, tmp_path, caplog, capsys, preset, model, old
):
    caplog.set_level("INFO", "mm")
    sizes = families.tiny_preset(preset, saved(model))
    job = [preset, *job, *sizes, *STORED, f"data.cache_dir={tmp_path}/store"]
    assert main(["encode", *job, *old]) == 0
    whole = mm.train(job, old, f"train.output_dir={tmp_path}/whole")
    as_first_released(whole)
    as_first_released(mm.train(job, old, "train.steps=2"))
    capsys.readouterr()
    assert main(["encode", *job]) == 0
    assert "0 latent(s) and 0 text(s)" in capsys.readouterr().err
    mm.train(mm.load_config(job, "train.steps=3"))
    run = mm.train(job)
    runs.assert_same_curve(run, whole, 1e-6)
    assert f"began with: {old[0].partition('=')[0]}" in caplog.text.replace(", ", " began with: ")
    as_first_released(run)
    small = {"frames": 1, "height": 16, "width": 16, "steps": 3}
    moved = f"from_pretrained={shutil.copytree(saved(model), tmp_path / 'moved')}"
    assert_same(mm.load(run, moved).generate("a", **small), mm.load(whole).generate("a", **small))


def test_a_first_release_run_on_one_of_two_experts_does_not_go_on(job, saved):
    job = [*job, f"from_pretrained={saved('a14b')}"]
    as_first_released(mm.train(job, "predictor.boundary_ratio=null", "train.steps=1"))
    with pytest.raises(mm.UserError, match="high-noise expert alone, on all noise"):
        mm.train(job)


def test_what_the_user_sets_now_is_still_checked(job, tmp_path):
    mm.train(job, "diffusion.shift=5", "train.steps=1")
    for more in (["diffusion.shift=4"], ["diffusion.shift=5", "diffusion.weighting=bell"]):
        with pytest.raises(mm.UserError, match="different model: diffusion"):
            mm.train(job, more)
    config = mm.load_config(job, "diffusion.shift=5")
    config.diffusion.logit_std = 2
    with pytest.raises(mm.UserError, match="logit_std was 1.0 and is now 2"):
        mm.train(config)
