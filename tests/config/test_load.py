import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import mm
from mm.config.parsing import parse_json, parse_yaml
from mm.config.sources import combine, presets


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stesp=3", "Unknown key train.stesp. Did you mean train.steps?"),
        ("lr=3", "Did you mean train.lr?"),
        ("train.frames=3", "Did you mean data.frames?"),
        ("trian.steps=3", "Did you mean train?"),
        ("train.learning_rate=3", "Did you mean train.lr?"),
        ("Train.steps=3", "Did you mean train?"),
        ("predictor.num_layer=3", "Did you mean predictor.num_layers?"),
        ("train.shift=3", "Did you mean diffusion.shift?"),
        ("predictor.model_id=wann", "Did you mean wan?"),
        ("train=3", "train is a section"),
        ("train.steps=many", "train.steps=many"),
        ("train.lr=nan", "train.lr=nan"),
        ("train.recompute=some", "'none', 'selective' or 'full'"),
        ("data.frames=80", "data.frames=80 .* Use 77 or 81"),
        ("data.height=470", "data.height=470 .* Use 464 or 480"),
        ("data.width=100000", "data.width=100000.*8192"),
        ("data.buckets=[[5,32,40]]", "data.buckets .* Use 32 or 48"),
        ("train.micro_batch_size=3", "global size of 3 or 6, or a micro size of 2"),
        ("predictor.text_dim=100", "text states are 4096 wide"),
        ("ae.model_id=pixels", "have 3 channels"),
        ("from_pretrained=/no/such/folder", "/no/such/folder is not a folder"),
        ("wan2.1-t2v-13b", "Did you mean wan2.1-t2v-1"),
    ],
)
def test_a_mistake_names_its_key_and_the_fix(override, message):
    with pytest.raises(mm.UserError, match=message):
        mm.load_config("wan2.1-t2v-1.3b", override)


@pytest.mark.parametrize("name", presets())
def test_presets_load_and_resolve_to_themselves(name):
    config = mm.load_config(name)
    assert mm.load_config(config.model_dump(mode="json")) == config


def test_a_pipeline_fills_the_four_parts(wan):
    config = mm.load_config(f"from_pretrained={wan}")
    assert (config.predictor.num_layers, config.ae.latent_channels) == (4, 4)
    assert (config.text_encoder[0].model_id, config.diffusion.shift) == ("umt5", 3.0)
    parts = {"ae": "vae", "text_encoder": "text_encoder", "predictor": "transformer"}
    apart = mm.load_config([f"{key}.from_pretrained={wan}/{name}" for key, name in parts.items()])
    assert all(getattr(apart, key) == getattr(config, key) for key in parts)


def test_settings_cannot_contradict_the_weights(wan):
    with pytest.raises(mm.UserError, match="predictor.eps=0.1, but the weights"):
        mm.load_config(f"from_pretrained={wan}", "predictor.eps=0.1")
    fresh = mm.load_config(
        f"from_pretrained={wan}", "predictor.from_pretrained=null", "predictor.num_layers=9"
    )
    assert (fresh.predictor.num_layers, fresh.predictor.ffn_dim) == (9, 64)
    assert mm.load_config(fresh).predictor.from_pretrained is None


def test_replacing_the_pipeline_of_a_resolved_config_replaces_its_parts():
    config = mm.load_config(mm.load_config("wan2.1-t2v-1.3b"), "from_pretrained=someone/other")
    parts = (config.ae, config.predictor, config.diffusion, *config.text_encoder)
    assert {part.from_pretrained for part in parts} == {"someone/other"}


def test_files_merge_left_to_right_and_overrides_come_last(tmp_path):
    (tmp_path / "a.json").write_text('{"train": {"steps": 1, "seed": 2, "lr": 3}}')
    (tmp_path / "b.yaml").write_text("train:\n  seed: 5\n  lr: 1e-4\n  output_dir: 007\n")
    train = mm.load_config("train.seed=6", tmp_path / "a.json", tmp_path / "b.yaml").train
    assert (train.steps, train.seed, train.lr) == (1, 6, 1e-4)
    assert train.output_dir.endswith("/007")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("name", ["c.JSON", "c.yml"])
def test_notepad_files_read_like_clean_ones(tmp_path, name, encoding):
    (tmp_path / name).write_bytes('{"data":\r\n {"path": "/café"}}\r\n'.encode(encoding))
    assert mm.load_config(tmp_path / name).data.path == "/café"


BOMB = "a0: &a0 [x,x]\n" + "".join(f"a{i}: &a{i} [{f'*a{i - 1},' * 9}]\n" for i in range(1, 12))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.json", '{"train": {"lr": 1, "lr": 2}}', "sets lr twice"),
        ("c.yaml", "train: {}\ntrain: {}", "sets train twice"),
        ("c.json", '{\n"train": {},\n}', "line 3"),
        ("c.json", "[1]", "should hold config keys"),
        ("c.json", '{"train": {"steps": true}}', "should be a number"),
        ("c.json", "[" * 100_000, "nested deeper"),
        ("c.yaml", "[" * 100_000, "nested deeper|nesting depth"),
        ("c.yaml", "a: " + "[" * 20 + "]" * 20, "nested deeper"),
        ("c.yaml", "a: &a [*a]", "nested deeper"),
        ("c.yaml", BOMB, "expands to more"),
        ("c.yaml", "a: !!python/object/apply:print [1]", "not allowed"),
        ("c.json", " " * (2 << 20), "limit of 1 MiB"),
    ],
    ids=lambda value: value[:24],
)
def test_bad_files_are_refused_quickly(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(mm.UserError, match=message):
        mm.load_config(tmp_path / name)


TREES = st.recursive(
    st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=4), inner, max_size=3)
    ),
    max_leaves=10,
)


@given(TREES)
def test_both_parsers_return_what_was_dumped(tree):
    assert parse_json(json.dumps(tree), "x") == tree
    assert parse_yaml(yaml.safe_dump(tree), "x") == tree


@given(
    st.sampled_from(["train.lr", "data.path", "text_encoder.0", "ae", "data.buckets"]), st.text()
)
def test_any_override_loads_or_is_refused_cleanly(key, text):
    try:
        mm.load_config("demo", f"{key}={text}")
    except mm.UserError as error:
        assert key.partition(".")[0] in str(error)


@given(st.text().filter(lambda text: text != "null" and text[:1] not in "[{"))
def test_override_text_stays_text(text):
    assert combine([f"a.b={text}"]) == {"a": {"b": text}}
