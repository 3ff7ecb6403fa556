"""`preserve`: its loss against a plain computation, and the same run in every way to run it."""

import json
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

import mm
from mm.common.runs import CONFIG
from mm.config.schema import RawConfig
from mm.loading import resolve
from mm.nn.features import by_name
from mm.optim.adamw import AdamW, Update
from mm.parallel.network import Network
from mm.recipes.sora import SoraRecipe
from mm.training.loop import Loop
from tests.support import gradients, loss_masks, media, models, pipelines, runs
from tests.support.subsets import in_ci

HELD = ["lora.rank=2", "data.trigger=zxq", "preserve.weight=3", "preserve.every=1"]
OFF = "preserve.weight=0"


class Step(NamedTuple):
    gradients: dict  # of the mean loss
    metrics: dict
    flops: float
    noised: list  # each micro-batch's samples and what `add_noise` made of them
    passes: list  # each one's adapter, inputs and predictions


def steps_of(settings, count=1):
    """The first steps of a job, without updates, and the adapter that they ran with."""
    steps, adapter, found = [], {}, {"passes": []}
    add_noise, run_stage = SoraRecipe.add_noise, Network._run

    def noting_noise(recipe, samples):
        found["noised"].append((samples, batch := add_noise(recipe, samples)))
        return batch

    def noting_pass(network, index, inputs, received=None):
        output = run_stage(network, index, inputs, received)
        found["passes"].append((network._adapter, inputs, output))
        return output

    def keep(optimizer, lr, totals):
        (network,) = optimizer.networks
        found["gradients"] = dict(zip(optimizer.shards, network.gradients()[0], strict=True))
        for weight in network.parameters.values():
            weight.grad = None
        found["loss"] = float(totals.value / totals.weight)
        return Update(found["loss"], 0.0, False)

    def run(loop):
        gradients._fill_adapters(loop.recipe.weights())
        adapter.update({name: shard.local.clone() for name, shard in loop.recipe.weights().items()})
        for step in range(1, count + 1):
            found.update(noised=[], passes=[])
            _, flops, metrics = loop.recipe.train_step(step, 0.0)
            metrics = {"loss": found["loss"], **metrics}
            steps.append(Step(found["gradients"], metrics, flops, found["noised"], found["passes"]))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SoraRecipe, "add_noise", noting_noise)
        patch.setattr(Network, "_run", noting_pass)
        patch.setattr(AdamW, "step", keep)
        patch.setattr(Loop, "run", run)
        mm.train(settings, f"train.steps={count}")
    return steps, adapter


class Plain:
    """diffusers' Wan pipeline, with a copy of the adapter under peft."""

    def __init__(self, folder, adapter):
        from diffusers import WanPipeline
        from peft import LoraConfig

        self.pipeline = WanPipeline.from_pretrained(folder)
        self.model = self.pipeline.transformer
        layers = sorted({name.rsplit(".", 2)[0].removeprefix("predictor.") for name in adapter})
        self.model.add_adapter(LoraConfig(r=2, lora_alpha=2, target_modules=layers))
        self.weights = {}
        for name, values in adapter.items():
            theirs = name.removeprefix("predictor.").replace(".weight", ".default.weight")
            self.weights[name] = self.model.get_parameter(theirs)
            self.weights[name].data.copy_(values)

    def predict(self, inputs, caption):
        with torch.no_grad():
            text, _ = self.pipeline.encode_prompt(caption, None, False, max_sequence_length=512)
        return self.model(inputs.latents, inputs.timesteps, text).sample

    def drift(self, inputs, caption):
        self.model.disable_adapters()
        with torch.no_grad():
            base = self.predict(inputs, caption)
        self.model.enable_adapters()
        return (self.predict(inputs, caption) - base).square()

    def gradients(self, loss):
        found = torch.autograd.grad(loss, list(self.weights.values()), retain_graph=True)
        return torch.cat([gradient.flatten() for gradient in found])


def flat(step):
    return torch.cat([gradient.flatten() for gradient in step.gradients.values()])


def is_close(found, expected):
    return (found - expected).abs().max() < 1e-4 * expected.abs().max()


def dataset(folder, caption, masked=False, **keys):
    """One clip. Its mask is white on the left third, which is two columns of latents."""
    folder.mkdir()
    media.write_clip(folder / "a.mp4", len(caption), size=(32, 48))
    row = {"video": "a.mp4", "caption": caption}
    if masked:
        mask = np.zeros((32, 48), np.uint8)
        mask[:, :16] = 255
        Image.fromarray(mask).save(folder / "mask.png")
        row["loss_mask_path"] = "mask.png"
    return {"path": str(loss_masks.write_manifest(folder / "data.jsonl", [row])), **keys}


