"""Full MiniMax H3 with its frozen AdaLN layers projected, against diffusers' whole ones."""

import logging
import shutil
from functools import partial

import diffusers
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import mm
from mm.nn.projected import basis_of, projected_layers
from mm.parallel.experts import build_predictor
from mm.planning.weights import PredictorWeights, Weights
from mm.transforms.lora_overlay import on_predictor
from tests.families.test_minimax_h3_predictor import our_rows, random_inputs, their_rows
from tests.families.test_minimax_h3_pruned import LAYOUTS
from tests.support import gradients, models, runs
from tests.support import minimax_h3_files as h3
from tests.support import single_files as files
from tests.support.models.minimax_h3 import with_wide_adaln
from tests.support.subsets import in_ci

pytestmark = pytest.mark.xdist_group("minimax-h3-projected")

MODEL = models.every()["minimax_h3"]._replace(flags=())
ADALN = "transformer_blocks.1.adaln_proj.linear"
EMBEDDER = "time_embedder.linear_2"
WHOLE = "predictor.project_adaln=false"
LORA = ["lora.rank=2", "lora.target_modules=[to_q,ff.net.2,adaln_proj.linear]"]


@pytest.fixture(scope="module")
def folder(saved, tmp_path_factory):
    return with_wide_adaln(saved("minimax_h3"), tmp_path_factory.mktemp("wide") / "pipeline")


@pytest.fixture(scope="module")
def job(folder, conditioned):
    return MODEL.job(folder, conditioned)


def their_model(folder):
    return diffusers.MiniMaxH3Transformer3DModel.from_pretrained(folder / "transformer")


def to_sample(folder, *more, lora=()):
    (predictor,) = mm.load(folder, "train.device=cpu", *more, lora=lora)._predictors
    return predictor


def to_train(*settings):
    config = mm.load_config(*settings, "train.precision=fp32")
    return build_predictor(config, config.spec.predictor.experts()[0])


@torch.no_grad()
def assert_predicts_as(ours, theirs):
    inputs = random_inputs(("first_frame",), 9)
    expected = list(their_rows(theirs, inputs, 0))
    torch.testing.assert_close(our_rows(ours(inputs)), expected, atol=2e-5, rtol=0)


def test_sampling_predicts_as_diffusers_without_the_adaln_matrices(folder):
    ours = to_sample(folder)
    assert_predicts_as(ours, their_model(folder))
    assert not [name for name, w in ours.named_parameters() if w.shape in {(432, 160), (48, 160)}]
    assert to_sample(folder, WHOLE).get_parameter(f"{ADALN}.weight").shape == (432, 160)


def test_a_loras_gradients_are_those_of_diffusers(job, folder):
    ours, theirs = to_train(job, LORA), their_model(folder)
    assert ADALN in projected_layers(ours)
    inputs = random_inputs((), 9)
    our_rows(ours(inputs))[0].square().sum().backward()
    their_rows(theirs, inputs, 0)[0].square().sum().backward()
    for name in (ADALN, "transformer_blocks.0.attn.to_q"):
        down, up, scale = ours.get_submodule(name).factors()
        expected = scale * theirs.get_submodule(name).weight.grad @ down.T
        assert (up.grad - expected).norm() < 1e-4 * expected.norm()


def test_in_bf16_it_is_nearer_to_the_exact_modulations_than_the_whole_matrix(folder):
    theirs, times = their_model(folder), torch.linspace(0, 1, 77)
    time = torch.nn.functional.silu(theirs.time_embedder(theirs.time_proj(times)))
    exact = theirs.get_submodule(ADALN)(time)
    errors = []
    for more in ([], [WHOLE]):
        layer = to_sample(folder, "predictor.dtype=bf16", *more).get_submodule(ADALN)
        with torch.autocast("cpu", torch.bfloat16):
            assert layer(time).dtype == torch.bfloat16
            errors.append((layer(time) - exact).norm())
    assert errors[0] < errors[1]


def adapter(path, theirs, kind):
    """Writes one, and merges it into diffusers' model by hand."""
    draw = partial(torch.randn, generator=torch.manual_seed(0))
    layer = EMBEDDER if kind == "embedder" else ADALN
    weight = theirs.get_submodule(layer).weight.data
    up, down = draw(len(weight), 4) / 8, draw(4, weight.shape[1]) / 8
    parts = {"diff": up @ down} if kind == "diff" else {"lora_B.weight": up, "lora_A.weight": down}
    weight += up @ down
    if kind == "dora":
        parts["lora_magnitude_vector"] = torch.ones(len(weight))
        weight /= weight.norm(dim=1, keepdim=True)
    return files.save(path, files.prefixed(f"transformer.{layer}.", parts))


KEEPS_PROJECTION = {"lora": True, "diff": True, "dora": False, "embedder": False}


@pytest.mark.parametrize("kind", KEEPS_PROJECTION)
def test_a_merged_adapter_applies_exactly(folder, tmp_path, kind):
    theirs = their_model(folder)
    ours = to_sample(folder, lora=adapter(tmp_path / "a.safetensors", theirs, kind))
    assert_predicts_as(ours, theirs)
    assert bool(projected_layers(ours)) == KEEPS_PROJECTION[kind]


