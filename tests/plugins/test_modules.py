"""A recipe's own modules, and a block's hidden states, with a REPA-like plug-in."""

import copy

import pytest
import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from einops import rearrange
from torch import nn

import mm
from mm.cli import main
from tests.support import pipelines, plugins, runs
from tests.support.subsets import in_ci

REPA = "recipe=tests.support.plugins:Repa"
PROJECTOR = [f"projector.{layer}.{kind}" for layer in (0, 2) for kind in ("weight", "bias")]


def test_three_steps_are_those_of_a_plain_torch_loop(job, wan, monkeypatch):
    seen = []
    loss = plugins.Repa.loss

    def recorded(recipe, prediction, batch):
        seen.append((batch, copy.deepcopy(recipe.projector)))
        return loss(recipe, prediction, batch)

    monkeypatch.setattr(plugins.Repa, "loss", recorded)
    settings = ["train.steps=3", "train.micro_batch_size=2", "train.max_grad_norm=0.25"]
    run = mm.train(job, REPA, settings, "train.eps=1e-5", "train.weight_decay=0.1")

    model = WanTransformer3DModel.from_pretrained(wan, subfolder="transformer")
    projector = seen[0][1]
    states = []
    model.blocks[1].register_forward_hook(lambda *call: states.append(call[-1]))
    weights = [*model.parameters(), *projector.parameters()]
    betas = mm.load_config(job).train.betas
    optimizer = torch.optim.AdamW(weights, betas=betas, eps=1e-5, weight_decay=0.1)
    for ((inputs, target, *_), _), line in zip(seen, runs.metrics(run), strict=True):
        error = F.mse_loss(pipelines.velocity(model, inputs), target.values)
        clean = inputs.latents - inputs.timesteps.view(-1, 1, 1, 1, 1) / 1000 * target.values
        patches = rearrange(clean, "b c t (h p) (w q) -> b (t h w) (c p q)", p=2, q=2)
        total = error + 1 - F.cosine_similarity(projector(states.pop()), patches, dim=-1).mean()
        total.backward()
        norm = nn.utils.clip_grad_norm_(weights, 0.25)
        assert norm > 0.25
        assert [line["loss"], line["grad_norm"]] == pytest.approx([total.item(), norm.item()], 1e-4)
        optimizer.param_groups[0]["lr"] = line["lr"]
        optimizer.step()
        optimizer.zero_grad()
    expected = projector.state_dict(prefix="projector.")
    torch.testing.assert_close(runs.stored_many(run, PROJECTOR), expected, atol=1e-6, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    in_ci(
        [
            "lora.rank=2",
            "train.optimizer=muon",
            "train.optimizer=adamw8bit",
            "train.pack_tokens=64",
        ],
        ["lora.rank=2"],
    ),
)
def test_a_module_resumes_and_stays_out_of_samples_and_exports(job, unbroken, tmp_path, more):
    settings = [REPA, more, "ema.decay=0.5"]
    halfway = runs.stored(mm.train(job, settings, "train.steps=2"), PROJECTOR[0])
    run = mm.train(job, settings)
    runs.assert_same_curve(run, unbroken(*settings), 0)
    assert not torch.equal(runs.stored(run, PROJECTOR[0]), halfway)
    mm.load(run, ema=True).generate("a cat", steps=1, frames=5, height=32, width=32)
    assert main(["export", str(run), "--output", f"{tmp_path}/out"]) == 0
    files = list(tmp_path.glob("out/**/*.safetensors"))
    assert files and not any(b"projector" in file.read_bytes() for file in files)


LAYOUTS = {
    "Repa shard": (2, []),
    "Repa cp": (2, ["parallel.cp=2"]),
    "Repa tp": (2, ["parallel.tp=2"]),
    "Repa pp": (2, ["parallel.pp=2"]),
    "Repa vpp": (2, ["parallel.pp=2", "parallel.vpp=2"]),
    "Repa dp-cp": (4, ["parallel.cp=2"]),
    "Repa pp-tp": (4, ["parallel.pp=2", "parallel.tp=2"]),
    "Judged cp": (2, ["parallel.cp=2"]),
    "Judged tp": (2, ["parallel.tp=2"]),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(LAYOUTS, ["Repa cp", "Repa pp", "Judged cp"]))
def test_half_a_run_on_a_layout_resumes_to_the_run_of_one_process(job, held_out, unbroken, name):
    ranks, layout = LAYOUTS[name]
    settings = [f"recipe=tests.support.plugins:{name.split()[0]}", "train.eps=1e-5"]
    settings += [f"validation.path={held_out}", "validation.every=2", "validation.draws=1"]
    settings += ["data.workers=0"]
    runs.succeed_on_ranks(ranks, ["train", *job, *settings, *layout, "train.steps=2"])
    runs.succeed_on_ranks(ranks, ["train", *job, *settings, *layout, "train.steps=3"])
    run = mm.train(job, settings)
    alone = unbroken(*settings)
    runs.assert_same_curve(run, alone)
    got, expected = runs.val_losses(run), runs.val_losses(alone)
    assert [got[0], got[-1]] == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize(
    ("name", "value", "words"),
    [
        ("hidden_blocks", (4,), "hidden_blocks has 4, and the blocks are 0 to 3"),
        ("create_projector", lambda _: nn.BatchNorm1d(4), "has the buffer running_mean"),
        ("create_projector", lambda _: nn.Sequential(nn.Linear(1, 1), nn.Dropout()), "dropout"),
        ("create_projector", lambda _: nn.Identity(), "has no weights to train"),
        ("setup", lambda self: self.add_module("ema", nn.PReLU), "cannot have the name ema"),
        ("loss", lambda self, *_: self.add_module("late", nn.PReLU), "Add it in setup"),
        ("loss", lambda self, p, b: {"repa": b.target.weight}, "this batch's streams are video"),
    ],
)
def test_what_would_not_train_rightly_is_refused(job, monkeypatch, name, value, words):
    monkeypatch.setattr(plugins.Repa, name, value)
    with pytest.raises(mm.UserError, match=words):
        mm.train(job, REPA)
