"""`train.memory_gb` and `train.activation_budget_gb`, on the host."""

import re
from itertools import product

import numpy as np
import pytest
import torch

import mm
from mm.cli import main
from mm.common.files import GIB
from mm.device import memory
from mm.distributed.layout import Layout
from mm.encoders.frozen import Encoders
from mm.loading import weights
from mm.nn.block import run_blocks
from mm.nn.features import Features, Latents
from mm.parallel.network import Network
from mm.planning.cluster import Cluster
from mm.planning.plan import plan
from mm.weights import part as parts
from tests.support import families, jobs, runs
from tests.support.subsets import exhaustive, in_ci

pytestmark = [pytest.mark.usefixtures("shared_traces"), pytest.mark.xdist_group("budget")]

DEEP = [
    *("data.frames=9", "data.height=128", "data.width=128", "predictor.from_pretrained=null"),
    *("predictor.num_layers=8", "predictor.ffn_dim=192", "train.steps=2"),
    *("ae.model_id=pixels", "ae.spatial_factor=8", "text_encoder.max_length=16"),
    *("predictor.in_channels=3", "predictor.out_channels=3"),
]
KINDS = {"full": [], "lora": ["lora.rank=8"]}
PROFILED = product(["wan", "cogvideox-5b", "hunyuan", "ltx"], ["fp32", "bf16"], KINDS)
PROFILED_IN_CI = ["wan-bf16-lora", "cogvideox-5b-fp32-lora", "hunyuan-bf16-full", "ltx-fp32-full"]


def estimate_of(*settings, gib=100):
    return plan(mm.load_config(*settings), Cluster(1, gib)).estimates[0]


def kept_bytes(config, modes):
    """What the blocks add to the tensors that live between the forward and the backward pass."""
    job, totals, embedded = jobs.alone(config, modes), [], []
    network = Network(job, config.predictor.build, lambda _: None)
    model = mm.SoRAModel(job.config, predictor=network.stages[0], encoders=Encoders(None, []))
    latents = torch.zeros(config.ae.latent_channels, *config.ae.latent_shape(config.data.shapes[0]))
    text = tuple(torch.zeros(e.max_length, e.width) for e in config.text_encoder)
    model(batch := [Features(Latents(mean=latents), text, 0)])  # fills the position tables

    def run():
        with torch.profiler.profile(profile_memory=True) as profiler:
            prediction = model(batch)
        events = profiler.profiler.kineto_results.events()
        totals.append(sum(event.nbytes() for event in events if event.name() == "[memory]"))
        del prediction

    def differentiable(hidden):
        """The plan takes every block's input to need a gradient, also under LoRA."""
        hidden.video.requires_grad_()
        embedded.append(hidden.text)  # so that the text embedder keeps as much without blocks
        return hidden

    model.predictor.runner = lambda row, hidden, rest: run_blocks(row, differentiable(hidden), rest)
    run()
    model.predictor.runner = lambda row, hidden, rest: differentiable(hidden)
    run()
    return totals[0] - totals[1]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "precision", "kind"), in_ci(PROFILED, PROFILED_IN_CI))
def test_planned_activations_are_what_the_profiler_sees_kept(job, saved, name, precision, kind):
    job += [*families.Case(name, "t2v").settings(saved(name)), f"train.precision={precision}"]
    config = mm.load_config(
        job, KINDS[kind], "data.height=256", "data.width=256", "text_encoder.max_length=8"
    )
    activations = plan(config, Cluster(1, 100)).job.activations(Layout(), 0)
    modes = activations.ladder[-1]
    assert activations.budget(modes) == pytest.approx(kept_bytes(config, modes), rel=0.1)


@pytest.mark.slow
def test_an_activation_budget_buys_less_recompute_and_holds(job):
    config, seen = mm.load_config(job, DEEP), []
    activations = plan(config, Cluster(1, 100)).job.activations(Layout(), 0)
    for share in (0.18, 0.25, 0.6, 1.01):
        budget = share * activations.budget(activations.ladder[-1]) / GIB
        (modes,) = estimate_of(config, f"train.activation_budget_gb={budget}").modes
        assert 0.6 * budget * GIB < kept_bytes(config, modes) <= budget * GIB
        seen.append(sorted(set(modes)))
    assert seen == [["full", "none", "selective"], *[["none", "selective"]] * 2, ["none"]]
    with pytest.raises(mm.UserError, match="GiB that full recompute needs"):
        mm.train(config, "train.activation_budget_gb=1e-6")


@pytest.mark.parametrize("share", in_ci([0.4, 0.7], ["0.4"]))
@pytest.mark.slow
def test_a_budget_keeps_the_curve_and_takes_the_plans_settings(job, tmp_path, caplog, share):
    gib = share * estimate_of(job, DEEP).memory.peak / GIB
    with caplog.at_level("INFO", "mm"):
        run = mm.train(job, DEEP, f"train.memory_gb={gib}", f"train.output_dir={tmp_path}/fitted")
    (line,) = (line for line in caplog.messages if line.startswith("Memory"))
    assert " ".join(estimate_of(job, DEEP, gib=gib).overrides) in line and "selective in" in line
    runs.assert_same_curve(run, mm.train(job, DEEP), 1e-6)
    # The choice was for this machine, so the run does not keep it.
    saved = mm.load_config(run / "config.json")
    open_keys = ("recompute", "activation_budget_gb", "offload_activations")
    assert [saved.given(f"train.{key}") for key in open_keys] == [None] * 3


