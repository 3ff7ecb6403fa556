"""Parts given as single files: the folder's frames, what is recognised, and what is refused."""

import copy
import functools
import json
import shutil

import diffusers
import gguf
import numpy as np
import pytest
import torch
import transformers
from diffusers.loaders import single_file_utils as converters
from hypothesis import given
from hypothesis import strategies as st

import mm
from mm.cli import main
from mm.nn.quantized import quantized_layers
from mm.weights.part import load_frozen
from mm.weights.shards import Shard
from mm.weights.stored import StoredFile
from tests.support import families, runs
from tests.support import single_files as files
from tests.support.single_files import (
    assert_same_tensors,
    outline,
    predictor_from,
    tensors_of,
    with_spiece,
    write_form,
)

PROMPT = "a cat runs far"
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def frames(folder, scratch, *overrides):
    task = "i2v" if "ImageTo" in (folder / "model_index.json").read_text() else "t2v"
    still = ("--frames", 1) * (folder / "unet").is_dir()
    return families.our_frames(folder, task, scratch, PROMPT, *still, *overrides).astype(float)


@pytest.fixture(autouse=True)
def _aligned(monkeypatch):
    """transformers leaves weights where they lie in the file, and products round by address."""
    monkeypatch.setattr(
        "mm.encoders.text.base.load_frozen", lambda *words: copy.deepcopy(load_frozen(*words))
    )


@pytest.fixture(scope="module")
def reference(saved, tmp_path_factory):
    return functools.cache(lambda name: frames(saved(name), tmp_path_factory.mktemp("frames")))


@pytest.fixture(scope="module")
def tiny(saved):
    """The tiny Wan's folder, and its transformer under the authors' names."""
    return saved("wan"), files.wan(files.state(saved("wan") / "transformer"))


MODELS = ["wan-i2v", "ti2v", "a14b", "hunyuan", "ltx", "ltx-0.9.5", "sd", "cogvideox-5b"]


@pytest.mark.parametrize("name", ["wan", *map(slow, MODELS)])
def test_single_files_of_every_part_give_the_folders_frames(saved, reference, tmp_path, name):
    overrides = files.parts(name, saved(name), tmp_path)
    weights = shutil.ignore_patterns("*.safetensors")
    bare = shutil.copytree(saved(name), tmp_path / "bare", ignore=weights)
    np.testing.assert_allclose(frames(bare, tmp_path, *overrides), reference(name), atol=1e-5)


RENAMED = {"wan": files.wan, "hunyuan": files.hunyuan, "ltx": files.ltx, "sd": files.unet}
FORMS = [
    *(("wan", form) for form in ("plain", "e5m2", "scaled", "metadata", "comfy_quant", "int8")),
    *(("wan", "Q8_0"), ("ltx", "Q4_0"), ("ltx", "BF16")),
    *((name, form) for name in ("hunyuan", "ltx", "sd") for form in ("scaled", "Q8_0")),
]


@pytest.mark.parametrize(("name", "form"), [f if f[0] == "wan" else slow(*f) for f in FORMS])
def test_a_quantised_file_gives_exactly_the_values_it_stands_for(saved, tmp_path, name, form):
    dense = RENAMED[name](files.state(saved(name) / ("unet" if name == "sd" else "transformer")))
    path = tmp_path / ("model.GGUF" if form.isupper() else "model.safetensors")
    values = write_form(path, dense, form, files.COMFY)
    config = predictor_from(saved(name), path)
    read = tensors_of(config)
    assert_same_tensors(RENAMED[name](read), values, 1e-3 * form.startswith("Q"))
    assert config.weight_count() == sum(tensor.numel() for tensor in dense.values())
    formats = config.stored_formats()
    expected = {"e5m2": "fp8_e5m2", "int8": "int8"}.get(form, form if form.isupper() else "fp8")
    assert {format.name for format in formats.values()} == {expected} - {"BF16"}
    for weight, format in formats.items():
        packed = config.file_weights().packed(weight, format)
        assert packed.shape[1] == format.row_bytes(read[weight].shape[1])
        assert torch.equal(format.unpack(packed, torch.float32), read[weight])


