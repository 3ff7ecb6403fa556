"""LTX-2's predictor against diffusers' model with the authors' timesteps, called directly."""

import json
from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounter
from torch.autograd.graph import saved_tensors_hooks

from mm.families.ltx2.config import Ltx2Config
from mm.nn.features import Text
from mm.nn.states import Inputs, Perturbation, Stream
from mm.transforms.compile import compile_block
from tests.support.models import ltx2
from tests.support.pipelines import randomise

SETTINGS = {
    **ltx2.VERSIONS,
    "interleaved": {"rope_type": "interleaved", "cross_attn_timestep_scale_multiplier": 1},
    "static-prompt": ltx2.NEWEST | {"use_prompt_adaln_single": False},
    "video-only-switches": {"gated_attn": True, "cross_attn_mod": True},
    "fewer-audio-heads": {"audio_num_attention_heads": 1, "audio_attention_head_dim": 8},
}
FPS = 8
GRID = (3, 4, 4)
LEVELS = torch.tensor([700.0, 150.0])
AUDIO_LEVELS = torch.tensor([300.0, 900.0])


def both_models(settings):
    theirs = randomise(ltx2.transformer(**SETTINGS[settings] | {"perturbed_attn": True}), 0)
    ltx2.follow_the_authors(theirs)
    published = Ltx2Config.read_published(json.loads(theirs.to_json_string()))
    ours = Ltx2Config(model_id="ltx2", **published).build().to_empty(device="cpu")
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs


def batch(width, given, sound=True):
    torch.manual_seed(1)
    conditions = {}
    timesteps = LEVELS
    if "first_frame" in given:
        timesteps = LEVELS[:, None] * torch.tensor([0, 1, 1])
    if "mask" in given:
        conditions["kept"] = (torch.rand(2, 1, *GRID) < 0.3).float()
    if "appended" in given:
        conditions["control"] = torch.randn(2, 4, *GRID)
        conditions["last_frame"] = torch.randn(2, 4, 1, *GRID[1:])
    streams = {"audio": Stream(torch.randn(2, 2, 5, 2), AUDIO_LEVELS)} if sound else {}
    text = Text.stack(list(torch.randn(2, 4, width)), 4)
    latents = torch.randn(2, 4, *GRID)
    return Inputs(latents, timesteps, (text,), conditions, None, (4 / FPS, 8), FPS, streams=streams)


def run_theirs(model, inputs):
    """Tokens, timesteps and positions are laid out as diffusers' in-context pipeline has them."""
    given = inputs.conditions
    parts = [inputs.latents]
    timesteps = inputs.timesteps.view(2, 1, -1, 1, 1).expand(2, 1, *GRID)
    timesteps = (timesteps * (1 - given.get("kept", 0))).flatten(1)
    coords = model.rope.prepare_video_coords(2, *GRID, "cpu", FPS)
    if "control" in given:
        parts += [given["last_frame"], given["control"]]
        last = coords[:, :, :16].clone()
        last[:, 0] = torch.tensor([5, 6]) / FPS  # The last latent frame starts at frame 5.
        coords = torch.cat([coords, last, coords], dim=2)
        timesteps = torch.cat([timesteps, torch.zeros(2, 16 + 48)], dim=1)
    sound = inputs.streams.get("audio", Stream(torch.zeros(2, 2, 5, 2), LEVELS))
    output = model(
        torch.cat([part.flatten(2).mT for part in parts], dim=1),
        sound.latents.transpose(1, 2).flatten(2),
        *inputs.text[0].states.split(16, dim=2),
        timestep=timesteps,
        audio_timestep=sound.timesteps,
        sigma=LEVELS,
        audio_sigma=sound.timesteps,
        video_coords=coords,
        audio_num_frames=5,
        isolate_modalities=inputs.perturbation.isolated or not inputs.streams,
        spatio_temporal_guidance_blocks=list(inputs.perturbation.blocks),
    )
    prediction = {"video": output.sample[:, :48].mT.unflatten(2, GRID)}
    if inputs.streams:
        prediction["audio"] = output.audio_sample.unflatten(2, (2, 2)).transpose(1, 2)
    return prediction


def gradients(model, prediction):
    """Of a loss that weighs every value differently. A weight that it does not reach has None."""
    torch.manual_seed(2)
    loss = sum(
        (prediction[name] * torch.randn(prediction[name].shape)).sum() for name in prediction
    )
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    grads = torch.autograd.grad(loss, list(weights.values()), allow_unused=True)
    return dict(zip(weights, grads, strict=True))