@pytest.mark.parametrize("kind", KEEPS_PROJECTION)
def test_an_adapter_for_previews_applies_exactly_and_comes_off(job, folder, tmp_path, kind):
    theirs = their_model(folder)
    setting = f"sampling.loras={adapter(tmp_path / 'a.safetensors', theirs, kind)}"
    pipeline = mm.load(folder, "train.device=cpu", setting)
    training = to_train(job, LORA, setting, "preview.prompts=a")
    for ours in (pipeline._predictors[0], training):
        assert bool(projected_layers(ours)) == KEEPS_PROJECTION[kind]
        with on_predictor([ours], pipeline.stage_loras.by_expert(0)[0]):
            assert_predicts_as(ours, theirs)
        assert_predicts_as(ours, their_model(folder))


def test_weights_that_train_and_a_lora_of_the_time_embedder_keep_the_matrices(job):
    assert not projected_layers(to_train(job))
    assert not projected_layers(to_train(job, "lora.target_modules=[to_q,linear_2]"))


def test_quantised_adaln_weights_in_a_file_are_projected_too(folder, tmp_path):
    tensors = h3.predictor(files.state(folder / "transformer"))
    stored, values = h3.comfy_formats.quantised(
        tensors, "int8", lambda name, _: name.endswith("1.adaln_proj.linear.weight")
    )
    path = files.save(tmp_path / "h3.safetensors", stored)
    ours, theirs = to_sample(folder, f"predictor.from_pretrained={path}"), their_model(folder)
    theirs.get_submodule(ADALN).weight.data.copy_(values["blocks.1.adaln_proj.linear.weight"])
    assert ADALN in projected_layers(ours)
    assert_predicts_as(ours, theirs)


def test_a_curve_that_no_basis_spans_keeps_the_matrices(folder, tmp_path, caplog):
    caplog.set_level(logging.INFO, "mm")
    rough = shutil.copytree(folder, tmp_path / "rough")
    (path,) = (rough / "transformer").glob("*.safetensors")
    tensors = load_file(path)
    tensors["time_embedder.linear_1.weight"] *= 30
    tensors["time_embedder.linear_1.weight"][:, 16] *= 100
    save_file(tensors, path, {"format": "pt"})
    assert not projected_layers(to_sample(rough))
    assert "AdaLN weights are held whole" in caplog.text


def test_the_basis_is_checked_between_the_times_that_it_is_fitted_on():
    times = torch.linspace(0, 1, 1025)[:, None]
    curve = (times * torch.arange(100) / 10).cos()
    assert basis_of(curve) is not None
    curve[501] += 1e-3 * torch.randn(100, generator=torch.manual_seed(0))
    assert basis_of(curve) is None


@pytest.mark.slow
def test_the_plan_holds_20_billion_of_the_33_for_a_lora():
    config = mm.load_config("minimax-h3", "lora.rank=16")
    weights = PredictorWeights(config, torch.bfloat16)
    held = Weights.sum(weights.by_name.values())
    # A block has 4 matrices of attention and 3 of feed-forward in bf16, and its AdaLN in fp32.
    block = 2 * 5376 * (4 * 7168 + 3 * 14336) + 4 * 18 * 5376 * 33
    assert weights.blocks(1)[-1].frozen == pytest.approx(block, rel=1e-3)
    assert held.total == pytest.approx(20.2e9, rel=0.01)
    assert held.frozen == pytest.approx(41e9, rel=0.01)


def frames(scratch, source, *more):
    models.run(*MODEL.sample(source, scratch, scratch / "out.npy"), *more)
    return np.load(scratch / "out.npy")


@pytest.mark.slow
def test_a_run_has_the_curve_the_samples_and_the_export_of_one_on_whole_matrices(job, tmp_path):
    settings = [*job, *LORA, "train.lr=3e-2", "train.steps=2"]
    run = mm.train(settings, f"train.output_dir={tmp_path}/run")
    whole = mm.train(settings, WHOLE, f"train.output_dir={tmp_path}/whole")
    runs.assert_same_curve(run, whole)
    expected = frames(tmp_path, run, WHOLE)
    np.testing.assert_allclose(frames(tmp_path, run), expected, atol=1e-4)
    models.run("export", run, "--merge", "--output", tmp_path / "merged")
    assert their_model(tmp_path / "merged").get_submodule(ADALN).weight.shape == (432, 160)
    np.testing.assert_allclose(frames(tmp_path, tmp_path / "merged", WHOLE), expected, atol=1e-4)


@pytest.fixture(scope="module")
def on_whole_matrices(job, tmp_path_factory):
    gradients.record(folder := tmp_path_factory.mktemp("whole"), *job, *LORA, WHOLE)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("layout", in_ci(LAYOUTS, ["shard"]))
def test_two_ranks_give_the_gradients_of_whole_matrices(job, on_whole_matrices, tmp_path, layout):
    runs.succeed_on_ranks(2, ["gradients", tmp_path, *job, *LORA, *LAYOUTS[layout]])
    gradients.assert_same(tmp_path, on_whole_matrices)


@pytest.mark.exhaustive
@pytest.mark.slow
def test_two_shards_train_and_preview_in_bf16_as_one_process(job, folder, tmp_path):
    lora = adapter(tmp_path / "a.safetensors", their_model(folder), "lora")
    settings = [*job, *LORA, "train.precision=bf16", "train.steps=2", f"sampling.loras={lora}"]
    settings += ["preview.prompts=a", "preview.steps=2", "preview.every=1"]
    runs.succeed_on_ranks(2, ["train", *settings, f"train.output_dir={tmp_path}/two"])
    one = mm.train(settings, WHOLE, f"train.output_dir={tmp_path}/one")
    runs.assert_same_curve(tmp_path / "two", one, 0.02)