@pytest.mark.slow
@pytest.mark.parametrize("name", RENAMED)
def test_quantised_files_give_the_frames_within_rounding(saved, reference, tmp_path, name):
    dense = RENAMED[name](files.state(saved(name) / ("unet" if name == "sd" else "transformer")))
    for form, file, bound in (("scaled", "a.safetensors", 0.02), ("Q8_0", "a.gguf", 0.005)):
        write_form(tmp_path / file, dense, form)
        found = frames(saved(name), tmp_path, f"predictor.from_pretrained={tmp_path / file}")
        assert 0 < np.abs(found - reference(name)).mean() < bound


def test_a_rank_reads_its_own_rows_and_columns_of_a_fused_matrix(saved, tmp_path, monkeypatch):
    monkeypatch.setattr("mm.weights.single_file._READ_AT_ONCE", 50)
    dense = files.hunyuan(files.state(saved("hunyuan") / "transformer"))
    write_form(path := tmp_path / "model.safetensors", dense, "int8")
    config = predictor_from(saved("hunyuan"), path)
    for name in ("transformer_blocks.0.attn.to_k.weight", "norm_out.linear.weight"):
        whole = tensors_of(config)[name]
        config.file_weights().read({name: Shard(piece := torch.empty(9, 5), whole.shape, (7, 3))})
        assert torch.equal(piece, whole[7:16, 3:8])


def test_k_quants_are_decoded_as_gguf_decodes_them(tmp_path):
    kind, writer = gguf.GGMLQuantizationType.Q4_K, gguf.GGUFWriter(tmp_path / "k.gguf", "any")
    data = np.random.default_rng(0).integers(0, 40, (3, 2 * 144), np.uint8)
    writer.add_tensor("layer.weight", data, raw_dtype=kind)
    writer.add_tensor("other.weight", data[:, :66], raw_dtype=gguf.GGMLQuantizationType.IQ2_XXS)
    files.finish_gguf(writer)
    file = StoredFile([tmp_path / "k.gguf"])
    found = file.tensor("layer.weight").dense(range(1, 3))
    np.testing.assert_allclose(found, gguf.dequantize(data, kind)[1:], rtol=5e-3, atol=5e-3)
    with pytest.raises(mm.UserError, match="quantised as IQ2_XXS"):
        file.tensor("other.weight")


def text_encoder(folder, *overrides):
    config = mm.load_config(f"from_pretrained={folder}", *overrides).text_encoder[0]
    return config, config.build(torch.float32)


@pytest.mark.parametrize(
    ("name", "rename", "form"),
    [
        ("wan", files.umt5_for_wan, "F32"),
        ("wan", files.t5_for_llama_cpp, "Q8_0"),
        ("wan", dict, "scaled"),
        slow("ltx", files.t5_for_llama_cpp, "Q8_0"),
        slow("hunyuan", files.llama_for_llama_cpp, "F32"),
        slow("hunyuan", files.llama_for_llama_cpp, "Q8_0"),
    ],
)
def test_text_encoders_in_other_forms_give_the_same_states(saved, tmp_path, name, rename, form):
    path = tmp_path / ("text.gguf" if form.isupper() else "text.safetensors")
    write_form(path, rename(files.state(saved(name) / "text_encoder")), form)
    config, encoder = text_encoder(saved(name), f"text_encoder.0.from_pretrained={path}")
    expected = text_encoder(saved(name))[1].encode(PROMPT)
    error = (encoder.encode(PROMPT) - expected).norm() / expected.norm()
    assert error < {"F32": 1e-6, "Q8_0": 0.02, "scaled": 0.08}[form]
    held = sum(weight.nbytes for weight in encoder.parameters())
    assert config.weight_bytes(torch.float32) == held
    assert bool(quantized_layers(encoder)) == (form != "F32" and name != "hunyuan")


@pytest.mark.parametrize(("format", "bound"), [("int8", 0.02), ("fp8", 0.08), ("nf4", 0.3)])
@pytest.mark.parametrize("name", ["wan", slow("hunyuan"), slow("sd")])
def test_a_folders_text_encoder_is_quantised_as_it_loads(saved, name, format, bound):
    config, encoder = text_encoder(saved(name), f"text_encoder.quantize={format}")
    expected = text_encoder(saved(name))[1].encode(PROMPT)
    assert 0 < (encoder.encode(PROMPT) - expected).norm() / expected.norm() < bound
    linear = [layer for layer in encoder.modules() if isinstance(layer, torch.nn.Linear)]
    assert {layer.format.name for layer in linear} == {format}
    assert config.weight_bytes(torch.float32) == sum(w.nbytes for w in encoder.parameters())