def assert_matches(ours, theirs, inputs):
    got = ours(inputs)
    expected = run_theirs(theirs, inputs)
    torch.testing.assert_close(got, expected)
    ours_by_name = gradients(ours, got)
    for name, grad in gradients(theirs, expected).items():
        if grad is None:
            assert ours_by_name[name] is None, name
        else:
            error = (ours_by_name[name] - grad).abs().max()
            assert error <= 1e-4 * grad.abs().max() + 1e-6, name


@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    "given", ["nothing", "first_frame", "appended", "first_frame mask appended"]
)
def test_output_and_gradients_are_diffusers(settings, given):
    ours, theirs = both_models(settings)
    assert_matches(ours, theirs, batch(ours.config.text_width, given))


@pytest.mark.parametrize("version", ["2", "2.3"])
def test_a_silent_clip_reaches_no_layer_of_sound(version):
    ours, theirs = both_models(version)
    assert_matches(ours, theirs, batch(ours.config.text_width, "mask", sound=False))


@pytest.mark.parametrize("perturbation", [Perturbation(blocks=(1,)), Perturbation(isolated=True)])
def test_a_perturbed_pass_is_diffusers(perturbation):
    ours, theirs = both_models("2.3")
    inputs = batch(ours.config.text_width, "first_frame")
    assert_matches(ours, theirs, inputs._replace(perturbation=perturbation))


@pytest.mark.parametrize("version", ["2", "2.3"])
def test_gradients_lose_about_as_much_in_bf16_as_in_diffusers(version):
    """These tensors are so small that the error of a single one is mostly chance."""
    ours, theirs = both_models(version)
    inputs = batch(ours.config.text_width, "first_frame appended")
    exact = gradients(theirs, run_theirs(theirs, inputs))
    with torch.autocast("cpu", torch.bfloat16):
        predictions = ours(inputs), run_theirs(theirs, inputs)
    got, usual = (
        sum((grads[name] - grad).norm() / grad.norm() for name, grad in exact.items())
        for grads in map(gradients, (ours, theirs), predictions)
    )
    assert 0 < got < 1.5 * usual


def test_feed_forward_chunks_change_nothing():
    ours, theirs = both_models("2.3")
    ours.chunk_feed_forwards(7)  # There are more chunks than tokens of sound.
    assert_matches(ours, theirs, batch(ours.config.text_width, "appended"))


@pytest.mark.slow
def test_one_compiled_graph_serves_every_condition_under_a_frozen_time_embedder(monkeypatch):
    torch.compiler.reset()
    counter = CompileCounter()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    ours, theirs = both_models("2.3")
    for model in (ours, theirs):
        for name, weight in model.named_parameters():
            weight.requires_grad_(name.startswith(("transformer_blocks", "proj_in", "audio_proj")))
    for block in ours.own_blocks():
        compile_block(block)
    for given in ("nothing", "first_frame", "appended", "first_frame mask appended"):
        assert_matches(ours, theirs, batch(ours.config.text_width, given))
        assert counter.frame_count == 1


@pytest.mark.parametrize("given", ["first_frame", "first_frame mask"])
def test_a_frozen_model_in_bf16_keeps_no_modulation_for_each_token(given):
    """Its two blocks and its head have 17 scales and gates, and only their few rows are added."""
    ours, _ = both_models("2.3")
    ours.requires_grad_(False).proj_in.requires_grad_()

    def kept_bytes(inputs):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
            return tensor

        with torch.autocast("cpu", torch.bfloat16), saved_tensors_hooks(keep, lambda x: x):
            ours(inputs)
        return sum(storage.nbytes() for storage in kept.values())

    inputs = batch(ours.config.text_width, given)
    plain = batch(ours.config.text_width, "nothing")
    table = 2 * 48 * 16 * 4  # bytes for each token of both samples
    assert 0 < kept_bytes(inputs) - kept_bytes(plain) < 3 * table


def test_blocks_pass_on_both_streams_in_bf16():
    ours, _ = both_models("2.3")
    outputs = []
    for block in ours.own_blocks():
        block.register_forward_hook(lambda _, inputs, output: outputs.extend(output[::2]))
    with torch.autocast("cpu", torch.bfloat16):
        ours(batch(ours.config.text_width, "first_frame"))
    assert [states.dtype for states in outputs] == [torch.bfloat16] * 4