@pytest.mark.slow
@pytest.mark.parametrize("word", ["", "dog"])
def test_the_loss_and_gradients_are_those_of_diffusers_with_peft(job, wan, tmp_path, word):
    """The captions' lengths tell the samples apart."""
    sources = [
        dataset(tmp_path / "a", "runs", trigger="zxq,", loss_weight=0.5),
        dataset(tmp_path / "b", "a cat,\n[trigger] and a hat", trigger="ohwx"),
        dataset(tmp_path / "c", "a room", masked=True),
        dataset(tmp_path / "d", "rain"),
    ]
    captions = ["rain", "a room", "zxq, runs", "a cat,\nohwx and a hat"]
    classes = ["dog, runs", "a cat,\ndog and a hat"] if word else ["runs", "a cat,\nand a hat"]
    job += [f"data.path={json.dumps(sources)}", "train.global_batch_size=4", "lora.rank=2"]
    job += ["data.caption_dropout=0", "text_encoder.max_length=512"]
    (plain_step,), adapter = steps_of([*job, OFF])
    more = [f"preserve.class_word={word}"] if word else []
    (step,), _ = steps_of([*job, "preserve.weight=3", "preserve.every=1", *more])

    theirs = Plain(wan, adapter)
    by_length = sorted(plain_step.noised, key=lambda pair: len(pair[0][0].text[0]))
    batches = [batch for _, batch in by_length]
    errors = [
        (theirs.predict(batch.inputs, caption) - batch.target.values).square()
        for batch, caption in zip(batches, captions, strict=True)
    ]
    loss = errors[0].mean() + errors[1][..., :2].mean() + errors[2].mean() / 2 + errors[3].mean()
    held = (
        theirs.drift(batches[1].inputs, "a room")[..., 2:].mean()
        + theirs.drift(batches[2].inputs, classes[0]).mean() / 2
        + theirs.drift(batches[3].inputs, classes[1]).mean()
    )
    expected = {"loss": loss.item() / 4, "preserve_loss": held.item() / 4}
    assert step.metrics == pytest.approx(expected, 1e-4)
    assert is_close(flat(plain_step), theirs.gradients(loss / 4))
    assert is_close(flat(step) - flat(plain_step), theirs.gradients(3 * held / 4))


@pytest.mark.slow
def test_a_sample_with_two_things_to_hold_draws_one_that_counts_twice(job, wan, tmp_path):
    source = dataset(tmp_path / "a", "runs", masked=True)
    job += [f"data.path={source['path']}", "train.global_batch_size=1", *HELD]
    steps, adapter = steps_of([*job, "data.caption_dropout=0", "text_encoder.max_length=512"], 6)
    theirs = Plain(wan, adapter)
    drawn = set()
    for step in steps:
        inputs = step.noised[-1][1].inputs
        with torch.no_grad():
            both = theirs.drift(inputs, "runs"), theirs.drift(inputs, "zxq runs")[..., 2:]
        doubled = [pytest.approx(2 * drift.mean().item(), 1e-4) for drift in both]
        drawn.add(doubled.index(step.metrics["preserve_loss"]))
    assert drawn == {0, 1}


@pytest.mark.slow
def test_one_step_in_several_is_held_for_all_of_them_and_tflops_counts_it(job):
    plain, always, seldom = (
        steps_of([*job, *HELD, "data.caption_dropout=0.5", more], 5)[0]
        for more in (OFF, "preserve.every=1", "preserve.every=3")
    )
    for step, off, each, third in zip(range(1, 6), plain, always, seldom, strict=True):
        assert third.metrics["loss"] == each.metrics["loss"] == off.metrics["loss"]
        if step in (2, 5):
            assert is_close(flat(third) - flat(off), 3 * (flat(each) - flat(off)))
            assert third.metrics == each.metrics and third.flops == 2.5 * off.flops
            adapters = [adapter for adapter, _, _ in third.passes]
            assert adapters == [None, "default"] * 2 + ["default"] * 2
        else:
            assert flat(third).equal(flat(off)) and third.flops == off.flops
            assert third.metrics == off.metrics


