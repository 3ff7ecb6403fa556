"""What the table of capabilities gives and refuses, to the built-in families and to a plug-in."""

import importlib
import sys

import pytest
import torch

import mm
from mm.config.registry import PREDICTORS
from mm.distributed.layout import Layout
from mm.families.capabilities import CAPABILITIES, supports
from mm.nn.states import Pack
from mm.parallel.layouts import refusal
from tests.support import families, plugins, runs

FOR_EVERY_VIDEO_FAMILY = (
    *("pp", "vpp", "tp", "cp", "encoder_dp", "feed_forward_chunks", "stream_blocks"),
    *("sparsity", "routing", "step_cache", "plan"),
)
SPARSE = ["predictor.sparsity=0.6", "predictor.sparse_tile=[1,2,2]"]


@pytest.mark.parametrize("model_id", list(PREDICTORS))
def test_only_the_unet_lacks_what_every_video_family_has(model_id):
    config = PREDICTORS[model_id](model_id=model_id)
    assert {name for limit in config.limits for name in limit.lacks} <= set(CAPABILITIES)
    lacking = [name for name in FOR_EVERY_VIDEO_FAMILY if not supports(config, name)]
    assert bool(lacking) == (model_id == "unet")


def test_a_refusal_names_the_setting_the_model_and_the_reason():
    with pytest.raises(mm.UserError, match="pack_tokens=9 does not .*=minimax_h3: its blocks take"):
        mm.load_config("minimax-h3", "train.pack_tokens=9")
    config = mm.load_config("ltx-2.3", "train.cuda_graph=true")
    assert "train.cuda_graph does not work with predictor.model_id=ltx2" in refusal(
        Layout(), config
    )


def test_the_first_stage_must_hold_the_blocks_that_embed_runs():
    config = mm.load_config("minimax-h3")  # It has 2 refiner blocks, and then 50.
    assert refusal(Layout(2, layers_per_stage=(2, 50)), config) is None
    assert "with 2 or more" in refusal(Layout(2, layers_per_stage=(1, 51)), config)
    assert "has 1 block(s)" in refusal(Layout(4, vpp_size=8), config)


@pytest.fixture
def small_dit(monkeypatch):
    monkeypatch.syspath_prepend(runs.ROOT / "examples/plugins")
    yield importlib.import_module("small_dit")
    del sys.modules["small_dit"]


@pytest.fixture
def load(small_dit, wan):
    settings = [*families.Case("wan", "t2v").settings(wan), "predictor=null", *plugins.SMALL_DIT]
    return lambda *more: mm.load_config(settings, "predictor.from_pretrained=null", more)


def inputs_of(model, frames, seeds):
    samples = []
    for seed in seeds:
        clip = torch.rand(3, frames, 48, 48, generator=torch.manual_seed(seed)) * 2 - 1
        samples.append(model.encode(clip, "a dog" + " runs" * seed, seed))
    return model.add_noise(samples).inputs


def test_a_routed_plug_in_is_its_blocks_on_the_kept_tokens(load):
    model = mm.SoRAModel(load("train.token_routing=0.4"))
    predictor = model.predictor
    inputs = inputs_of(model, 9, [1])
    (kept,) = inputs.routing.choose(torch.arange(27))

    hidden = predictor.embed(inputs)
    context = predictor.context(hidden)
    first, second, third, last = (
        lambda video, block=block: block(video, hidden.text, hidden.time, context)[0]
        for block in predictor.transformer_blocks
    )
    video = first(hidden.video)
    video = last(video.index_copy(1, kept, third(second(video[:, kept]))))
    expected = predictor.assemble(predictor.head(hidden._replace(video=video), context), hidden)

    torch.testing.assert_close(predictor(inputs), expected)
    assert not torch.allclose(predictor(inputs._replace(routing=None)), expected, atol=1e-3)


def test_a_plug_in_is_packed_only_if_it_declares_that_it_can_be(load, small_dit, monkeypatch):
    with pytest.raises(mm.UserError, match=r"pack_tokens=99 does not work .*`limits = \(\)`"):
        load("train.pack_tokens=99")
    monkeypatch.setattr(small_dit.SmallDitConfig, "limits", ())
    model = mm.SoRAModel(load("train.pack_tokens=99", "train.token_routing=0.4", *SPARSE))
    batches = {9: [0, 1], 5: [2]}
    packed = model.predictor(Pack(inputs_of(model, *batch) for batch in batches.items()))
    for prediction, (frames, seeds) in zip(packed, batches.items(), strict=True):
        alone = [model.predictor(inputs_of(model, frames, [seed])) for seed in seeds]
        torch.testing.assert_close(prediction, torch.cat(alone))


def test_a_plug_in_is_sparse_only_through_the_shared_attention(load, monkeypatch):
    dense, sparse = mm.SoRAModel(load()), mm.SoRAModel(load(*SPARSE))
    inputs = inputs_of(dense, 9, [1])
    assert not torch.allclose(sparse.predictor(inputs), dense.predictor(inputs), atol=1e-4)

    class OwnAttention(torch.nn.Linear):
        def __init__(self, *_):
            super().__init__(1, 1)

    monkeypatch.setattr(mm.plugins, "SelfAttention", OwnAttention)
    with pytest.raises(mm.UserError, match="no SelfAttention .* Set predictor.sparsity=0"):
        load(*SPARSE)
    assert load("predictor.sparsity=auto").predictor.sparsity == 0