def test_a_umt5_of_one_layer_is_quantised_and_a_missing_tensor_is_named(tiny, tmp_path):
    folder = shutil.copytree(tiny[0], tmp_path / "model")
    model = transformers.UMT5EncoderModel.from_pretrained(folder / "text_encoder", num_layers=1)
    model.save_pretrained(folder / "text_encoder")
    expected = text_encoder(folder)[1].encode(PROMPT)
    found = text_encoder(folder, "text_encoder.quantize=int8")[1].encode(PROMPT)
    assert 0 < (found - expected).norm() / expected.norm() < 0.02
    shutil.copy(tiny[0] / "text_encoder/config.json", folder / "text_encoder")
    with pytest.raises(mm.UserError, match="lacks .*block.1.layer.0.SelfAttention.relative"):
        text_encoder(folder, "text_encoder.quantize=int8")


def test_a_preset_samples_offline_from_files_and_the_tokenizer_inside(tiny, hub, tmp_path):
    folder, preset = tiny[0], "wan2.1-t2v-1.3b"
    overrides = files.parts("wan", folder, tmp_path)
    pieces = with_spiece(folder, tmp_path / "text_encoder.safetensors")
    overrides += families.tiny_preset(preset, folder)[1:]
    overrides += [f"ae.config={folder}/vae", f"text_encoder.config={folder}/text_encoder"]
    encoder = mm.load_config(preset, *overrides).text_encoder[0]
    assert encoder.load_tokenizer()(PROMPT).input_ids == [*pieces.encode(PROMPT), 1]
    found = families.our_frames(preset, "t2v", tmp_path, PROMPT, *overrides)
    usual = [
        *families.tiny_preset(preset, folder),
        f"text_encoder.tokenizer={encoder.tokenizer_folder()}",
    ]
    expected = families.our_frames(preset, "t2v", tmp_path, PROMPT, *usual)
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_hub_file_is_downloaded_alone_and_only_when_needed(tiny, server, tmp_path):
    files.save(tmp_path / "repo/split/wan.safetensors", tiny[1])
    files.save(tmp_path / "repo/split/other.safetensors", tiny[1])
    server.repos["owner/repack"] = tmp_path / "repo"
    config = predictor_from(tiny[0], "owner/repack/split/wan.safetensors")
    assert not (config.stored_formats() or config.is_cached() or server.downloads)
    local = predictor_from(tiny[0], tmp_path / "repo/split/wan.safetensors")
    assert config.weights_digest() == local.weights_digest()
    assert server.downloads == ["split/wan.safetensors"]
    assert_same_tensors(files.wan(tensors_of(config)), tiny[1])


def authors_folder(folder, transformer):
    tensors = files.wan(files.state(transformer))
    homes = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
    for home in set(homes.values()):
        files.save(folder / home, {name: t for name, t in tensors.items() if homes[name] == home})
    index = folder / "diffusion_pytorch_model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": homes}))
    (folder / "config.json").write_text(json.dumps({"_class_name": "WanModel", "num_heads": 4}))


@pytest.mark.slow
def test_the_authors_folder_of_two_experts_gives_the_frames(saved, reference, server, tmp_path):
    folder, root = saved("a14b"), tmp_path / "authors"
    authors_folder(root / "high_noise_model", folder / "transformer")
    authors_folder(root / "low_noise_model", folder / "transformer_2")
    server.repos["authors/a14b"] = root
    pair = [f"predictor.from_pretrained={root}/high_noise_model"]
    pair += [f"predictor.low_noise_from_pretrained={root}/low_noise_model"]
    for given_as in (
        [f"predictor.from_pretrained={root}"],
        pair,
        ["predictor.from_pretrained=authors/a14b"],
    ):
        np.testing.assert_array_equal(frames(folder, tmp_path, *given_as), reference("a14b"))
    with pytest.raises(mm.UserError, match="two experts need an A14B preset"):
        predictor_from(saved("wan"), root)


