"""`sampling.loras` and `sampling.refine_loras`, before any of their tensors are read."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from torch import nn

from mm.common.errors import UserError
from mm.common.paths import is_rooted
from mm.common.runs import names_run
from mm.families.base import PredictorConfig
from mm.loading.config import Config
from mm.loading.lora import locate
from mm.weights.location import Location, open_safetensors

KEYS = ("sampling.loras", "sampling.refine_loras")
_GUESSED_RANK = 384  # of an adapter that is not a file here: that of LTX-2's distilled LoRA
# A block holds a value as it was uploaded, beside its layer, and while that one is scaled.
_BYTES_PER_VALUE = 8
_BLOCK = re.compile(r"[a-z]*_?blocks[._]\d+")
_IN_TEXT = re.compile(r"^(text_encoder|lora_te)|connector|text_embedding_projection|text_proj_in")
_DORA = re.compile(r"dora_scale|magnitude")
_NEEDS_WHOLE_MATRIX = re.compile(rf"{_DORA.pattern}|lokr_|hada_")


def split_source(text: str, key: str = "--lora") -> tuple[str, str, float]:
    """The name, the expert and the strength. The last two may come in either order."""
    text, expert = locate.split_expert(text)
    name, colon, number = text.rpartition(":")
    is_in_path = "/" in number or "\\" in number  # as after the letter of a drive
    if not colon or is_in_path or Path(text).exists():
        return text, expert, 1.0
    try:
        if math.isfinite(strength := float(number)):
            return (*((name, expert) if expert else locate.split_expert(name)), strength)
    except ValueError:
        pass
    raise UserError(
        f"{key}: {text} does not exist, and {number} is not a strength. The form is "
        "PATH[:STRENGTH][@high|@low]."
    )


def by_stage(config: Config) -> list[tuple[str, list[str]]]:
    """For each stage of sampling, the key that names its adapters, and those."""
    sampling = config.sampling
    first = (KEYS[0], list(sampling.loras))
    if not sampling.upscaler:
        return [first]
    if sampling.refine_loras is None:
        return [first, first]
    return [first, (KEYS[1], list(sampling.refine_loras))]


def is_on_hub(name: str) -> bool:
    """Whether it has the form of a hub id, or of a path in one, and is nothing here."""
    parts = name.rstrip("/").split("/")
    least = 3 if name.lower().endswith(".safetensors") else 2
    here = parts[0].startswith("~") or {"", ".", ".."} & set(parts) or Path(parts[0]).exists()
    return len(parts) >= least and not (here or is_rooted(name))


def may_change(config: Config, module: str, download: bool) -> bool:
    """Whether one of them changes that module or is a DoRA, or has no file here to tell."""
    for key, sources in by_stage(config):
        for name, expert, _ in (split_source(source, key) for source in sources):
            files = _files_here(name, expert, key, download)
            names = (stored for path in files for stored, _ in _stored_shapes(path))
            if not files or any(module in stored or _DORA.search(stored) for stored in names):
                return True
    return False


def device_bytes(config: Config) -> int:
    """The most that they take on the device during a pass. Between passes they take nothing.

    One block's part of each adapter is there at a time, with the part outside the blocks.
    """
    return max(_stage_bytes(config, key, sources) for key, sources in by_stage(config))


def _stage_bytes(config: Config, key: str, sources: list[str]) -> int:
    predictor = config.spec.predictor
    total = 0
    for name, expert, strength in (split_source(source, key) for source in sources):
        if strength:
            files = [dict(_stored_shapes(path)) for path in _files_here(name, expert, key)]
            total += max(_bytes_of(f, predictor) for f in files or [_guessed_shapes(predictor)])
    if total and config.lora and config.lora.type != "lora":  # The run's own is merged first.
        total += _whole_matrix_bytes(predictor)
    if total and (config.parallel.tp > 1 or config.train.precision == "fp32"):
        # The block's weights are then gathered or copied too.
        total += 4 * max(map(sum, _block_sizes(predictor)), default=0)
    return total


def _files_here(name: str, expert: str, key: str, download: bool = False) -> list[Path]:
    if download or not is_on_hub(name):
        found = {} if names_run(name) else locate.find(name, expert, key, lambda *_: None)
        return list(found.values())
    owner, repo, *inside = name.split("/", 2)
    is_file = name.lower().endswith(".safetensors")
    cached = Location(f"{owner}/{repo}").cached_file(inside[0]) if is_file else None
    return [cached] if cached else []


def _stored_shapes(path: Path) -> Iterator[tuple[str, list[int]]]:
    with open_safetensors(path) as file:
        for name in file.keys():  # noqa: SIM118
            yield name, file.get_slice(name).get_shape()


def _guessed_shapes(predictor: PredictorConfig) -> dict[str, list[int]]:
    sides = {
        name: (layer.in_features, layer.out_features)
        for name, layer in predictor.build().named_modules()
        if isinstance(layer, nn.Linear)
    }
    return {name: [min(_GUESSED_RANK, *pair), sum(pair)] for name, pair in sides.items()}


def _bytes_of(shapes: dict[str, list[int]], predictor: PredictorConfig) -> int:
    values = Counter[str]()
    whole = False
    for name, shape in shapes.items():
        if _IN_TEXT.search(name):
            continue
        block = _BLOCK.search(name)
        values[block[0] if block else ""] += math.prod(shape)
        is_matrix_difference = name.endswith(".diff") and len(shape) == 2 and min(shape) > 16
        whole |= is_matrix_difference or bool(_NEEDS_WHOLE_MATRIX.search(name))
    outside = values.pop("", 0)
    size = _BYTES_PER_VALUE * (outside + max(values.values(), default=0))
    return size + _whole_matrix_bytes(predictor) if whole else size


def _whole_matrix_bytes(predictor: PredictorConfig) -> int:
    """Such a change is worked out on six fp32 copies of a matrix, and then kept in int8."""
    return max((sum(sizes) + 24 * max(sizes) for sizes in _block_sizes(predictor)), default=0)


def _block_sizes(predictor: PredictorConfig) -> list[list[int]]:
    return [[w.numel() for w in block.parameters()] for block in predictor.build().own_blocks()]
