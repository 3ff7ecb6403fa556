"""`lora.dropout` drops rank channels by each sample's seed, and only where gradients are taken."""

from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import mm
from mm.device.cpu import Cpu
from mm.transforms.dropout import draw_masks
from tests.support import lora_options, pipelines, runs
from tests.support.subsets import in_ci
from tests.transforms.test_graphs import Recorder

# From the second step on, a new LoRA's update is large enough for a wrong mask to show.
DROPOUT = ["lora.rank=4", "lora.dropout=0.4", "train.lr=3e-2", "train.steps=3", "train.eps=1e-6"]
MIXED = ["data.buckets=[[5,32,48],[5,32,32]]", "train.global_batch_size=4"]
SAME = {
    "micro-batch": ([], ["train.micro_batch_size=2"]),
    "recompute": ([], ["train.recompute=selective", "train.feed_forward_chunks=2"]),
    "packed": (MIXED, ["train.pack_tokens=64", "train.recompute=full"]),
    "routed": (["train.token_routing=0.4"], ["train.micro_batch_size=2"]),
    "lokr": (["lora.type=lokr"], ["train.micro_batch_size=2", "train.recompute=full"]),
    "dora": (["lora.type=dora"], ["train.micro_batch_size=2", "train.recompute=full"]),
    "graphs": ([], ["train.cuda_graph=true", "train.recompute=full"]),
    "unet": (["data.frames=1"], ["train.cuda_graph=true", "train.recompute=full"]),
}


def test_masks_have_a_mean_of_one_and_belong_to_the_sample(wan):
    config = mm.load_config(f"from_pretrained={wan}", "lora.dropout=0.25")
    masks = draw_masks(config, range(100))
    assert masks.shape == (100, 40, 16)
    assert masks.unique().tolist() == pytest.approx([0, 4 / 3])
    assert masks.mean().item() == pytest.approx(1, abs=0.01)
    assert torch.equal(draw_masks(config, [7])[0], masks[7])
    # No two samples or layers share their draws.
    assert len(masks.flatten(1).unique(dim=0)) == 100 and len(masks.unique(dim=1)[0]) == 40


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_a_pass_is_pefts_with_those_masks_whatever_runs_before_its_backward_pass(wan, recompute):
    settings = ["lora.dropout=0.4", f"train.recompute={recompute}", "train.feed_forward_chunks=2"]
    config, ours = lora_options.network(wan, *settings)
    theirs = lora_options.with_peft(wan, ours)
    inputs = lora_options.inputs()._replace(lora_masks=draw_masks(config, [1, 2, 3]))
    output = ours(inputs)
    ours(inputs._replace(lora_masks=draw_masks(config, [4, 5, 6])))
    with torch.no_grad():
        undropped = pipelines.velocity(theirs, inputs)
        torch.testing.assert_close(ours(inputs), undropped, atol=2e-5, rtol=1e-4)

    downs = [name.removeprefix("predictor.") for name in ours.parameters if ".lora_A." in name]
    for name, keep in zip(downs, inputs.lora_masks.unbind(1), strict=True):
        down = theirs.get_submodule(name.replace(".weight", ".default"))
        down.register_forward_hook(lambda _, __, middle, keep=keep: middle * keep[:, None])
    expected = pipelines.velocity(theirs, inputs)
    assert (expected - undropped).abs().max() > 0.01
    lora_options.assert_same_pass(ours, output, theirs, expected)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["lora.dropout=1"], "lora.dropout"),
        (["lora.dropout=0.1", "lora.target_modules=proj_out"], "lora.dropout is for the layers in"),
    ],
)
def test_a_dropout_that_could_not_work_is_refused(wan, settings, message):
    with pytest.raises(mm.UserError, match=message):
        mm.load_config(f"from_pretrained={wan}", settings)


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(SAME, ["packed", "graphs"]))
def test_the_curve_does_not_depend_on_how_a_step_runs(job, saved, unbroken, monkeypatch, name):
    monkeypatch.setattr(Cpu, "recorder", lambda self: Recorder([]))
    both, other = SAME[name]
    job += [*DROPOUT, "train.micro_batch_size=1", *both]
    if name == "unet":
        job.append(f"from_pretrained={saved('sd')}")
    run = mm.train(job, other)
    runs.assert_same_curve(run, unbroken())
    plain = mm.train(job, "lora.dropout=0", f"train.output_dir={run}-plain")
    assert np.abs(runs.curve(run) / runs.curve(plain) - 1).max() > 0.01


@pytest.mark.slow
def test_it_resumes_exactly_and_is_off_in_validation_and_previews(job, unbroken, held_out):
    job += DROPOUT
    run = mm.train(job, "train.steps=2")
    watched = [f"validation.path={held_out}", "validation.max_clips=1", "validation.draws=1"]
    watched += ["preview.prompts=a", "preview.steps=1", "preview.batch=0", "train.steps=1"]
    mm.train(job)
    runs.assert_same_curve(run, unbroken(), 0)

    frozen = [*job, *watched, f"lora.from_pretrained={run}", "train.lr=1e-30"]
    on = mm.train(frozen, f"train.output_dir={run}-on")
    off = mm.train(frozen, f"train.output_dir={run}-off", "lora.dropout=0")
    assert runs.curve(on)[-1, 1] != runs.curve(off)[-1, 1]
    assert runs.val_losses(on) == runs.val_losses(off) != []
    sheet = "previews/step-000001-prompts.png"
    assert (on / sheet).read_bytes() == (off / sheet).read_bytes()


@pytest.mark.exhaustive
def test_packs_compile(job, unbroken, monkeypatch):
    job += [*DROPOUT, *MIXED, "train.recompute=selective"]
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    runs.assert_same_curve(mm.train(job, "train.compile=true", "train.pack_tokens=64"), unbroken())


@pytest.mark.exhaustive
def test_new_masks_need_no_new_graph(job, unbroken, monkeypatch):
    job += [*DROPOUT, "train.recompute=full"]
    counter = CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=counter, fullgraph=True))
    runs.assert_same_curve(mm.train(job, "train.compile=true"), unbroken())
    assert counter.frame_count == 2  # The last block is not recomputed.