@pytest.mark.parametrize("expert", [slow("high"), "low"])
def test_one_expert_trains_from_its_one_file(job, saved, tmp_path, capsys, expert):
    folder, run = saved("a14b"), tmp_path / "run"
    high, _, low, _ = files.parts("a14b", folder, tmp_path)
    job += [f"from_pretrained={folder}", f"predictor.expert={expert}", "lora.rank=2"]
    job += ["train.steps=2"]
    own = f"predictor.from_pretrained={(high if expert == 'high' else low).partition('=')[2]}"
    mm.train(job, own, "train.steps=1")
    mm.train(run / "config.json", "train.steps=2")
    mm.train(job, f"train.output_dir={tmp_path}/folder")
    runs.assert_same_curve(run, tmp_path / "folder")
    command = ["sample", str(run), "--prompt", PROMPT, "--output", f"{tmp_path}/a.npy"]
    assert main([*command, "train.device=cpu"]) == 2
    assert "predictor.low_noise_from_pretrained" in capsys.readouterr().err
    found = families.our_frames(run, "t2v", tmp_path, PROMPT, high, low)
    expected = families.our_frames(tmp_path / "folder", "t2v", tmp_path, PROMPT)
    np.testing.assert_allclose(found, expected, atol=1e-4)
    for more, message in (
        ("predictor.expert=both", "one expert of two"),
        ("preview.every=1", "Previews need both"),
    ):
        with pytest.raises(mm.UserError, match=message):
            mm.load_config(job, own, more)


@pytest.mark.slow
def test_resuming_and_the_store_notice_another_file(job, tiny, tmp_path):
    job += [f"from_pretrained={tiny[0]}", *files.parts("wan", tiny[0], tmp_path), "lora.rank=2"]
    job += [f"data.cache_dir={tmp_path}/store"]
    assert main(["encode", *job]) == 0
    job += ["load_video_features=true", "load_text_features=true"]
    mm.train(job, "train.steps=1")
    mm.train(job, "train.steps=2")
    for part in ("predictor", "ae", "text_encoder"):
        path = tmp_path / f"{part}.safetensors"
        runs.flip_a_bit(path, -4)
        with pytest.raises(mm.UserError, match=f"changed for {part}|mm encode"):
            mm.train(job, "train.steps=3")
        if part != "predictor":
            with pytest.raises(mm.UserError, match="mm encode"):
                mm.train(job, f"train.output_dir={tmp_path}/other")
        runs.flip_a_bit(path, -4)


def recognised(tmp_path, key, tensors, *more, metadata=None):
    """With no preset, beside parts that are only named."""
    path = files.hollow(tmp_path / f"{key}.safetensors", tensors, metadata)
    others = [
        f"{k}.model_id={v}" for k, v in (("ae", "wan_vae"), ("text_encoder", "t5")) if k != key
    ]
    if key == "predictor":
        others.append("diffusion.from_pretrained=null")
    return getattr(mm.load_config(f"{key}.from_pretrained={path}", *others, *more), key)


def test_a_wan_of_a_published_size_is_recognised_and_the_rest_is_asked_for(tiny, tmp_path):
    def wan(**settings):
        return files.wan(outline("WanTransformer3DModel", num_layers=2, **settings))

    small = recognised(tmp_path, "predictor", wan(num_attention_heads=12, ffn_dim=8960))
    assert (small.model_id, *small.dimensions) == ("wan", 2, 12, 1536, 8960)
    sizes = {"num_attention_heads": 24, "in_channels": 48, "out_channels": 48}
    assert recognised(tmp_path, "predictor", wan(**sizes), "ae.latent_channels=48").expand_timesteps
    with pytest.raises(mm.UserError, match="Wan 2.1 or an expert.*predictor.boundary_ratio"):
        recognised(tmp_path, "predictor", wan())
    assert (
        len(recognised(tmp_path, "predictor", wan(), "predictor.boundary_ratio=null").experts())
        == 1
    )
    with pytest.raises(mm.UserError, match="48 wide.*predictor.num_attention_heads"):
        recognised(tmp_path, "predictor", tiny[1])
    stated = ("predictor.num_attention_heads=4", "ae.latent_channels=4")
    assert recognised(tmp_path, "predictor", tiny[1], *stated).attention_head_dim == 12
    patch = {"predictor": {"patch_size": ["1", "2", "2"]}}  # YAML's numbers arrive as text.
    assert recognised(tmp_path, "predictor", tiny[1], *stated, patch).patch_size == (1, 2, 2)
    with pytest.raises(mm.UserError, match="predictor.attention_head_dim=128, but|do not make"):
        mm.load_config(
            "wan2.1-t2v-14b", f"predictor.from_pretrained={tmp_path}/predictor.safetensors"
        )