@pytest.mark.parametrize(
    ("own", "first"),
    [
        exhaustive(["train.recompute=none"], "train.recompute=selective"),
        (["train.micro_batch_size=2"], "train.micro_batch_size=1"),
        exhaustive([], "data.frames="),
    ],
)
@pytest.mark.slow
def test_what_cannot_fit_is_refused_before_any_weights_with_what_would(
    job, monkeypatch, own, first
):
    job += [*DEEP, *own]
    job.append(f"train.memory_gb={estimate_of(job, gib=1e-6).memory.peak / GIB}")  # 10% short
    with monkeypatch.context() as patch:
        patch.delattr(weights, "open_weights")
        patch.delattr(parts.WeightedConfig, "weights_digest")
        with pytest.raises(mm.UserError, match="does not fit") as refusal:
            mm.train(job)
    remedies = re.findall(r"^  ([^,\n]*)", str(refusal.value), re.M)
    assert any(remedy.startswith(first) for remedy in remedies), remedies
    for index, remedy in enumerate(remedies):
        config = mm.load_config(job, remedy.split(), "train.steps=1")
        assert runs.metrics(mm.train(config, f"train.output_dir={config.train.output_dir}{index}"))


def test_only_video_transformers_take_a_budget(job, saved):
    with pytest.raises(mm.UserError, match="train.memory_gb does not work with .*unet"):
        mm.train(job, f"from_pretrained={saved('sd')}", "data.frames=1", "train.memory_gb=1")


def test_keys_that_were_left_out_keep_their_defaults_and_stay_open(job):
    keys = (
        "load_text_features",
        "encoder_offload_interval",
        "train.offload_activations",
        "ae.tiling",
    )
    left_out = mm.load_config(mm.load_config(job))
    assert (left_out.load_text_features, left_out.encoder_offload_interval) == (False, 1)
    assert (left_out.train.offload_activations, left_out.ae.tiling) == (False, False)
    assert [left_out.given(key) for key in keys] == [None] * 4
    own = mm.load_config(job, [f"{key}={1 if 'interval' in key else 0}" for key in keys])
    assert [mm.load_config(own).given(key) for key in keys] == [False, 1, False, False]
    assert mm.load_config(own, "train.offload_activations=null").given(keys[2]) is None


@pytest.mark.parametrize("name", ["wan", "a14b", "cogvideox-5b", "ltx", "sd"])
def test_guidance_in_two_passes_gives_the_same_video(saved, name):
    size = {"frames": 1 if name == "sd" else 5, "height": 32, "width": 32, "steps": 8}
    size |= {"negative_prompt": "blur", "step_cache": 1 if name == "sd" else 2}
    apart, together = (
        mm.load(saved(name), f"sampling.batch_guidance={batch}").generate("a dog runs", **size)
        for batch in ("false", "true")
    )
    np.testing.assert_allclose(apart, together, atol=2e-4, rtol=0)


@pytest.mark.slow
def test_a_video_that_cannot_fit_is_refused_with_what_would(wan, tmp_path, capsys):
    command = ["sample", str(wan), "--prompt", "a", "--frames", "1", "--steps", "1"]
    command += ["--output", f"{tmp_path}/out.png"]
    assert main([*command, "train.memory_gb=0.001"]) == 2
    (enough,) = re.findall(r"train.memory_gb=[\d.]*\d", capsys.readouterr().err)
    assert main([*command, enough, "ae.tiling=false"]) == 2
    assert "sampling.tiled_decoding=true" in capsys.readouterr().err
    assert main([*command, enough]) == 0


@pytest.mark.parametrize("version", [1, 2])
def test_a_control_groups_limit_bounds_the_hosts_memory(tmp_path, monkeypatch, version):
    line, folder, limit, use = {
        1: ("4:memory:/job/step", "memory/job", "memory.limit_in_bytes", "total_rss 300\ncache 90"),
        2: ("0::/job/step", "job", "memory.max", "anon 200\nshmem 100\nfile 90"),
    }[version]
    for level, most in ((tmp_path / folder, "1000"), (tmp_path / folder / "step", "max")):
        level.mkdir(parents=True)
        (level / limit).write_text(most + "\n")
        (level / "memory.stat").write_text(use + "\n")
    (tmp_path / "cgroup").write_text(f"3:cpu:/job\n{line}\n")
    monkeypatch.setattr(memory, "_PROCESS", tmp_path / "cgroup")
    monkeypatch.setattr(memory, "_GROUPS", tmp_path)
    assert memory.free_host_memory() == 700
