"""Quantised bases, streamed blocks and chunks on one process, against dense weights."""

import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import mm
from mm.cli import main
from mm.distributed.layout import Layout
from mm.nn.quantized import quantized_layers
from mm.parallel.layouts import refusal
from mm.transforms.streaming import streamed
from tests.support import adapters, pipelines, runs
from tests.support.jobs import Jobs

LORA, INT8 = "lora.rank=2", "predictor.quantize=int8"
VIDEO = {"frames": 5, "height": 32, "width": 32, "steps": 2}
PROJECTION = r"blocks\.\d+\.(attn\d\.to_.*|ffn\..*)\.weight"


@pytest.fixture(scope="module")
def rounded(wan, tmp_path_factory):
    """The same pipeline in fp32, with its blocks' projections rounded to 255 levels a row."""
    folder = shutil.copytree(wan, tmp_path_factory.mktemp("rounded") / "wan")
    for path in folder.glob("transformer/*.safetensors"):
        weights = {name: weight.clone() for name, weight in load_file(path).items()}
        for name in (name for name in weights if re.fullmatch(PROJECTION, name)):
            step = weights[name].abs().amax(1, keepdim=True) / 127
            weights[name] = (weights[name] / step).round() * step
        save_file(weights, path, {"format": "pt"})
    return folder


@pytest.mark.slow
def test_an_int8_run_resumes_samples_and_exports_as_one_on_rounded_weights(
    job, unbroken, rounded, tmp_path
):
    reference = unbroken(LORA, f"from_pretrained={rounded}")
    mm.train(job, LORA, INT8, "train.steps=2")
    run = mm.train(job, LORA, INT8, "train.recompute=selective", "preview.steps=1")
    runs.assert_same_curve(run, reference)
    got, expected = (mm.load(each).generate("a", **VIDEO) for each in (run, reference))
    np.testing.assert_allclose(got, expected, atol=1e-4)
    dense = mm.load(run, "predictor.quantize=null").generate("a", **VIDEO)
    assert np.abs(dense - got).max() > 3e-4
    assert main(["export", str(run), "--output", str(tmp_path / "lora")]) == 0
    exported = mm.load(rounded, "data.fps=8", lora=tmp_path / "lora").generate("a", **VIDEO)
    np.testing.assert_allclose(exported, expected, atol=1e-4)


def test_int8_sampling_is_that_of_diffusers_on_rounded_weights(wan, rounded):
    size = {"num_frames": 5, "height": 32, "width": 32, "num_inference_steps": 2}
    expected = pipelines.reference_frames(rounded, "a", guidance_scale=1, **size)
    got = mm.load(wan, INT8).generate("a", guidance=1, **VIDEO)
    np.testing.assert_allclose(got, expected, atol=2e-4)


@pytest.mark.parametrize(
    ("shapes", "tolerance"),
    [
        ({"lora_A.weight": (2, 48), "lora_B.weight": (64, 2), "diff_b": (64,)}, 1e-3),
        ({"lokr_w1": (8, 6), "lokr_w2": (8, 8)}, 0.02),
        ({"lora_A.weight": (2, 48), "lora_B.weight": (64, 2), "dora_scale": (64, 1)}, 0.02),
    ],
    ids=["lora", "lokr", "dora"],
)
def test_adapters_keep_their_effect_on_a_quantised_base(wan, rounded, tmp_path, shapes, tolerance):
    torch.manual_seed(0)
    tensors = {("blocks.0.ffn.0", role): 0.3 * torch.randn(shape) for role, shape in shapes.items()}
    adapters.save(path := tmp_path / "a.safetensors", tensors)
    twice = [f"{path}:0.7", f"{path}:0.2"]
    plain, expected = (mm.load(rounded, lora=own).generate("a", **VIDEO) for own in ([], twice))
    got = mm.load(wan, INT8, lora=twice).generate("a", **VIDEO)
    assert np.abs(got - expected).max() < tolerance * np.abs(plain - expected).max()