def test_ltx_tells_its_version_in_its_metadata_or_is_asked(tmp_path):
    tensors = files.ltx(outline("LTXVideoTransformer3DModel", num_layers=1))
    read = functools.partial(recognised, tmp_path, "predictor", tensors, "ae.model_id=ltx_vae")
    with pytest.raises(mm.UserError, match="its version.*predictor.causal_stride"):
        read()
    for settings, stride in (({"causal_temporal_positioning": True}, 8), ({}, None)):
        metadata = {"config": json.dumps({"transformer": settings})}
        assert read(metadata=metadata).causal_stride == stride


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "part", "rename", "converter"),
    [
        ("wan-i2v", "transformer", files.wan, "convert_wan_transformer_to_diffusers"),
        ("ltx", "transformer", files.ltx, "convert_ltx_transformer_checkpoint_to_diffusers"),
        ("sd", "unet", files.unet, "convert_ldm_unet_checkpoint"),
        ("sd", "vae", files.ldm_vae, "convert_ldm_vae_checkpoint"),
    ],
)
def test_diffusers_converts_the_test_files_back(saved, name, part, rename, converter):
    tensors = files.state(saved(name) / part)
    config = json.loads((saved(name) / part / "config.json").read_text())
    stored = files.prefixed(files.COMFY * (part != "vae"), rename(tensors))
    assert_same_tensors(getattr(converters, converter)(stored, config=config), tensors)


@pytest.mark.slow
def test_diffusers_converts_hunyuan_back_at_its_real_width(tmp_path):
    depths = dict.fromkeys(("num_layers", "num_single_layers", "num_refiner_layers"), 1)
    tensors = outline("HunyuanVideoTransformer3DModel", **depths)
    back = converters.convert_hunyuan_video_transformer_to_diffusers(files.hunyuan(tensors))
    assert {k: v.shape for k, v in back.items()} == {k: v.shape for k, v in tensors.items()}
    parts = ("ae.model_id=hunyuan_vae", "text_encoder.1.model_id=clip")
    for stored in (files.hunyuan(tensors), files.hunyuan_as_comfyui_saves_it(tensors, "weight")):
        with pytest.raises(mm.UserError, match="image-to-video.*model_id=hunyuan_video"):
            recognised(tmp_path, "predictor", stored, *parts)
        found = recognised(
            tmp_path, "predictor", stored, *parts, "predictor.model_id=hunyuan_video"
        )
        assert found.dimensions == (2, 24, 3072, 12288)


LTX_0_9_5 = {
    "block_out_channels": [128, 256, 512, 1024, 2048],
    "layers_per_block": [4, 6, 6, 2, 2],
    "down_block_types": ["LTXVideo095DownBlock3D"] * 4,
    "downsample_type": ["spatial", "temporal", "spatiotemporal", "spatiotemporal"],
    "spatio_temporal_scaling": [True] * 4,
    "decoder_block_out_channels": [256, 512, 1024],
    "decoder_layers_per_block": [5] * 4,
    "decoder_spatio_temporal_scaling": [True] * 3,
    "upsample_factor": [2] * 3,
    "timestep_conditioning": True,
}
WAN_2_2 = {"z_dim": 48, "base_dim": 160, "decoder_base_dim": 256, "is_residual": True}
WAN_2_2 |= {"patch_size": 2, "in_channels": 12, "out_channels": 12}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "rename", "expected"),
    [
        ("Wan", {}, files.wan_vae, ("wan_vae", 16, 4, 8)),
        ("Wan", WAN_2_2, files.wan_vae, ("wan_vae", 48, 4, 16)),
        ("HunyuanVideo", {}, files.ldm_vae, ("hunyuan_vae", 16, 4, 8)),
        ("LTXVideo", {}, files.ltx_vae, ("ltx_vae", 128, 8, 32)),
        ("LTXVideo", LTX_0_9_5, files.ltx_vae, ("ltx_vae", 128, 8, 32)),
    ],
)
def test_published_autoencoders_are_recognised(tmp_path, kind, settings, rename, expected):
    tensors = outline(f"AutoencoderKL{kind}", **settings)
    ae = recognised(tmp_path, "ae", rename(tensors))
    assert (ae.model_id, ae.latent_channels, ae.temporal_factor, ae.spatial_factor) == expected
    if kind == "LTXVideo":
        stored = files.prefixed("vae.", rename(tensors))
        back = converters.convert_ltx_vae_checkpoint_to_diffusers(stored)
    elif kind == "Wan" and not settings:
        back, usual = (
            converters.convert_wan_vae_to_diffusers(rename(tensors)),
            diffusers.AutoencoderKLWan,
        )
        with torch.device("meta"):
            assert ae.statistics(ae.empty()) == ae.statistics(usual())
    else:
        return
    assert all(back[name] is tensor for name, tensor in tensors.items())


