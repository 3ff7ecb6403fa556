"""An adapter samples as it was trained: once, at its strength, and with its own settings."""

import json

import numpy as np
import pytest
import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

import mm
from mm.cli import main
from mm.families.ltx2.config import Ltx2Config
from mm.loading.lora import scaling, writing
from mm.nn.lora import Factors, linear_layers, targets
from tests.support import adapters, families, pipelines

PROMPT, WEIGHTS = "ohwx dog runs", "pytorch_lora_weights.safetensors"
SIZE = {"frames": 1, "height": 16, "width": 16}
TENSORS, CHANGES = adapters.random_adapter({"blocks.0.ffn.0": (64, 48), "head.head": (16, 48)})
HALF_ALPHA = {key: value / 2 for key, value in TENSORS.items() if key[1] == "alpha"}


def train(wan, clips, root, *more):
    """A run that has the adapter TENSORS, and its export."""
    job = [f"from_pretrained={wan}", f"data.path={clips}", f"train.output_dir={root}/run"]
    start = f"lora.from_pretrained={adapters.save(root / 'start.safetensors', TENSORS)}"
    run = mm.train(
        job, pipelines.SMALL_JOB, start, "train.steps=1", "train.lr=0", "data.workers=0", more
    )
    assert main(["export", str(run), "--output", str(root / "export")]) == 0
    return run, root / "export"


@pytest.fixture(scope="module")
def trained(wan, clips, tmp_path_factory):
    return train(wan, clips, tmp_path_factory.mktemp("adapter"), "data.trigger=ohwx")


def by_hand(wan, strength=1.0, scheduler=None, **settings):
    pipeline = families.open_pipeline(wan, "t2v")
    pipeline.scheduler = scheduler or pipeline.scheduler
    adapters.add(pipeline.transformer, adapters.in_diffusers("wan", CHANGES), strength)
    size = {"num_frames": 1, "height": 16, "width": 16}
    return families.their_frames(pipeline, PROMPT, **size | settings)


def assert_gives(model, expected, **settings):
    got = model.generate(PROMPT, **SIZE, seed=3, **settings)
    np.testing.assert_allclose(got, expected, atol=2e-4, rtol=0)


def test_a_runs_own_adapter_is_not_added_twice(trained, wan, tmp_path):
    (run, export), half = trained, by_hand(wan, 0.5)
    save_file(load_file(export / WEIGHTS), unnamed := tmp_path / "as-0.2.0-wrote-it.safetensors")
    for lora in (run, export, unnamed):
        assert_gives(mm.load(run, lora=f"{lora}:0.5"), half, steps=3)
    other = adapters.save(tmp_path / "other.safetensors", TENSORS | HALF_ALPHA)
    assert_gives(mm.load(run, lora=other), by_hand(wan, 1.5), steps=3)
    assert_gives(mm.load(wan, f"predictor.from_pretrained={run}"), by_hand(wan), steps=3)


def test_a_prompt_without_the_trigger_is_sampled_as_typed_and_mentioned(trained, wan, caplog):
    run, export = trained
    expected = mm.load(wan, lora=run.parent / "start.safetensors").generate("a", **SIZE, steps=1)
    for model in (mm.load(run), mm.load(wan, lora=export)):
        caplog.clear()
        model.generate("a dog, ohwx", **SIZE, steps=1)
        assert "trigger" not in caplog.text
        np.testing.assert_allclose(model.generate("a", **SIZE, steps=1), expected, atol=1e-5)
        assert "lacks the trigger" in caplog.text and "ohwx" in caplog.text


def test_a_students_adapter_samples_on_its_own_schedule(wan, clips, tmp_path):
    student = ["recipe=distill", "distill.steps=2", "distill.teacher_steps=4"]
    run, export = train(wan, clips, tmp_path, *student)
    euler = FlowMatchEulerDiscreteScheduler(shift=3.0)
    few = by_hand(wan, scheduler=euler, num_inference_steps=2, guidance_scale=1)
    other = families.edited(wan, tmp_path / "wan", "scheduler/scheduler_config.json", flow_shift=8)
    for lora in (run, export):
        assert_gives(mm.load(other, lora=lora), few)
    three = by_hand(wan, scheduler=euler, guidance_scale=1)
    assert_gives(mm.load(wan, "diffusion.sample_steps=3", lora=export), three)


