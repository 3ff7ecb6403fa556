"""Headers are read as the formats' own libraries read them, and damaged files are refused."""

import json
import shutil
import struct

import gguf
import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import mm
from mm.common.errors import UserError
from mm.weights.headers import read_header
from mm.weights.quantization import format_named
from mm.weights.stored import StoredFile
from tests.support import single_files as files

KINDS, VALUES = gguf.GGMLQuantizationType, gguf.GGUFValueType
BLOCK_KINDS = ["Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "IQ4_NL", "IQ4_XS"]
BLOCK_KINDS += [f"Q{bits}_K" for bits in range(2, 7)]
FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]
NAMES = st.text("abc._é", min_size=1, max_size=8)
JSON = st.recursive(
    st.none() | st.integers(-2, 40) | st.floats() | st.sampled_from(["F32", "float8_e4m3fn", ""]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["a", "format", "params", "layers"]), inner)
    ),
    max_leaves=6,
)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("weights") / "model.safetensors"


def text(word):
    return struct.pack("<Q", len(word)) + word.encode()


def listed(kind, code, *values):
    return struct.pack(f"<IIQ{len(values)}{code}", VALUES.ARRAY, kind, len(values), *values)


def write_gguf(path, tensors=(("a", 0),), fields=(), counts=None):
    """Each tensor has 2 by 8 floats, at the given offset. The file ends in a long hole."""
    data = b"GGUF" + struct.pack("<IQQ", 3, *(counts or (len(tensors), len(fields))))
    for name, value in fields:
        data += text(name) + value
    for name, offset in tensors:
        data += text(name) + struct.pack("<IQQIQ", 2, 8, 2, KINDS.F32, offset)
    with path.open("wb") as file:
        file.write(data)
        file.truncate(1 << 26)
    return path


def read_all(path):
    file = StoredFile([path])
    tensors = map(file.tensor, file.names)
    return {t.name: t.dense(range((*t.entry.shape, 1)[0])) for t in tensors}


@given(
    st.dictionaries(NAMES, st.tuples(st.sampled_from(["F16", *BLOCK_KINDS]), st.integers(1, 3))),
    st.lists(NAMES, min_size=1),
    st.sampled_from([8, 32, 64]),
)
def test_gguf_headers_are_read_as_gguf_reads_them(path, tensors, words, alignment):
    writer = gguf.GGUFWriter(path, "any")
    writer.add_custom_alignment(alignment)
    writer.add_token_list(words)
    writer.add_token_scores([0.5] * len(words))
    for name, (kind, rows) in (tensors | {"last": ("F16", 1)}).items():
        data = np.zeros((rows, gguf.GGML_QUANT_SIZES[KINDS[kind]][1]), np.uint8)
        writer.add_tensor(name, data, raw_dtype=KINDS[kind])
    files.finish_gguf(writer)
    assert {name: entry[1:] for name, entry in read_header(path).entries.items()} == {
        t.name: (t.data_offset, t.n_bytes, t.tensor_type.name, tuple(t.shape[::-1]))
        for t in gguf.GGUFReader(path).tensors
    }


@given(st.lists(st.integers(0, 16).map(lambda step: 16 * step), min_size=1, max_size=3))
def test_gguf_tensors_load_only_if_they_are_aligned_and_share_no_byte(path, offsets):
    write_gguf(path, [(str(number), offset) for number, offset in enumerate(offsets)])
    used = [byte for offset in offsets for byte in range(offset, offset + 64)]
    if len(set(used)) == len(used) and not any(offset % 32 for offset in offsets):
        assert len(read_all(path)) == len(offsets)
    else:
        with pytest.raises(UserError, match="overlap|multiple of 32"):
            read_all(path)