@pytest.mark.slow
def test_a_real_umt5_is_told_from_a_t5_and_needs_a_tokenizer(tmp_path):
    sizes = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 24}
    for kind, words in (("T5", 32128), ("UMT5", 256384)):
        config = getattr(transformers, f"{kind}Config")(
            vocab_size=words, feed_forward_proj="gated-gelu", **sizes
        )
        with torch.device("meta"):
            tensors = getattr(transformers, f"{kind}EncoderModel")(config).state_dict()
        with pytest.raises(mm.UserError, match="no tokenizer. Set text_encoder.tokenizer"):
            recognised(tmp_path, "text_encoder", tensors)
        (found,) = recognised(tmp_path, "text_encoder", tensors, "text_encoder.tokenizer=a/b")
        assert (found.model_id, found.width) == (kind.lower(), 4096)


def _declaring(**stated):
    layer = {"blocks.0.ffn.0.comfy_quant": files.as_bytes(json.dumps(stated).encode())}
    return lambda path, tensors: files.save(path, tensors | layer)


def _with(name, tensor):
    return lambda path, tensors: files.save(path, tensors | {name: tensor})


def _cut(path, tensors):
    path.write_bytes(files.save(path, tensors).read_bytes()[:-100])


def _listed_as_mxfp8(path, tensors):
    layers = json.dumps({"layers": {"blocks.1.ffn.0": {"format": "mxfp8"}}})
    files.save(path, files.prefixed(files.COMFY, tensors), {"_quantization_metadata": layers})