def test_a_sparse_adapter_of_0_2_0_samples_sparsely(wan, tmp_path):
    sparse = ["predictor.sparsity=0.5", "predictor.sparse_tile=[1,2,2]"]
    plain = adapters.save(tmp_path / "plain.safetensors", TENSORS)
    marked, other = (
        adapters.save(tmp_path / name, TENSORS, metadata={"sparse_attention": text})
        for name, text in (("a.safetensors", " ".join(sparse)), ("b", "predictor.sparsity=0.75"))
    )

    def video(lora, *overrides):
        size = {"frames": 1, "height": 64, "width": 64, "steps": 1}
        return mm.load(wan, *overrides, lora=lora).generate(PROMPT, **size)

    dense, expected = video(plain), video(plain, *sparse)
    assert not np.array_equal(dense, expected)
    np.testing.assert_array_equal(video(marked), expected)
    np.testing.assert_array_equal(video(marked, "predictor.sparsity=0"), dense)
    with pytest.raises(mm.UserError, match="Set predictor.sparsity to choose"):
        video([marked, other])


def test_ltx2_exports_have_what_its_authors_loader_reads(tmp_path):
    """It drops the prefix, and adds lora_B @ lora_A to each weight. It reads no other key."""
    config = Ltx2Config(model_id="ltx2", num_layers=1)
    layers, adapter = linear_layers(model := config.build()), {}
    for name in targets(model, None):
        outputs, inputs = layers[name].weight.shape
        adapter[name] = Factors(torch.randn(2, inputs), torch.randn(outputs, 2), 4.0)
    writing.write_comfyui(path := tmp_path / WEIGHTS, adapter, config, {})
    tensors = {key.replace("diffusion_model.", ""): own for key, own in load_file(path).items()}
    assert len(tensors) == 2 * len(adapter) > 0
    for name, (down, up, _) in adapter.items():
        product = tensors[f"{name}.lora_B.weight"][:8] @ tensors[f"{name}.lora_A.weight"]
        torch.testing.assert_close(product, 4 * up[:8] @ down)


@pytest.mark.parametrize(
    ("entry", "text", "message"),
    [
        ("lora_adapter_metadata", '{"transformer.alpha_pattern": [1]}', "alpha_pattern"),
        ("lora_adapter_metadata", '{"lora_alpha": NaN}', "lora_alpha"),
        ("lora_adapter_metadata", '{"alpha_pattern": {"ffn.*": 2}}', "regular expressions"),
        pytest.param("lora_adapter_metadata", "[" * 100_000, "nested", id="deep"),
        ("adapter_config.json", '{"rank_pattern": "q"}', "rank_pattern"),
        ("sparse_attention", "predictor.sparsity=7", "sparse_attention.*predictor.sparsity"),
        ("few_step_sampling", "ae.from_pretrained=a/b", "only KEY=VALUE"),
    ],
)
def test_malformed_metadata_is_refused(wan, tmp_path, entry, text, message):
    factors = {key: value for key, value in TENSORS.items() if key[1] != "alpha"}
    path = adapters.save(tmp_path / WEIGHTS, factors, metadata={entry: text})
    (tmp_path / entry).write_text(text)
    with pytest.raises(mm.UserError, match=f"(?s){tmp_path.name}.*{message}"):
        mm.load(wan, lora=path)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("to_q"), inner),
    max_leaves=3,
)


@given(st.dictionaries(st.sampled_from(sorted(scaling.PeftSettings.model_fields)), VALUES))
def test_any_peft_settings_give_a_finite_scale_or_a_refusal(tmp_path_factory, settings):
    path, metadata = tmp_path_factory.getbasetemp(), {"lora_adapter_metadata": json.dumps(settings)}
    try:
        found = scaling.peft_settings(path, metadata)
    except mm.UserError as error:
        assert any(key in str(error) for key in settings)
    else:
        assert all(np.isfinite(own.scaling("attn.to_q").at(2)) for own in found.values())
