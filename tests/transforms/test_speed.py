"""What makes a step fast, counted and never timed."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import mm
from mm import device
from mm.device.cpu import Cpu
from mm.families.wan.predictor import WanBlock
from mm.nn.attention import CrossAttention
from mm.nn.features import Features, Latents
from mm.nn.wrapping import wrap_forward
from mm.optim.adamw import AdamW
from mm.parallel.network import Network
from mm.recipes.noising import add_noise
from mm.transforms import offload, streaming
from mm.transforms.recompute import recompute_block
from tests.support import jobs
from tests.support.subsets import in_ci

FAMILIES = ["wan", "cogvideox-5b", "hunyuan", "ltx"]


def network_of(*settings):
    job = jobs.alone(mm.load_config(settings))

    def fill(predictor):
        for weight in predictor.parameters():
            torch.nn.init.normal_(weight, std=0.1)

    return Network(job, job.config.predictor.build, fill), job.config


def noised(config, latent_shape, *captions):
    texts = ([(rows, 16), (1, 8)][: len(config.text_encoder)] for rows in captions)
    samples = [
        Features(Latents(mean=torch.randn(4, *latent_shape)), tuple(map(torch.randn, text)), 0)
        for text in texts
    ]
    return add_noise(
        [s.each(device.current().upload) for s in samples], config, config.spec, (0, 1)
    )


def squared_error(prediction, batch):
    return batch.target.squared_error(prediction)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", in_ci([*FAMILIES, "wan lora.rank=2"], ["hunyuan", "wan lora.rank=2"])
)
def test_blocks_compile_whole_and_once_for_every_bucket_and_caption(saved, monkeypatch, name):
    name, *more = name.split()
    torch.compiler.reset()
    device.current()._threads = 8  # more than the heads
    counter = CompileCounterWithBackend("aot_eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    network, config = network_of(
        f"from_pretrained={saved(name)}", "train.compile=true", "train.recompute=selective", *more
    )
    for shape, caption in (((3, 4, 6), 5), ((5, 6, 6), 21), ((1, 10, 4), 42), ((3, 4, 6), 100)):
        network.forward_backward([noised(config, shape, caption)], squared_error)
        assert counter.frame_count == 2  # the last block, which does not recompute, and the others


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(FAMILIES, ["cogvideox-5b"]))
def test_a_loras_first_block_has_the_graph_of_the_second(saved, monkeypatch, name):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    blocks = ["predictor.from_pretrained=null", "predictor.num_layers=2"]
    blocks += ["predictor.num_single_layers=0"] if name == "hunyuan" else []
    settings = ["train.compile=true", "train.recompute=none", "train.precision=bf16", "lora.rank=2"]
    network, config = network_of(f"from_pretrained={saved(name)}", *blocks, *settings)
    network.forward_backward([noised(config, (3, 4, 6), 5)], squared_error)
    assert counter.frame_count == 1


def test_the_backward_pass_ends_at_the_first_block_that_trains(wan, monkeypatch):
    """Nothing of the blocks before it is recomputed, offloaded or streamed in again."""
    monkeypatch.setattr(offload, "_SMALLEST", 1024)
    stashed = count_calls(monkeypatch, offload._Stashed, "__init__")
    arrivals = count_calls(monkeypatch, streaming._Unit, "fetch")
    settings = [f"from_pretrained={wan}", "lora.target_modules=blocks.2.attn1.to_q"]
    settings += ["train.recompute=full", "train.offload_activations=true", "train.stream_blocks=4"]
    job = jobs.alone(mm.load_config(settings))
    config = job.config
    network = Network(job, config.predictor.build, lambda _: None, weights=config.spec.predictor)
    blocks = network.stages[0].own_blocks()
    calls = []
    for index, block in enumerate(blocks):
        block.attn1.register_forward_pre_hook(lambda *_, index=index: calls.append(index))
    stashed_before = []
    blocks[2].register_forward_pre_hook(lambda *_: stashed_before.append(len(stashed)))

    def loss(prediction, batch):
        calls.clear()
        arrivals.clear()
        return squared_error(prediction, batch)

    network.forward_backward([noised(config, (3, 4, 4), 5)], loss)
    assert stashed_before == [0] and stashed
    assert calls == [2]
    fetched = {layer for (unit,) in arrivals for layer, _ in unit._weights}
    assert [block.attn1.to_k in fetched for block in blocks] == [False, False, True, True]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_host_waits_for_the_device_only_when_the_step_is_over(saved, monkeypatch, name):
    """Reading any value from the meta device raises."""
    monkeypatch.setattr(Cpu, "torch_device", torch.device("meta"))
    updates = []
    monkeypatch.setattr(torch, "_fused_adamw_", lambda *given, **_: updates.append(given))
    network, config = network_of(f"from_pretrained={saved(name)}", "train.recompute=selective")
    optimizer, batches = AdamW([network], config.train), [noised(config, (3, 4, 4), 3, 9)] * 2
    totals = network.forward_backward(batches, squared_error, scale=optimizer.scale)
    with pytest.raises(NotImplementedError, match="meta"):
        optimizer.step(1e-3, totals)
    assert len(updates) == 1


def test_offload_moves_activations_and_leaves_weights(job, monkeypatch):
    moved, stash = [], Cpu.pinned_like
    monkeypatch.setattr(offload, "_SMALLEST", 1024)
    monkeypatch.setattr(Cpu, "pinned_like", lambda s, t: moved.append(t.numel()) or stash(s, t))
    mm.train(job, "train.offload_activations=true", "train.steps=1")
    assert 12 * 48 in moved and not {48 * 64, 48 * 48} & set(moved)


def test_offload_moves_the_storage_under_a_small_view(monkeypatch):
    moved, stash = [], Cpu.pinned_like
    monkeypatch.setattr(Cpu, "pinned_like", lambda s, t: moved.append(t.numel()) or stash(s, t))
    joint = torch.randn(1 << 17, requires_grad=True)
    offload.offloaded(lambda _, x: (2 * x)[-3:].square())(
        torch.nn.Identity(), joint
    ).sum().backward()
    assert moved == [len(joint)]
    torch.testing.assert_close(joint.grad[-3:], 8 * joint.detach()[-3:])


def test_offload_moves_a_recomputed_blocks_input_that_is_given_by_name(monkeypatch):
    """diffusers calls LTX-2's blocks that way."""
    moved, stash = [], Cpu.pinned_like
    monkeypatch.setattr(Cpu, "pinned_like", lambda s, t: moved.append(t.numel()) or stash(s, t))
    block, states = torch.nn.Tanh(), torch.randn(1 << 17, requires_grad=True)
    recompute_block(block, "full")
    wrap_forward(block, offload.offloaded)
    block(input=2 * states).sum().backward()
    assert moved == [len(states)]
    torch.testing.assert_close(states.grad, 2 / (2 * states.detach()).cosh().square())


def test_the_profiler_traces_the_chosen_step(job):
    (trace,) = mm.train(job, "logging.profile_step=2").glob("profile/step-000002-*.json")
    assert any("adamw" in event["name"] for event in json.loads(trace.read_text())["traceEvents"])


def count_calls(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args: calls.append(args) or original(*args))
    return calls


def test_sampling_batches_guidance_and_computes_text_keys_once(wan, monkeypatch):
    keys, blocks = (
        count_calls(monkeypatch, *a) for a in ((CrossAttention, "keys"), (WanBlock, "forward"))
    )
    pipeline, size = mm.load(wan), {"frames": 1, "height": 16, "width": 16, "steps": 10}
    first = pipeline.generate("a cat", **size)
    assert (len(keys), len(blocks)) == (4, 40) and len(blocks[0][1]) == 2
    assert np.abs(pipeline.generate("a dog", **size) - first).max() > 1e-3

    blocks.clear()
    cached = pipeline.generate("a cat", **size, step_cache=2)
    assert len(blocks) == 7 * 4 + 3  # steps 3, 5 and 7 run one block
    assert 0 < np.abs(cached - first).mean() < 0.02