FFN = "blocks.0.ffn.0"
REFUSED = {
    "is a pickle": lambda path, tensors: torch.save(tensors, path),
    "a pickle": lambda path, t: torch.save(t, path, _use_new_zipfile_serialization=False),
    "Git LFS pointer": lambda path, _: path.write_text("version https://git-lfs.github.com/spec"),
    "a web page": lambda path, _: path.write_text("\n<!DOCTYPE html><html>"),
    "is cut off.*It has": _cut,
    "is cut off": lambda path, _: path.touch(),
    "does not exist": lambda path, _: None,
    "is a LoRA": lambda path, _: files.save(path, {f"{FFN}.lora_down.weight": torch.ones(2, 2)}),
    "no model that mm knows": lambda path, _: files.save(path, {"weight": torch.ones(2, 2)}),
    "quantised as nvfp4": _declaring(format="nvfp4"),
    "quantised as mxfp8": _listed_as_mxfp8,
    "int8_tensorwise with convrot": _declaring(format="int8_tensorwise", convrot=True),
    "unnamed int8": _with(f"{FFN}.weight", torch.ones(64, 48, dtype=torch.int8)),
    r"scales \[2, 2\]": _with(f"{FFN}.weight_scale", torch.ones(2, 2)),
    "bitsandbytes": _with(f"{FFN}.weight.quant_state.bitsandbytes__nf4", torch.ones(2)),
    "this model lacks: vace_blocks": _with("vace_blocks.0.ffn.0.weight", torch.ones(2)),
    r"has the shape \[2, 2\]": _with(f"{FFN}.weight", torch.ones(2, 2)),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_file_that_cannot_be_the_model_says_what_it_is(tiny, tmp_path, message):
    REFUSED[message](path := tmp_path / "model.SafeTensors", tiny[1])
    with pytest.raises(mm.UserError, match=f"model.SafeTensors.*{message}"):
        predictor_from(tiny[0], path)


def test_a_file_in_the_wrong_place_says_where_it_goes(tiny, tmp_path, capsys):
    files.parts("wan", tiny[0], tmp_path)
    with pytest.raises(mm.UserError, match=r"holds wan_vae \(for ae\), and wan is needed"):
        predictor_from(tiny[0], tmp_path / "ae.safetensors")
    with pytest.raises(mm.UserError, match="Set ae.config"):
        mm.load_config(f"ae.from_pretrained={tmp_path}/ae.safetensors")
    with pytest.raises(mm.UserError, match="is a pickle"):
        predictor_from(tiny[0], "owner/repo/model.pth")
    path = str(tmp_path / "predictor.safetensors")
    for command in (["sample", path, "--prompt", "a", "--output", f"{path}.npy"], ["train", path]):
        assert main(command) == 2
        assert f"predictor.from_pretrained={path}" in capsys.readouterr().err
    expert = files.save(tmp_path / "wan_Low_Noise.safetensors", tiny[1])
    with pytest.raises(mm.UserError, match="low-noise expert of two.*boundary_ratio=null"):
        predictor_from(tiny[0], expert)
    predictor_from(tiny[0], expert, "predictor.boundary_ratio=null")


@pytest.mark.parametrize("name", ["wan2.2_{}_noise_fp8", "A14B-{}Noise", "Wan2_2-A14B_{}_fp8"])
def test_swapped_experts_are_refused(saved, tiny, tmp_path, name):
    def load(first, second):
        low = f"predictor.low_noise_from_pretrained={second}"
        return predictor_from(saved("a14b"), first, low)

    high, low = (
        files.save(tmp_path / f"{name.format(word)}.safetensors", tiny[1])
        for word in ("HIGH", "low")
    )
    load(high, low)
    with pytest.raises(mm.UserError, match="low-noise expert, and is given as the high-noise"):
        load(low, high)


def test_a_file_without_its_preset_is_asked_for_its_schedule(tmp_path):
    tensors = files.ltx(outline("LTXVideoTransformer3DModel", num_layers=1))
    path = files.hollow(tmp_path / "ltx.safetensors", tensors)
    words = ["predictor.causal_stride=null", "ae.model_id=ltx_vae", "text_encoder.model_id=t5"]
    with pytest.raises(mm.UserError, match="its preset, or set diffusion.from_pretrained"):
        mm.load_config(f"predictor.from_pretrained={path}", words)


@pytest.mark.parametrize(
    ("key", "family", "held", "needed"),
    [
        ("text_encoder", "ltx", "t5", "umt5"),
        slow("ae", "hunyuan", "hunyuan_vae", "wan_vae"),
        slow("predictor", "ltx", "ltx_video", "wan"),
    ],
)
def test_a_pipeline_refuses_another_models_file(saved, tmp_path, key, family, held, needed):
    parts = files.parts(family, saved(family), tmp_path)
    words = [f"from_pretrained={saved('wan')}", *(word for word in parts if word.startswith(key))]
    with pytest.raises(mm.UserError, match=rf"{held} \(for {key}\).*, and {needed} is needed"):
        mm.load_config(*words)
    if key == "text_encoder":
        words += ["text_encoder.model_id=t5", f"text_encoder.config={saved('ltx')}/text_encoder"]
        with pytest.raises(mm.UserError, match="Set text_encoder.tokenizer"):
            mm.load_config(*words)
        config = mm.load_config(*words, f"text_encoder.tokenizer={saved('ltx')}/tokenizer")
        assert config.text_encoder[0].model_id == "t5"


@pytest.fixture(scope="module")
def small_files(tmp_path_factory):
    folder, tensors = tmp_path_factory.mktemp("small"), {"a.weight": torch.ones(2, 48)}
    write_form(folder / "a.gguf", tensors, "Q8_0")
    write_form(folder / "a.safetensors", tensors, "metadata")
    return folder / "damaged", [path.read_bytes() for path in sorted(folder.iterdir())]


@given(
    st.integers(0, 1), st.floats(0, 1), st.lists(st.tuples(st.floats(0, 1), st.integers(0, 255)))
)
def test_a_cut_or_damaged_file_is_refused_or_read_but_never_a_crash(
    small_files, which, cut, damage
):
    path, data = small_files[0], bytearray(small_files[1][which])
    path.write_bytes(data[: int(cut * (len(data) - 32))])  # GGUF pads its end
    with pytest.raises(mm.UserError, match="is cut off"):
        StoredFile([path])
    for place, byte in damage[:3]:
        data[int(place * (len(data) - 1))] = byte
    path.write_bytes(data)
    try:
        file = StoredFile([path])
        for tensor in map(file.tensor, file.names):
            tensor.dense(range((*tensor.entry.shape, 1)[0]))
    except mm.UserError as error:
        assert str(path) in str(error)