@pytest.mark.parametrize("name", ["hunyuan", "cogvideox-2b", "ltx", "sd"])
def test_only_attention_and_feed_forward_layers_are_quantised(saved, name):
    (predictor,) = mm.load(saved(name), "predictor.quantize=nf4")._predictors
    layers = quantized_layers(predictor)
    assert layers and all(re.search(r"blocks.*\.(attn\d?\.|ff|proj_)", own) for own in layers)
    assert not any(re.search("norm|embed", own) for own in layers)


def test_the_first_loss_under_int8_is_within_a_hundredth_of_bf16s(job, unbroken):
    one = [LORA, "train.steps=1", "train.precision=bf16"]
    got, expected = (runs.curve(run)[0, 1] for run in (mm.train(job, one, INT8), unbroken(*one)))
    assert got == pytest.approx(expected, rel=0.01) and got != expected


@pytest.mark.parametrize(
    "settings",
    [
        ["train.stream_blocks=true"],
        ["train.stream_blocks=3", "train.recompute=full"],
        ["train.stream_blocks=1", "train.recompute=selective"],
    ],
    ids=["all", "three", "one"],
)
def test_streaming_gives_the_very_same_curve(job, unbroken, settings):
    job += [LORA, "train.steps=2", "lora.target_modules=to_q,proj,text_embedder.linear_1"]
    runs.assert_same_curve(mm.train(job, settings), unbroken(), 0)


@pytest.mark.parametrize("name", ["wan-t2v", "hunyuan-t2v"])
def test_chunks_give_the_same_curve(saved, clips, held_out, tmp_path, name):
    jobs = Jobs(saved, clips, held_out, tmp_path)
    chunks = ["train.feed_forward_chunks=5", "train.recompute=selective"]
    run = mm.train(jobs.train(name, "chunked", *chunks)[1:])
    runs.assert_same_curve(run, mm.train(jobs.train(name, "whole")[1:]), 1e-5)


@pytest.mark.parametrize("offload", [False, True])
def test_streamed_experts_give_the_same_video_again_and_again(saved, offload):
    expected = mm.load(saved("a14b"), INT8).generate("a", **VIDEO | {"steps": 4})
    model = mm.load(saved("a14b"), INT8, "train.stream_blocks=1", offload=offload)
    for _ in range(2):
        np.testing.assert_array_equal(model.generate("a", **VIDEO | {"steps": 4}), expected)


def test_streamed_blocks_are_distinct_and_evenly_spread():
    for blocks in range(1, 62):
        for count in range(1, blocks + 1):
            chosen = streamed(count, blocks)
            assert len(set(chosen) & set(range(blocks))) == count
            assert set(np.diff(chosen)) <= {blocks // count, -(-blocks // count)}


@pytest.mark.parametrize(
    ("setting", "layout", "cause"),
    [
        (INT8, Layout(tp_size=2), "predictor.quantize=int8 does not work with parallel.tp=2"),
        ("train.optimizer=adamw8bit", Layout(tp_size=2), "adamw8bit does not work with"),
        ("train.stream_blocks=true", Layout(pp_size=2), "stream_blocks does not work with"),
    ],
)
def test_other_layouts_are_refused_by_name(job, setting, layout, cause):
    assert cause in refusal(layout, mm.load_config(job, LORA, setting))


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        (INT8, "predictor.quantize is for weights that do not train"),
        ("train.stream_blocks=true", "train.stream_blocks is for weights that do not train"),
        ("train.stream_blocks=-1", "true, false or a number of blocks"),
        ("predictor.quantize=int4", "'int8', 'fp8' or 'nf4'"),
    ],
)
def test_a_setting_without_a_meaning_is_refused(job, setting, cause):
    with pytest.raises(mm.UserError, match=cause):
        mm.train(job, setting)


def test_resuming_in_another_format_warns_and_a_child_chooses_its_own(job, caplog):
    run = mm.train(job, LORA, INT8, "train.steps=1")
    assert mm.load_config(f"from_pretrained={run}").predictor.quantize is None
    mm.train(job, LORA, "predictor.quantize=null", "train.steps=2")
    assert "predictor.quantize was int8 and is now None" in caplog.text
