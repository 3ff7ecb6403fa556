"""SageAttention as a stand-in on the host: where it runs, where it never does, and refusals."""

import numpy as np
import pytest
import torch

import mm
from mm.cli import main
from mm.device import sage
from mm.device.cpu import HOST, Cpu
from mm.sampling.sage import check_sage
from tests.support import kernels, models, runs
from tests.support.subsets import in_ci

ON = ["sampling.sage_attention=true", "train.precision=bf16"]


@pytest.fixture
def host_as_card(monkeypatch):
    monkeypatch.setattr(Cpu, "sage_obstacle", lambda _, *heads: sage.obstacle(HOST, *heads))


@pytest.fixture
def calls(host_as_card, monkeypatch):
    return kernels.install_sage(monkeypatch)


@pytest.mark.parametrize("lengths", [None, [7], [4, 9]])
def test_it_gives_plain_attention_to_the_visible_keys_and_changes_no_input(calls, lengths):
    qkv = torch.randn(3, 2, 9, 3, 16, generator=torch.manual_seed(0)).half()
    visible = lengths and (torch.arange(9) < torch.tensor(lengths)[:, None])[:, None, None]
    before, host = qkv.clone(), Cpu()
    with torch.no_grad(), host.sage_attention(True):
        out = host.attention(*qkv, visible)
    assert calls and qkv.equal(before)
    expected = kernels.plain_attention(*qkv, visible)
    torch.testing.assert_close(out.float(), expected, atol=3e-3, rtol=0)


def test_short_sequences_such_as_sound_stay_exact(monkeypatch):
    calls, host = kernels.install_sage(monkeypatch, any_length=False), Cpu()
    with torch.no_grad(), host.sage_attention(True):
        for queries, keys in ((126, 126), (126, 1024), (126, 4096)):
            host.attention(*(torch.ones(1, n, 1, 8).half() for n in (queries, keys, keys)))
    assert len(calls) == 1


@pytest.mark.slow
def test_the_flag_gives_it_each_blocks_video_attention_and_nothing_else(wan, calls, tmp_path):
    words = ["sample", str(wan), "train.precision=bf16", "--prompt", "a cat", "--steps", "2"]
    words += ["--frames", "9", "--height", "64", "--width", "64", "--guidance", "1", "--output"]
    assert main([*words, f"{tmp_path}/exact.npy"]) == 0 and not calls
    assert main([*words, f"{tmp_path}/sage.npy", "--sage-attention"]) == 0
    blocks = mm.load(wan).spec.predictor.num_layers
    assert len([shape for shape in calls if shape[1] == 3 * 4 * 4]) == 2 * blocks
    exact, approximate = (np.load(tmp_path / f"{name}.npy") for name in ("exact", "sage"))
    assert 0 < np.abs(exact - approximate).mean() < 0.02


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(models.OVER_DIFFUSERS, ["hunyuan15_i2v"]))
def test_every_family_samples_with_it(saved, calls, tmp_path, name):
    model = models.every()[name]
    words = model.sample(saved(name), tmp_path, tmp_path / "exact.npy")
    learned = [f"conditions.{kind}={share}" for kind, share in model.conditions.items()]
    words[2:2] = ["train.precision=bf16", *learned]
    assert main(words) == 0
    assert main([*words[:-1], f"{tmp_path}/sage.npy", "--sage-attention"]) == 0
    assert any(shape[1] != 300 for shape in calls)  # the length that it is tried on
    exact, approximate = (np.load(tmp_path / f"{name}.npy") for name in ("exact", "sage"))
    assert np.abs(exact - approximate).mean() < 0.02


@pytest.mark.slow
def test_previews_use_it_and_training_and_validation_do_not(job, held_out, calls, tmp_path):
    settings = [job, "train.precision=bf16", "train.steps=2", f"validation.path={held_out}"]
    settings += ["validation.every=1", "preview.every=1", "preview.steps=2"]
    settings += ['preview.prompts=["a cat"]']
    exact = mm.train(*settings, f"train.output_dir={tmp_path}/exact")
    run = mm.train(*settings, *ON, f"train.output_dir={tmp_path}/sage")
    assert any(shape[1] != 300 for shape in calls)
    assert np.array_equal(runs.curve(run), runs.curve(exact))
    assert np.array_equal(runs.val_losses(run), runs.val_losses(exact))
    assert not mm.load(run).config.sampling.sage_attention


def fail(out):
    raise ValueError("Unsupported CUDA architecture: sm100")


@pytest.mark.parametrize(
    ("fault", "more", "expected"),
    [
        (None, ["train.precision=fp32"], "needs train.precision=bf16"),
        (None, ["predictor.sparsity=0.5"], "attention is sparse"),
        (None, ["predictor.from_pretrained=null", "predictor.attention_head_dim=192"], "have 192"),
        (fail, [], "ValueError: Unsupported CUDA architecture"),
        (lambda out: out * torch.nan, [], "results are wrong"),
    ],
)
def test_it_is_refused_before_any_weights_load(
    wan, host_as_card, monkeypatch, fault, more, expected
):
    kernels.install_sage(monkeypatch, fault)
    with pytest.raises(mm.UserError, match=expected):
        mm.load(wan, *ON, *more)


def test_a_ring_is_refused(wan, calls):
    config = mm.load_config(f"from_pretrained={wan}", *ON)
    heads = config.spec.predictor.dimensions.heads
    check_sage(config, cp=heads)
    with pytest.raises(mm.UserError, match="ring attention"):
        check_sage(config, cp=2 * heads)


def test_a_run_stops_before_it_starts_without_the_package(job, host_as_card, tmp_path):
    with pytest.raises(mm.UserError, match="since it is not installed"):
        mm.train(job, *ON, "preview.every=1", f"train.output_dir={tmp_path}/new")
    assert not (tmp_path / "new").exists()


def test_the_host_refuses_it(wan):
    with pytest.raises(mm.UserError, match="needs a CUDA device"):
        mm.load(wan, *ON)
