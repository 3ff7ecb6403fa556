"""Every family and task against diffusers."""

import json

import diffusers
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

import mm
from mm.families.flops import Flops
from mm.nn.features import Features, Latents
from mm.sampling.rollout import rollout
from tests.support import families

every_case = pytest.mark.parametrize("case", families.CASES, ids=str)


def build(case, saved, *more):
    settings = [*case.settings(saved(case.model)), "data.fps=8", "train.device=cpu", *more]
    return mm.SoRAModel(mm.load_config(settings))


def two_samples(model):
    clips = torch.rand(2, 3, 9, 32, 64, generator=torch.manual_seed(0)) * 2 - 1
    return [model.encode(clips[0], "a cat", 1), model.encode(clips[1], "a dog runs far " * 3, 2)]


def predict(model, batch):
    """The prediction, and the inputs that the predictor got for it."""
    seen = []
    with model.predictor.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        return model(batch), seen[0]


@every_case
def test_output_and_gradients_match_diffusers(case, saved):
    model, pipeline = build(case, saved), families.open_pipeline(saved(case.model), case.task)
    prediction, inputs = predict(model, two_samples(model))
    expected = families.run_theirs(pipeline, inputs)
    torch.testing.assert_close(prediction.output, expected, atol=1e-4, rtol=0)
    for output in (prediction.output, expected):
        F.mse_loss(output, prediction.target.values).backward()
    for name, weight in pipeline.transformer.named_parameters():
        ours, theirs = (
            torch.zeros_like(w) if w.grad is None else w.grad
            for w in (model.predictor.get_parameter(name), weight)
        )
        assert (ours - theirs).abs().max() <= 1e-4 * min(1, theirs.abs().max()) + 1e-7, name


@every_case
def test_samples_match_the_pipeline(case, saved, tmp_path):
    folder, prompt = saved(case.model), "a dog runs far"
    got = families.our_frames(folder, case.task, tmp_path, prompt)
    pipeline = families.open_pipeline(folder, case.task)
    np.testing.assert_allclose(got, families.their_frames(pipeline, prompt), atol=2e-4, rtol=0)
    assert np.abs(got - families.their_frames(pipeline, "a cat")).max() > 1e-3


@every_case
def test_a_long_and_a_short_caption_equal_the_two_apart(case, saved):
    model = build(case, saved)
    batch = two_samples(model)
    apart = torch.cat([model([sample]).output for sample in batch])
    torch.testing.assert_close(model(batch).output, apart, atol=2e-5, rtol=0)


@every_case
@pytest.mark.slow
def test_bf16_runs_without_complex_or_float64(case, saved):
    model, seen = build(case, saved, "train.precision=bf16"), set()
    batch = two_samples(exact := build(case, saved))
    model(batch)  # the noise schedule is built once, on the host

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            seen.update(x.dtype for x in tree_leaves((args, result)) if torch.is_tensor(x))
            return result

    with Watch():
        loss = model.compute_loss(model(batch))
    assert not any(dtype.is_complex or dtype == torch.float64 for dtype in seen)
    torch.testing.assert_close(loss, exact.compute_loss(exact(batch)), rtol=0.03, atol=0)


@pytest.mark.parametrize("name", ["cogvideox-5b", "hunyuan", "ltx"])
def test_flop_counts_are_near_torchs_count_of_diffusers(name, saved):
    model = build(families.Case(name, "t2v"), saved)
    inputs = predict(model, two_samples(model)[:1])[1]
    math_only = torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH)
    with math_only, FlopCounterMode(display=False) as counter:
        families.run_theirs(families.open_pipeline(saved(name), "t2v"), inputs)
    assert Flops(model.spec)((9, 32, 64)) == pytest.approx(counter.get_total_flops(), 0.01)


EPSILON = ["diffusion.prediction_type=epsilon", "diffusion.rescale_betas_zero_snr=false"]


@pytest.mark.parametrize(
    ("case", "more"),
    [
        *((case, []) for case in families.CASES),
        (families.Case("wan", "t2v"), ["diffusion.sampler=euler"]),
        (families.Case("cogvideox-2b", "t2v"), EPSILON),
        (families.Case("cogvideox-2b", "t2v"), [*EPSILON, "diffusion.sampler=dpm"]),
    ],
    ids=str,
)
def test_the_exact_training_target_samples_the_clean_latents_back(case, more, saved):
    """The oracle knows only what `noise` does: it solves for the target at each timestep."""
    diffusion = mm.load_config(case.settings(saved(case.model)), more).diffusion
    if diffusion.model_id == "flow_matching":
        diffusion.timesteps = "uniform"  # so that any timestep can be asked for
    generator = torch.manual_seed(0)
    clean, start = torch.randn(2, 1, 4, 3, 2, 2, generator=generator)
    sampler = diffusion.start_sampling(20, 24, generator)

    def exact(latents, index):
        time = sampler.timesteps[index].item()
        whole = diffusion.model_id == "discrete"
        span = ((time + 0.25) / 1000, (time + 0.75) / 1000) if whole else (time / 1000,) * 2
        # Latents and target are linear in the data and the noise, so two probes give both maps.
        noise = diffusion.noise(torch.zeros(1), torch.manual_seed(1), span)
        both = diffusion.noise(torch.ones(1), torch.manual_seed(1), span)
        assert noise.timestep == pytest.approx(time, abs=0.01)
        amount = (latents - (both.latents - noise.latents) * clean) / noise.latents
        return (both.target - noise.target) * clean + noise.target * amount

    def predict(latents, index):
        return {"video": exact(latents["video"], index)}

    *_, last = rollout(predict, {"video": sampler}, {"video": start})
    result = last.next_latents["video"]
    # UniPC rounds the timestep that it shows the predictor down, by up to a thousandth.
    rounding = 1e-3 * (start - clean).abs().max() * ("UniPC" in repr(diffusion.scheduler()))
    torch.testing.assert_close(result, clean, atol=2e-4 + rounding, rtol=0)