SHAPE = "comfy.gguf.orig_shape.a"
WORDS = struct.pack("<IIQ", VALUES.ARRAY, VALUES.STRING, 5_000_000)
DAMAGED = {
    r"shape \[4.0, 4.0\]": {"fields": [(SHAPE, listed(VALUES.FLOAT32, "f", 4, 4))]},
    r"shape \[-4, -4\]": {"fields": [(SHAPE, listed(VALUES.INT32, "i", -4, -4))]},
    "alignment is 32.0": {
        "fields": [("general.alignment", struct.pack("<If", VALUES.FLOAT32, 32))]
    },
    "lists inside a list": {"fields": [("deep", listed(VALUES.ARRAY, "I", 0))]},
    "lists a twice": {"tensors": [("a", 0), ("a", 64)]},
    "over 1,000 characters": {"tensors": [("a." * 1000, 0)]},
    "claims 1,000,000 tensors": {"tensors": [], "counts": (1_000_000, 0)},
    "1,000,000 keys": {"tensors": [], "counts": (0, 1_000_000)},
    "over 2,000,000 words": {"tensors": [], "fields": [("words", WORDS)]},
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_false_gguf_header_is_refused(path, message):
    with pytest.raises(UserError, match=f"model.safetensors has a damaged header: .*{message}"):
        read_all(write_gguf(path, **DAMAGED[message]))


@given(st.sampled_from(["dtype", "shape", "data_offsets", "__metadata__", "a"]), JSON)
def test_a_safetensors_header_loads_only_if_safetensors_takes_it(path, key, value):
    entry = {"dtype": "F32", "shape": [2, 2], "data_offsets": [0, 16]}
    header = {"a": entry | {key: value}} if key in entry else {"a": entry} | {key: value}
    encoded = json.dumps(header).encode()
    path.write_bytes(data := struct.pack("<Q", len(encoded)) + encoded + bytes(16))
    try:
        ((_, expected),) = safetensors.deserialize(data)
    except safetensors.SafetensorError:
        with pytest.raises(UserError, match="damaged header|is cut off"):
            read_header(path)
    else:
        assert list(read_header(path).entries["a"].shape) == expected["shape"]


@given(JSON)
def test_any_stated_format_is_refused_or_leaves_floats_as_they_are(path, stated):
    metadata = {"_quantization_metadata": json.dumps({"layers": {"a": stated}})}
    try:
        found = read_all(files.save(path, {"a.weight": torch.ones(2, 2)}, metadata))
    except UserError as error:
        assert f"{path} is quantised as" in str(error)
    else:
        assert torch.equal(found["a.weight"], torch.ones(2, 2))


@pytest.mark.parametrize("depth", [40, 900, 100_000])
def test_deeply_nested_metadata_is_refused(path, depth):
    nested = f'{{"layers": {{"a": {{"format": {"[" * depth}{"]" * depth}}}}}}}'
    files.save(path, {"a.weight": torch.ones(2, 2)}, {"_quantization_metadata": nested})
    with pytest.raises(UserError, match="_quantization_metadata is (nested|not a JSON object)"):
        read_all(path)


def two_blocks(deviation):
    generator = torch.Generator().manual_seed(0)
    shape = (8, 32)
    return {
        f"blocks.{n}.q.weight": deviation * torch.randn(shape, generator=generator) for n in "01"
    }


@pytest.mark.parametrize("style", ["scaled", "comfy_quant", "metadata"])
def test_scaled_fp8_without_a_scale_is_refused(path, style):
    stored, metadata, _ = files.quantised(two_blocks(0.02), style)
    weights = {name: stored[name] for name in two_blocks(1)}
    small = {name: weight.to(FP8[0]) for name, weight in two_blocks(1).items()}
    unscaled = {k: v for k, v in stored.items() if not k.endswith(("_scale", ".scale_weight"))}
    one_scale = {"blocks.0.q.weight_scale": torch.tensor(0.02)}
    for arguments in ([weights], [small | one_scale], [unscaled | small, metadata]):
        with pytest.raises(UserError, match=r"lacks the scale of blocks.\d.q.weight"):
            read_all(files.save(path, *arguments))


@pytest.mark.parametrize("kind", FP8)
def test_plain_fp8_loads_with_values_as_large_as_t5s(path, kind):
    tensors = two_blocks(3) | {"shared.weight": two_blocks(25)["blocks.0.q.weight"]}
    tensors = {name: tensor.to(kind) for name, tensor in tensors.items()}
    beside = {"other.q.weight": torch.ones(2, 2).to(kind), "other.q.weight_scale": torch.ones(())}
    found = read_all(files.save(path, tensors | beside))
    assert all(torch.equal(found[name].float(), tensors[name].float()) for name in tensors)


@pytest.mark.parametrize("kind", [torch.bfloat16, *FP8])
@pytest.mark.parametrize("damaged", ["a.weight", "a.weight_scale"])
def test_weights_that_are_not_finite_name_their_file(path, kind, damaged):
    tensors = {"a.weight": torch.ones(2, 2), "a.weight_scale": torch.ones(2, 1)}
    tensors[damaged][1, 0] = -torch.nan
    files.save(path, tensors | {"a.weight": tensors["a.weight"].to(kind)})
    tensor = StoredFile([path]).tensor("a.weight")
    for read in [tensor.dense, tensor.packed] if tensor.format else [tensor.dense]:
        assert len(read(range(1))) == 1
        with pytest.raises(UserError, match="a.weight in .*model.safetensors has values that"):
            read(range(2))


@pytest.mark.filterwarnings("ignore:invalid value:RuntimeWarning")
@pytest.mark.parametrize("kind", BLOCK_KINDS)
def test_a_gguf_block_is_finite_where_gguf_decodes_it_so(kind):
    format = format_named(kind)
    blocks = np.ones((format.size, format.size), np.uint8)
    np.fill_diagonal(blocks, 0x7E)  # the upper byte of a NaN in fp16, in each place in turn
    expected = np.isfinite(gguf.dequantize(blocks, KINDS[kind])).all(1)
    found = [format.is_finite(block[None]) for block in torch.tensor(blocks).view(torch.int8)]
    assert found == expected.tolist() and not all(found)


@pytest.mark.parametrize("part", ["transformer", "text_encoder"])
def test_a_folders_weights_that_are_not_finite_name_their_place(wan, tmp_path, part):
    folder = shutil.copytree(wan, tmp_path / "model")
    tensors = load_file(file := min((folder / part).glob("*.safetensors")))
    name = max(tensors)
    tensors[name] = torch.full_like(tensors[name], torch.nan)
    files.save(file.with_suffix(".new"), tensors, {"format": "pt"}).replace(file)
    with pytest.raises(UserError, match=f"{name} in .*model.{part}.* are not finite"):
        mm.load(folder, "train.device=cpu").generate("a", frames=1, height=16, width=16, steps=1)
