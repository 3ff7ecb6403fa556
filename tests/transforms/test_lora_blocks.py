"""`lora.blocks` adapts the blocks that it names, and no backward pass is counted before them."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import mm
from mm.cli import main
from mm.config.schema import LoraConfig
from mm.nn.lora import targets
from mm.planning.cluster import Cluster
from mm.planning.plan import plan
from tests.support import adapters, lora_options, pipelines, runs

WAN = "wan2.1-t2v-1.3b"


def layers(*settings):
    config = mm.load_config(*settings)
    return targets(config.spec.predictor.build(), config.lora.target_modules, config.lora.blocks)


def blocks(*settings):
    return {re.match(r"[\w.]+?\.\d+|", name)[0] for name in layers(*settings)}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        *((0, "0"), ("7", "7"), ("10-39", "10-39"), (" 10 - 39 ", "10-39"), ("1\u20133", "1-3")),
        *(("7, 0-3,", "0-3,7"), ("0-3 2-5", "0-5"), ([9, "0-3", 8], "0-3,8-9"), ([1, 3], "1,3")),
    ],
)
def test_it_is_read_as_people_type_it(typed, meant):
    assert LoraConfig(blocks=typed).blocks == meant


@given(st.lists(st.tuples(st.integers(0, 60), st.integers(0, 9)), min_size=1, max_size=8))
def test_the_stored_form_has_the_same_blocks(ranges):
    stored = LoraConfig(blocks=[f"{first}-{first + more}" for first, more in ranges]).blocks
    ends = [[int(end) for end in item.split("-")] for item in stored.split(",")]
    found = [number for pair in ends for number in range(pair[0], pair[-1] + 1)]
    assert found == sorted({first + n for first, more in ranges for n in range(more + 1)})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(([typed], "such as 10-39") for typed in ("", "[]", "-1", "10-", "1.5", "a", "0-99999")),
        (["3-1"], "lower number first, as in 1-3"),
        (["2-4"], "lora.blocks has 4, and this model's blocks are 0 to 3"),
        (["2", "lora.target_modules=blocks.1.attn1.to_q"], "leaves out every layer that ends in"),
        (["2", "lora.target_modules=proj_out"], "names no layer in lora.blocks=2"),
    ],
)
def test_a_wrong_choice_is_refused_as_the_config_loads(wan, settings, message):
    with pytest.raises(mm.UserError, match=message):
        mm.load_config(f"from_pretrained={wan}", f"lora.blocks={settings[0]}", settings[1:])


def test_the_layers_and_gradients_are_those_of_pefts_choice(wan):
    _, ours = lora_options.network(wan, "lora.blocks=[1, 2-3]", "lora.target_modules=to_q,net.2")
    theirs = lora_options.with_peft(wan, ours, r"blocks\.[123]\..*(to_q|net\.2)")
    inputs = lora_options.inputs()
    lora_options.assert_same_pass(ours, ours(inputs), theirs, pipelines.velocity(theirs, inputs))


@pytest.mark.slow
def test_each_family_numbers_its_blocks_as_they_run(saved):
    both_kinds = {"transformer_blocks.19", "single_transformer_blocks.0"}
    assert blocks("hunyuan-video", "lora.blocks=19-20") == both_kinds
    hinted = {"blocks.3", "blocks.4", "vace_blocks.2"}  # every second block gets a hint
    assert blocks("wan2.1-vace-1.3b", "lora.blocks=3-4") == hinted
    assert blocks("minimax-h3", "lora.blocks=0") == {"transformer_blocks.0"}
    named = "lora.target_modules=to_q,refiner_blocks.1.attn.to_k"
    refiner = "token_refiner.refiner_blocks.1"
    assert blocks("minimax-h3", "lora.blocks=0", named) == {"transformer_blocks.0", refiner}
    with pytest.raises(mm.UserError, match="a UNet has no row of blocks"):
        mm.load_config(f"from_pretrained={saved('sd')}", "data.frames=1", "lora.blocks=0")


def test_it_may_widen_the_adapter_that_a_run_starts_from(wan, tmp_path):
    shapes = {f"blocks.{index}.self_attn.q": (48, 48) for index in (2, 3)}
    path = adapters.save(tmp_path / "start.safetensors", adapters.random_adapter(shapes)[0])
    job = [f"from_pretrained={wan}", f"lora.from_pretrained={path}"]
    assert layers(job, "lora.blocks=1-3") == [f"blocks.{index}.attn1.to_q" for index in (1, 2, 3)]
    with pytest.raises(mm.UserError, match=r"lora.blocks=3 leaves out blocks.2.attn1.to_q"):
        layers(job, "lora.blocks=3")


@pytest.mark.slow
def test_a_run_resumes_exports_and_counts_its_work(job, unbroken, tmp_path):
    job += ["lora.rank=2", "train.steps=2"]
    run = mm.train(job, "lora.blocks=3", "train.steps=1")
    with pytest.raises(mm.UserError, match=r"lora.blocks was 3 and is now 2-3"):
        mm.train(job, "lora.blocks=2-3")
    mm.train(job, "lora.blocks=[3-3]")
    runs.assert_same_curve(run, unbroken("lora.blocks=3"), 0)
    assert main(["export", str(run), "--output", str(tmp_path / "one.safetensors")]) == 0
    names = load_file(tmp_path / "one.safetensors")
    assert len(names) == 30 and all(name.startswith("diffusion_model.blocks.3.") for name in names)

    def work(run):
        line = runs.metrics(run)[-1]
        return line["tflops"] * line["step_seconds"]

    # A forward pass, and a backward one through one block of the four.
    whole = mm.train(job, f"train.output_dir={tmp_path}/whole")
    assert work(run) / work(whole) == pytest.approx((1 + 1 / 4) / 2, rel=1e-2)


@pytest.mark.slow
def test_the_plan_counts_no_backward_pass_before_them():
    def seconds(*settings):
        job = [WAN, "lora.rank=8", "train.recompute=none", "encode_once=true", *settings]
        return plan(mm.load_config(job), Cluster(1, None)).estimates[0].seconds

    assert seconds("lora.blocks=20-25") / seconds() == pytest.approx((1 + 10 / 30) / 2)
