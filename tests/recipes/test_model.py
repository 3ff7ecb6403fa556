import shutil
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

import mm
from mm.nn.states import Inputs
from mm.objectives.flow import FlowMatching
from tests.support import models, pipelines
from tests.support.subsets import in_ci


def clip(seed=0):
    return torch.rand(3, 5, 32, 48, generator=torch.Generator().manual_seed(seed)) * 2 - 1


@pytest.fixture
def model(job):
    return mm.SoRAModel(mm.load_config(job))


def test_only_the_predictor_trains(model):
    model.train()
    assert all(name.startswith("predictor.") for name in model.state_dict())
    assert set(model.sharded_state_dict()) == set(model.state_dict())
    for part in (model.ae, *model.text_encoder):
        assert not any(module.training for module in part.modules())
        assert not any(weight.requires_grad for weight in part.parameters())


def test_latents_are_the_normalised_posterior(model):
    vae = pipelines.wan_vae()
    posterior = vae.encode(clip()[None]).latent_dist
    mean, std = (torch.tensor(vae.config[f"latents_{n}"]).view(4, 1, 1, 1) for n in ("mean", "std"))
    expected = (posterior.sample(torch.Generator().manual_seed(5))[0] - mean) / std
    got = model.encode(clip(), "", 0).video.sample(torch.Generator().manual_seed(5))
    torch.testing.assert_close(got, expected)


def test_a_batch_equals_its_samples_apart(model):
    batch = [model.encode(clip(0), "short", 1), model.encode(clip(1), "a far longer one " * 4, 2)]
    apart = [model.compute_loss(model([sample])) for sample in batch]
    torch.testing.assert_close(model.compute_loss(model(batch)), sum(apart) / 2)


def test_loss_is_the_mean_of_masked_means(model):
    second_frame = torch.tensor([0.0, 1.0]).view(2, 1, 1)
    batch = [model.encode(clip(0), "a", 1, mask=second_frame), model.encode(clip(1), "b", 2)]
    prediction = model(batch)
    error = (prediction.output - prediction.target.values) ** 2
    expected = (error[0, :, 1].mean() + error[1].mean()) / 2
    torch.testing.assert_close(model.compute_loss(prediction), expected)


def test_bf16_keeps_timesteps_and_gradients_in_fp32(job, model):
    mixed = mm.SoRAModel(mm.load_config(job, "train.precision=bf16"))
    seen = []
    mixed.predictor.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    batch = [model.encode(clip(), "a", 1)]
    prediction = mixed(batch)
    loss = mixed.compute_loss(prediction)
    loss.backward()
    assert isinstance(seen[0], Inputs) and seen[0].timesteps.dtype == torch.float32
    assert prediction.output.dtype == torch.bfloat16
    assert {weight.grad.dtype for weight in mixed.parameters()} == {torch.float32}
    torch.testing.assert_close(loss, model.compute_loss(model(batch)), rtol=0.02, atol=0)


def test_two_text_encoders_both_reach_the_loss(job, tmp_path):
    pipelines.text_encoder("t5", width=8).save_pretrained(tmp_path / "t5")
    pipelines.letter_tokenizer().save_pretrained(tmp_path / "t5")
    model = mm.SoRAModel(mm.load_config(job, f"text_encoder.1.from_pretrained={tmp_path}/t5"))
    sample = model.encode(clip(), "hello", 1)
    assert [states.shape[1] for states in sample.text] == [16, 8]
    before = model.compute_loss(model([sample]))
    sample.text = (sample.text[0], -sample.text[1])
    assert model.compute_loss(model([sample])) != before


def test_tiling_matches_diffusers(job):
    model, vae = mm.SoRAModel(mm.load_config(job, "ae.tiling=true")), pipelines.wan_vae()
    wide = torch.rand(3, 1, 32, 320) * 2 - 1
    whole = vae.encode(wide[None]).latent_dist.mean[0]
    vae.enable_tiling()
    got = model.ae.encode(wide)["mean"] * model.ae.std + model.ae.mean
    torch.testing.assert_close(got, vae.encode(wide[None]).latent_dist.mean[0])
    assert not torch.allclose(got, whole, atol=1e-5)


@pytest.mark.parametrize("part", ["transformer", "vae", "text_encoder"])
@pytest.mark.parametrize("fault", ["missing", "extra", "reshaped", "cut"])
def test_weights_load_strictly(job, wan, tmp_path, part, fault):
    copy = shutil.copytree(wan, tmp_path / "copy")
    file = min((copy / part).glob("*.safetensors"))
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    name = min(tensors)
    if fault == "missing":
        del tensors[name]
    else:
        tensors["stray.weight" if fault == "extra" else name] = torch.zeros(3, 3)
    save_file(tensors, file, {"format": "pt"})
    if fault == "cut":
        file.write_bytes(file.read_bytes()[:-100])
    with pytest.raises(mm.UserError, match=part):
        mm.SoRAModel(mm.load_config(job, f"from_pretrained={copy}"))


@pytest.mark.parametrize(
    ("settings", "quantiles"),
    [
        ({"shift": 3.0}, [0.5, 0.75, 0.9]),  # 3u / (1 + 2u)
        ({"timesteps": "logit_normal", "logit_mean": 1.0}, [0.5807, 0.7311, 0.8422]),
    ],
)
def test_timesteps_follow_their_distribution(settings, quantiles):
    flow, generator = FlowMatching(model_id="flow_matching", **settings), torch.manual_seed(0)
    drawn = torch.tensor([flow.noise(torch.zeros(1), generator).timestep for _ in range(4000)])
    got = drawn.quantile(torch.tensor([0.25, 0.5, 0.75])) / 1000
    torch.testing.assert_close(got, torch.tensor(quantiles), atol=0.02, rtol=0)


