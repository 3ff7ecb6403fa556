"""A hub id and its local copy are one model, and a preset gives way to the weights."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

import mm
from mm.cli import main
from mm.config.sources import merge_sources, presets
from tests.support import families

ID = "authors/Tiny-Diffusers"
MODELS = [*dict.fromkeys(case.model for case in families.CASES), "ltx-0.9.5", "sd-ddim-v"]


def chosen(config):
    return [(e.name, e.noise) for e in config.spec.predictor.experts() if e.chosen]


@pytest.mark.parametrize("model", MODELS)
def test_a_hub_id_resolves_as_its_folder_does_with_or_without_model_ids(saved, hub, model):
    folder = saved(model)
    local = mm.load_config(f"from_pretrained={folder}")
    ids = [f"{key}.model_id={part.model_id}" for key, part in local.spec.parts.items()]
    expected = json.loads(json.dumps(local.as_tree()).replace(str(folder), hub(ID, folder)))
    for stated in ([], ids):
        assert mm.load_config(f"from_pretrained={ID}", stated).as_tree() == expected


@pytest.mark.parametrize("by", ["cache", "server", "folder"])
@pytest.mark.parametrize("preset", ["wan2.1-t2v-14b", "wan2.2-t2v-a14b"])
def test_only_a_preset_for_two_experts_follows_those_of_other_weights(saved, request, preset, by):
    folder = source = saved("a14b")
    sizes = families.tiny_preset(preset, folder)
    if by == "cache":
        source = request.getfixturevalue("hub")(ID, folder)
    elif by == "server":
        request.getfixturevalue("server").repos[source := ID] = folder
    if preset.startswith("wan2.1"):
        with pytest.raises(mm.UserError, match="another model.*set predictor.boundary_ratio=0.8"):
            mm.load_config(preset, sizes, f"from_pretrained={source}")
        sizes.append("predictor.boundary_ratio=0.8")
    config = mm.load_config(preset, sizes, f"from_pretrained={source}")
    assert chosen(config) == [("high", (0.8, 1)), ("low", (0, 0.8))]


def test_the_text_to_video_preset_refuses_the_image_to_video_experts(saved, tmp_path):
    folder = families.edited(saved("a14b"), tmp_path / "base", boundary_ratio=0.9)
    with pytest.raises(mm.UserError, match="boundary_ratio=0.9, and the preset 0.875"):
        mm.load_config("wan2.2-t2v-a14b", families.tiny_preset("wan2.2-t2v-a14b", folder))


@pytest.mark.parametrize("preset", ["ltx-video", "ltx-video-0.9.5"])
@pytest.mark.parametrize(
    ("model", "stride"), [("ltx", None), ("ltx-0.9.1", None), ("ltx-0.9.5", 4)]
)
def test_a_preset_follows_the_version_of_ltx_weights(saved, preset, model, stride):
    config = mm.load_config(preset, f"from_pretrained={saved(model)}", "text_encoder.width=16")
    assert (config.predictor.causal_stride, config.diffusion.linear_quadratic) == (
        stride,
        bool(stride),
    )


def test_a_preset_for_two_experts_refuses_weights_with_one(saved, hub):
    sizes = families.tiny_preset("wan2.2-t2v-a14b", saved("wan"))
    with pytest.raises(mm.UserError, match="boundary_ratio=0.875 needs two experts"):
        mm.load_config("wan2.2-t2v-a14b", sizes, f"from_pretrained={hub(ID, saved('wan'))}")


def test_a_preset_asks_the_hub_nothing(server, caplog):
    assert len(chosen(mm.load_config("wan2.2-t2v-a14b"))) == 2
    assert server.requests == [] == caplog.messages


def test_experts_that_the_hub_reveals_only_with_the_weights_stop_the_run(saved, hub, caplog):
    config = mm.load_config("wan2.1-t2v-14b", f"from_pretrained={ID}")
    assert ["Going by the config alone" in message for message in caplog.messages] == [True]
    hub(ID, saved("a14b"))
    with pytest.raises(mm.UserError, match="has two experts"):
        config.predictor.fetch("predictor")


def test_one_expert_takes_all_noise_only_if_the_user_says_so(saved, caplog):
    pipeline, alone = f"from_pretrained={saved('a14b')}", "predictor.boundary_ratio=null"
    low = f"predictor.from_pretrained={saved('a14b')}/transformer_2"
    with pytest.raises(mm.UserError, match=f"used alone for all noise.*{alone}"):
        mm.load_config(pipeline, low)
    for words in ([], [low]):
        assert chosen(mm.load_config(pipeline, alone, words)) == [("", (0, 1))]
    assert "boundary_ratio=None overrules" in caplog.text


@pytest.mark.parametrize(("key", "model_id"), [("ae", "cogvideox_vae"), ("text_encoder", "t5")])
def test_pretrained_weights_refuse_another_familys_part_that_fits(saved, wan, key, model_id):
    words = [f"from_pretrained={wan}", f"{key}.from_pretrained={saved('cogvideox-2b')}"]
    with pytest.raises(mm.UserError, match=f"were trained with .* {key}.model_id={model_id}"):
        mm.load_config(words)
    for settled in (f"{key}.model_id={model_id}", "predictor.from_pretrained=null"):
        assert model_id in [p.model_id for p in mm.load_config(words, settled).spec.parts.values()]
    mm.load_config(words[0], f"{key}.from_pretrained={saved('a14b')}")


@pytest.mark.parametrize(
    ("span", "names"),
    [
        ("[0.7996,1]", ["high"]),
        ("[0.9,0.95]", ["high"]),
        ("[0,0.8004]", ["low"]),
        ("[0.1,0.5]", ["low"]),
        ("[0.78,1]", ["high", "low"]),
    ],
)
def test_a_noise_range_within_one_expert_means_that_expert(saved, span, names):
    config = mm.load_config(f"from_pretrained={saved('a14b')}", f"diffusion.noise_range={span}")
    assert [name for name, _ in chosen(config)] == names


def test_a_noise_range_of_the_other_expert_is_refused(saved):
    settings = ["diffusion.noise_range=[0.7996,1]", "predictor.expert=low"]
    with pytest.raises(mm.UserError, match="high-noise expert's, but predictor.expert=low"):
        mm.load_config(f"from_pretrained={saved('a14b')}", settings)


@pytest.mark.parametrize(
    ("held", "message"),
    [
        ("gated", "is gated. Accept its terms .*hf auth login"),
        (None, "no such repository, or a private one"),
        ("part", "has no model_index.json, so it is not a diffusers pipeline"),
    ],
)
def test_what_the_hub_refuses_gets_its_cause_and_cure(saved, server, held, message):
    server.repos[ID] = saved("wan") / "vae" if held == "part" else held
    with pytest.raises(mm.UserError, match=message) as raised:
        mm.load(ID)
    assert "Client Error" not in str(raised.value)


def test_an_offline_hub_is_named_as_the_cause(hub):
    with pytest.raises(mm.UserError, match="cache lacks .* out of reach"):
        mm.load(ID)
    with pytest.raises(mm.UserError, match="Did you mean wan2.1-t2v-1.3b"):
        mm.load("wan2.1-t2v-1.3")


@pytest.mark.parametrize("scratch", [False, True])
def test_a_run_from_random_weights_says_so_once(job, caplog, scratch):
    for steps in (1, 2):
        mm.train(job, ["predictor.from_pretrained=null"] * scratch, f"train.steps={steps}")
    assert caplog.text.count("starts from random weights") == scratch


@pytest.mark.parametrize("command", ["train", "encode", "sample"])
def test_an_old_transformers_is_refused_for_llama_alone(
    job, saved, tmp_path, monkeypatch, capsys, command
):
    def run(model):
        rest = [*job, f"from_pretrained={model}", "train.steps=1", f"data.cache_dir={tmp_path}/c"]
        if command == "sample":
            size = ["data.frames=1", "data.height=16", "data.width=16", "--steps", "1"]
            rest = [str(model), *size, "--prompt", "a", "--output", f"{tmp_path}/a.npy"]
        return main([command, *rest])

    refused, fine = saved("hunyuan"), saved("wan")
    monkeypatch.setattr("transformers.__version__", "5.21.3")
    assert run(refused) == 2
    assert "5.22 or newer, and this is 5.21.3" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
    assert run(fine) == 0


@given(
    st.lists(st.sampled_from(["diffusion.shift", "text_encoder.0.max_length", "task"])),
    st.booleans(),
)
def test_a_key_is_stated_however_it_is_written(keys, nested):
    def written(key):
        value = 1
        for piece in reversed(key.split(".")):
            value = [value] if piece.isdecimal() else {piece: value}
        return value if nested else f"{key}=1"

    stated = merge_sources(["ltx-video", *map(written, keys)]).stated
    assert stated == {key.replace(".0.", ".") for key in keys}


def test_a_copy_of_a_preset_is_the_users_own(tmp_path):
    assert merge_sources([presets()["ltx-video"]]).stated == set()
    assert "data.fps" in merge_sources([shutil.copy(presets()["ltx-video"], tmp_path)]).stated