@pytest.mark.parametrize(("chances", "given"), [("[0,0,1]", {2}), ("[0.5,0.5]", {0, 1})])
def test_given_frames_are_clean_and_left_out_of_the_loss(saved, chances, given):
    model = build(families.Case("ti2v", "i2v"), saved, f"diffusion.condition_frames={chances}")
    clean, text = torch.randn(4, 3, 2, 2), (torch.randn(3, 16),)
    prediction, inputs = predict(model, [Features(Latents(mean=clean), text, s) for s in range(12)])
    counts = (inputs.timesteps == 0).sum(1).tolist()
    assert set(counts) == given
    errors = (prediction.output - prediction.target.values).square()
    for latents, count in zip(inputs.latents, counts, strict=True):
        assert [torch.equal(latents[:, t], clean[:, t]) for t in range(3)] == [
            t < count for t in range(3)
        ]
    expected = sum(error[:, n:].mean() for error, n in zip(errors, counts, strict=True)) / 12
    torch.testing.assert_close(model.compute_loss(prediction), expected)


@pytest.mark.parametrize(("expert", "low", "high"), [("high", 800, 1000), ("low", 0, 800)])
def test_each_expert_trains_on_its_side_of_the_published_boundary(saved, expert, low, high):
    model = build(families.Case("a14b", "t2v"), saved, f"predictor.expert={expert}")
    sample = (Latents(mean=torch.zeros(4, 1, 2, 2)), (torch.randn(3, 16),))
    times = predict(model, [Features(*sample, seed) for seed in range(200)])[1].timesteps
    assert low <= times.min() < low + 60 and high - 10 < times.max() <= high
    theirs = families.open_pipeline(saved("a14b"), "t2v")
    published = theirs.transformer if expert == "high" else theirs.transformer_2
    assert torch.equal(model.predictor.proj_out.weight, published.proj_out.weight)


def test_snr_weighting_follows_its_closed_form(saved):
    config = mm.load_config(f"from_pretrained={saved('cogvideox-2b')}", "diffusion.snr_gamma=5")
    shares = families.open_pipeline(saved("cogvideox-2b"), "t2v").scheduler.alphas_cumprod
    for seed in range(20):
        noised = config.diffusion.noise(torch.zeros(1), torch.manual_seed(seed))
        snr = (shares / (1 - shares))[noised.timestep].item()
        assert noised.weight == pytest.approx(min(snr, 5) / (snr + 1))


@pytest.mark.parametrize(
    ("model", "setting", "message"),
    [
        ("cogvideox-2b", "diffusion.prediction_type=epsilon", "needs diffusion.prediction_type"),
        ("cogvideox-2b", "task=i2v", "not supported"),
        ("wan-i2v", "task=t2v", "need a first frame"),
        ("wan", "predictor.expert=low", "no experts"),
        ("ti2v", "diffusion.condition_frames=[0.5,0.2]", "add up to 1"),
    ],
)
def test_impossible_settings_are_refused(saved, model, setting, message):
    with pytest.raises(mm.UserError, match=message):
        mm.load_config(f"from_pretrained={saved(model)}", setting)


WAN_I2V = {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}
WAN_5B = {"num_layers": 30, "num_attention_heads": 24, "ffn_dim": 14336, "in_channels": 48}
COG_5B = {"num_layers": 42, "num_attention_heads": 48, "use_rotary_positional_embeddings": True}
PRESETS = {  # with the published parameter counts, in millions
    "wan2.1-t2v-1.3b": (
        "Wan",
        {"num_layers": 30, "num_attention_heads": 12, "ffn_dim": 8960},
        1419,
    ),
    "wan2.1-t2v-14b": ("Wan", {}, 14288),
    "wan2.1-i2v-14b": ("Wan", WAN_I2V, 16395),
    "wan2.2-ti2v-5b": ("Wan", WAN_5B | {"out_channels": 48}, 5000),
    "wan2.2-t2v-a14b": ("Wan", {}, 14288),
    "wan2.2-i2v-a14b": ("Wan", {"in_channels": 36}, 14289),
    "cogvideox-2b": ("CogVideoX", {}, 1694),
    "cogvideox-5b": ("CogVideoX", COG_5B, 5570),
    "cogvideox1.5-5b": ("CogVideoX", COG_5B | {"patch_size_t": 2, "patch_bias": False}, 5571),
    "hunyuan-video": ("HunyuanVideo", {}, 12821),
    "ltx-video": ("LTXVideo", {}, 1923),
}


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.slow
def test_presets_have_the_real_parameters(preset):
    (kind, settings, millions), config = PRESETS[preset], mm.load_config(preset).predictor
    with torch.device("meta"):
        theirs = getattr(diffusers, f"{kind}Transformer3DModel")(**settings)
    ours = config.build()
    shapes = [{name: w.shape for name, w in m.state_dict().items()} for m in (ours, theirs)]
    assert shapes[0] == shapes[1]
    assert round(sum(weight.numel() for weight in ours.parameters()) / 1e6) == millions
    config.check_published("predictor", json.loads(theirs.to_json_string()))