def test_the_target_leads_back_to_the_clean_latents():
    clean = torch.randn(4, 2, 3, 3)
    noised = FlowMatching(model_id="flow_matching", shift=5).noise(clean, torch.manual_seed(3))
    torch.testing.assert_close(noised.latents - noised.timestep / 1000 * noised.target, clean)


def test_stages_pass_one_tensor_and_give_the_whole_models_gradients(job, model):
    first, last = (mm.SoRAModel(mm.load_config(job)) for _ in range(2))
    first.predictor.keep_stage(range(1))
    last.predictor.keep_stage(range(1, 4))
    ends = [(m.pre_process, m.post_process) for m in (model, first, last)]
    assert ends == [(True, True), (True, False), (False, True)]
    batch = [model.encode(clip(), "a", 1, mask=torch.tensor([0.0, 1.0]).view(2, 1, 1))]
    (expected := model.compute_loss(model(batch))).backward()
    last.set_input_tensor([first(batch)])
    (loss := last.compute_loss(last())).backward()
    assert torch.equal(loss, expected)
    grads = {name: w.grad for m in (first, last) for name, w in m.named_parameters()}
    torch.testing.assert_close(grads, {name: w.grad for name, w in model.named_parameters()})
    assert {*first.sharded_state_dict(), *last.sharded_state_dict()} == set(model.state_dict())


def tone(seconds, rate):
    return torch.sin(torch.arange(round(seconds * rate)) / rate * 900)[None] / 2, rate


def family_model(saved, name, *more):
    case = models.every()[name]
    config = mm.load_config(case.job(saved(name), "unused"), more)
    return mm.SoRAModel(config)


def family_batch(model, name):
    """Two samples, of which the second has sound if the model does."""
    case = models.every()[name]
    frames = torch.rand(3, *case.shape, generator=torch.manual_seed(0)) * 2 - 1
    sound = tone(case.shape[0] / case.fps, 22_050) if case.sound else None
    return [model.encode(frames, "a", 1), model.encode(-frames, "a cat", 2, sound=sound)]


def test_the_sounds_error_is_added_for_the_samples_that_have_sound(saved):
    model = family_model(saved, "ltx2.3", "diffusion.audio_weight=0.25")
    silent, heard = family_batch(model, "ltx2.3")
    videos = [model([sample]) for sample in (silent, heard)]
    video = sum(p.target.squared_error(p.output)[0] for p in videos)
    audio = F.mse_loss(videos[1].outputs["audio"], videos[1].targets["audio"].values)
    loss = model.compute_loss(model([silent, heard]))
    torch.testing.assert_close(loss, (video + 0.25 * audio) / 2)
    loss.backward()
    assert model.predictor.audio_proj_out.weight.grad.any()


def test_distilled_guidance_moves_the_target_of_every_stream(saved):
    plain = family_model(saved, "ltx2.3")
    guided = family_model(saved, "ltx2.3", "diffusion.distilled_guidance=3")
    _, sample = family_batch(plain, "ltx2.3")
    unprompted = plain([replace(sample, text=plain.encoders.encode_caption(""))])
    for targets in (guided([sample]).targets, guided.add_noise([sample]).targets):
        for name in ("video", "audio"):
            u, v = unprompted.outputs[name], unprompted.targets[name].values
            torch.testing.assert_close(targets[name].values, u + 3 * (v - u))
            assert targets[name].weight.item() == pytest.approx(1 / 9)


def test_a_sound_at_another_rate_gives_the_same_latents(saved):
    model = family_model(saved, "ltx2.3")
    frames = torch.zeros(3, 9, 32, 64)
    native, other = (
        model.encode(frames, "a", 0, sound=tone(2, rate)).video["audio"]
        for rate in (model.spec.audio_ae.sample_rate, 44_100)
    )
    assert F.cosine_similarity(native.flatten(), other.flatten(), 0) > 0.99
    with pytest.raises(mm.UserError, match="The sound lasts 0.25 s, and the clip 1.12 s"):
        model.encode(frames, "a", 0, sound=tone(0.25, 16_000))
    with pytest.raises(mm.UserError, match=r"float samples \[channels, N\]"):
        model.encode(frames, "a", 0, sound=(torch.zeros(32_000, 2), 16_000))


def test_a_model_without_sound_refuses_one(model):
    with pytest.raises(mm.UserError, match="model_id=wan has none"):
        model.encode(clip(), "a", 0, sound=tone(1, 16_000))


@pytest.mark.parametrize("name", in_ci(["ltx2", "minimax_h3", "hunyuan15_i2v", "vace"], ["ltx2"]))
def test_every_family_passes_its_streams_and_targets_between_stages(saved, name):
    guidance = "diffusion.distilled_guidance=3"
    whole, first, last = (family_model(saved, name, guidance) for _ in range(3))
    count = len(whole.predictor.named_blocks())
    first.predictor.keep_stage(range(count - 1))
    last.predictor.keep_stage(range(count - 1, count))
    batch = family_batch(whole, name)
    expected = whole.compute_loss(whole(batch))
    expected.backward()
    last.set_input_tensor(first(batch))
    loss = last.compute_loss(last())
    loss.backward()
    assert torch.equal(loss, expected)
    grads = {key: w.grad for stage in (first, last) for key, w in stage.named_parameters()}
    torch.testing.assert_close(grads, {key: w.grad for key, w in whole.named_parameters()})


def test_the_documented_names_are_there(model):
    released = "SoRAModel TrainableModule UserError data load load_config predict train"
    assert set(released.split()) <= set(mm.__all__) and all(getattr(mm, n) for n in mm.__all__)
    assert isinstance(model.diffusion, FlowMatching) and len(model.text_encoder) == 1
    assert set(model.parameters()) == set(model.predictor.parameters())