@pytest.mark.slow
def test_a_dropped_caption_holds_the_empty_prompt(job, wan):
    job += [*HELD, "data.caption_dropout=0.999", "text_encoder.max_length=512"]
    (step,), adapter = steps_of([*job, "train.global_batch_size=1", "preserve.class_word=dog"])
    drift = Plain(wan, adapter).drift(step.noised[-1][1].inputs, "")
    assert step.metrics["preserve_loss"] == pytest.approx(drift.mean().item(), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", in_ci(["ltx2.3", "minimax_h3"], ["minimax_h3"]))
def test_the_sound_of_silent_clips_and_stills_is_held(saved, conditioned, tmp_path, name):
    """Two of the five clips are silent, and there is a still. None has a trigger."""
    model = models.every()[name]
    job = [*model.job(saved(name), conditioned), f"train.output_dir={tmp_path}"]
    job += ["train.global_batch_size=6", "data.skip_stills=false", "diffusion.audio_weight=0.5"]
    job += ["diffusion.distilled_guidance=2"]
    (step,), _ = steps_of([*job, *HELD, "data.trigger=null"])
    base = mm.SoRAModel(mm.load_config(job)).predictor
    # Each sample has a pass of the base, a held one, one for the guidance, and its own.
    assert len(step.passes) == 4 * 6
    expected = []
    for (_, inputs, output), (_, own, _) in zip(
        step.passes[1:12:2], step.passes[13::2], strict=True
    ):
        assert inputs.latents.equal(own.latents) and inputs.text[0].states.equal(own.text[0].states)
        if not own.streams:
            with torch.no_grad():
                expected.append(F.mse_loss(output["audio"], by_name(base(inputs))["audio"]).item())
    lengths = {inputs.streams["audio"].latents.shape for _, inputs, _ in step.passes[:12]}
    assert len(expected) == 3 and len(lengths) == 2  # A silent clip's is as long as a real one.
    assert step.metrics["preserve_loss"] == pytest.approx(0.5 * sum(expected) / 2**2 / 6, 1e-4)


def held_curve(run):
    return [line.get("preserve_loss") for line in runs.metrics(run)]


def assert_same_run(run, reference):
    runs.assert_same_curve(run, reference)
    assert held_curve(run) == pytest.approx(held_curve(reference), 1e-3)


@pytest.fixture
def masked(job, tmp_path):
    manifest = loss_masks.write_dataset(tmp_path / "data")
    return [*job, *HELD, f"data.path={manifest}", "train.steps=3", "train.global_batch_size=4"]


@pytest.mark.slow
def test_a_store_batches_and_packs_give_one_curve(masked, tmp_path):
    def trained(name, *more):
        return mm.train(masked, f"train.output_dir={tmp_path}/{name}", more)

    masked += ["train.token_routing=0.4", "data.caption_dropout=0.3", "train.lr=1e-2"]
    online = trained("online")
    first, *later = held_curve(online)
    assert first == 0 and all(later)  # The base takes the same route through the blocks.
    store = [f"data.cache_dir={tmp_path}/store", "load_text_features=true"]
    models.run("encode", *masked, *store, OFF)
    with pytest.raises(mm.UserError, match=r"4 caption.*without its trigger, too\. Run mm encode"):
        trained("stored", *store)
    models.run("encode", *masked, *store)
    for name, more in {"stored": "micro_batch_size=4", "packed": "pack_tokens=64"}.items():
        assert_same_run(trained(name, *store, f"train.{more}"), online)


@pytest.mark.slow
def test_a_run_resumes_exactly_and_validates_on_the_plain_loss(job, held_out, unbroken, caplog):
    job += [f"validation.path={held_out}", "validation.every=2", "validation.max_clips=1"]
    held = [*HELD, "preserve.every=2", "preserve.class_word=dog"]
    reference = unbroken(*held)
    mm.train(job, held, "train.steps=3")
    run = mm.train(job)
    assert runs.curve(run).tolist() == runs.curve(reference).tolist()
    assert held_curve(run) == held_curve(reference) and all(held_curve(run)[1::2])
    assert not any(key.startswith("val_preserve") for line in runs.metrics(run) for key in line)

    mm.train(job, "train.steps=6", "train.lr=0", "preserve.weight=100")
    assert "preserve.weight was 3.0 and is now 100.0" in caplog.text
    mm.train(job, "train.steps=8", "train.lr=0", OFF)
    assert held_curve(run)[5] and not any(held_curve(run)[6:])
    assert len(set(runs.val_losses(run)[-3:])) == 1


@pytest.mark.slow
def test_a_run_from_before_the_keys_resumes_without_the_loss(job, monkeypatch, caplog):
    as_tree = RawConfig.as_tree
    with monkeypatch.context() as patch:
        patch.setattr(
            RawConfig, "as_tree", lambda c: {k: v for k, v in as_tree(c).items() if k != "preserve"}
        )
        patch.setattr(resolve, "complete_preserve", lambda *_: None)
        mm.train(job, "lora.rank=2", "data.trigger=zxq", "train.steps=1")
    run = mm.train(job, "train.steps=2", "preserve.class_word=dog")
    assert held_curve(run) == [None, None] and "class_word is not used" in caplog.text


@pytest.mark.slow
def test_a_class_word_added_to_a_runs_config_is_not_ignored_in_silence(job, tmp_path, caplog):
    run = mm.train(job, "lora.rank=2", "data.trigger=zxq", "train.steps=1")
    mm.train(run / CONFIG, "preserve.class_word=dog", f"train.output_dir={tmp_path}/second")
    assert "class_word is not used. To use it, set preserve.weight=1" in caplog.text


@pytest.mark.slow
def test_each_expert_is_held_in_its_own_second_step(job, saved):
    job += [f"from_pretrained={saved('a14b')}", *HELD, "preserve.every=2", "train.steps=5"]
    assert [bool(loss) for loss in held_curve(mm.train(job))] == [False, False, True, True, False]


class Shaken(SoraRecipe):
    """It has inputs of its own, a metric from `add_noise`, and two updates in a step."""

    figures = ("samples",)

    def add_noise(self, samples):
        self.record("samples", 1.0 + sum(sample.mask is not None for sample in samples), 1)
        return super().add_noise([replace(sample, seed=sample.seed + 1) for sample in samples])

    def step(self, batches, lr):
        self.update("predictor", batches, self.add_noise, self.loss, lr)
        return self.update("predictor", batches, self.add_noise, self.loss, lr)


@pytest.mark.slow
def test_a_plug_in_is_held_once_a_step_on_its_own_inputs(masked):
    (step,), _ = steps_of([*masked, f"recipe={__name__}:Shaken"])
    assert [adapter for adapter, _, _ in step.passes] == [None, "default"] * 4 + ["default"] * 8
    pairs = zip(step.passes[1:8:2], step.passes[8:12], strict=True)
    assert all(held[1].latents.equal(own[1].latents) for held, own in pairs)
    assert step.metrics["samples"] == 1 + 3 / 4 and step.metrics["preserve_loss"] > 0


LAYOUTS = {
    "shard": [],
    "replicate": ["parallel.replicate=2"],
    "tp": ["parallel.tp=2"],
    "cp": ["parallel.cp=2", "enable_encoder_dp=true"],
    "pp": ["parallel.pp=2", "enable_encoder_dp=true"],
    "vpp-packed": ["parallel.pp=2", "parallel.vpp=2", "train.pack_tokens=32"],
    "compiled": ["train.compile=true", "train.recompute=selective"],
}


@pytest.mark.slow
@pytest.mark.parametrize("layout", in_ci(LAYOUTS, ["shard", "pp"]))
def test_two_ranks_have_the_gradients_of_one_process(masked, tmp_path, layout):
    masked += ["train.token_routing=0.3", "train.recompute=full"]
    gradients.record(tmp_path / "one", *masked)
    runs.succeed_on_ranks(2, ["gradients", tmp_path / "two", *masked, *LAYOUTS[layout]])
    gradients.assert_same(tmp_path / "two", tmp_path / "one")


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(("name", "layout"), [("ltx2", "shard"), ("minimax_h3", "pp")])
def test_two_ranks_train_as_one_with_sound_and_conditions(
    saved, conditioned, tmp_path, name, layout
):
    job = [*models.every()[name].job(saved(name), conditioned), *HELD, "train.lr=1e-2"]
    one = mm.train(job, f"train.output_dir={tmp_path}/one")
    job += [f"train.output_dir={tmp_path}/two", f"data.cache_dir={tmp_path}/store"]
    job += ["load_video_features=true", "load_text_features=true"]
    models.run("encode", *job)
    runs.succeed_on_ranks(2, ["train", *job, *LAYOUTS[layout]])
    assert_same_run(tmp_path / "two", one)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["preserve.weight=1"], "all weights train. Set lora.rank"),
        (["preserve.class_word=dog", "lora.rank=2"], "the data has no trigger"),
        ([*HELD, "preserve.class_word=a ZXQ dog"], "has the trigger zxq"),
        ([*HELD, *pipelines.DPO], "does not work with recipe=dpo"),
        ([*HELD, *pipelines.DMD2], "does not work with recipe=distill"),
        ([*HELD, "preserve.weight=-1"], "preserve.weight"),
        ([*HELD, "preserve.every=0"], "preserve.every"),
        pytest.param([*HELD, "data.trigger=null"], "nothing to hold", marks=pytest.mark.slow),
    ],
)
def test_what_cannot_be_held_is_refused(job, settings, message):
    with pytest.raises(mm.UserError, match=message):
        mm.train(job, settings)
