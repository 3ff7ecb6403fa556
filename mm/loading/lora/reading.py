"""An adapter file from diffusers, peft, ComfyUI, kohya or LyCORIS, as updates to our tensors."""

import re
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from mm.common.errors import UserError, first_line, some
from mm.families.base import PredictorConfig
from mm.loading.lora import text_layers
from mm.loading.lora.carrying import Origin, carried, with_inputs
from mm.loading.lora.locate import Say
from mm.loading.lora.names import Layer, Layers, Target, flattened
from mm.loading.lora.scaling import PeftSettings, Scaling, peft_settings, stated_alpha
from mm.loading.lora.updates import Delta, Difference, Hadamard, Update, matrix_shape
from mm.loading.lora.writing import FOR_COMFYUI
from mm.nn.lora import Factors, Kronecker, Magnitude
from mm.weights.location import open_safetensors

PREDICTOR = "predictor"
Tensors = dict[str, Tensor]  # of one layer, by role

_BAD_TENSOR = (ValueError, TypeError, RuntimeError, IndexError, ArithmeticError)
_PREFIX = re.compile(
    r"(?:base_model\.model\.|model\.|pipe\.)?"
    r"(?:(?P<text>text_encoder(?:_\d)?\.|lora_te\d?_)"
    r"|(?P<comfyui>text_encoders\.)(?:(?:\w+\.)?transformer\.)?"
    r"|(?P<connectors>connectors\.)"
    r"|(?:transformer(?:_ref)?|unet|diffusion_model|dit)\."
    r"|(?:lora_unet|lora_transformer|lycoris)__?|Hunyuan_video_I2V_lora_)?"
)
_NAMED = r"(?:\.default)?"  # peft's adapter name, where a trainer left it in
_ENDINGS = {
    "down": rf"[._]lora(?:_linear_layer)?[._](?:A|down){_NAMED}\.weight",
    "up": rf"[._]lora(?:_linear_layer)?[._](?:B|up){_NAMED}\.weight",
    "up_bias": rf"\.lora_(?:B|up){_NAMED}\.bias",
    "mid": r"\.lora_mid\.weight",
    "alpha": r"\.alpha",
    "dora_scale": r"\.dora_scale",
    "magnitude": rf"\.lora_magnitude_vector{_NAMED}(?:\.weight)?",
    "diff": r"(?:\.scale)?\.diff|\.w_norm",
    "diff_b": r"\.diff_b|\.b_norm",
    **{
        role: rf"\.{role}{_NAMED}"
        for kind in ("lokr", "hada")
        for number in (1, 2)
        for role in (f"{kind}_t{number}", *(f"{kind}_w{number}{s}" for s in ("", "_a", "_b")))
    },
}
_KEY = re.compile(
    rf"(?P<layer>.+?)(?:{'|'.join(f'(?P<{role}>{end})' for role, end in _ENDINGS.items())})"
)


class _Place(NamedTuple):
    """A layer as the file names it."""

    component: str  # as diffusers calls a text encoder or the connectors; otherwise empty
    layer: str


def has_text_layers(path: Path) -> bool:
    with open_safetensors(path) as file:
        places = [place for place, _ in filter(None, map(_parse, file.keys()))]
    return any(place.component or text_layers.in_connectors(place.layer) for place in places)


def read(
    path: Path, parts: Mapping[str, Layers], config: PredictorConfig, say: Say, plain: bool = False
) -> dict[str, list[Update]]:
    """`parts` are the predictor and any of `text_layers.text_parts`.

    Every key must belong to a layer: an adapter that half applies is worse than an error.
    One from the model's other form is carried across, and `plain` is as for `carried`.
    """
    groups: defaultdict[_Place, Tensors] = defaultdict(dict)
    naming = config.file_spec
    keys = dict(config)
    forms = config.forms()
    with open_safetensors(path) as file:
        metadata = file.metadata() or {}
        naming.check_lora(keys, str(path), metadata)
        parsed = {key: _parse(key) for key in file.keys()}  # noqa: SIM118
        homes = {found[0]: _find(found[0], parts) for found in parsed.values() if found}
        known = {key: found for key, found in parsed.items() if found and homes[found[0]]}
        lacking = {
            key: found[0].layer
            for key, found in parsed.items()
            if forms and found and key not in known and forms.makes_curve(found[0].layer)
        }
        _check_rest(path, _without_idle(parsed, parts), {*known, *lacking}, config, say)
        for key, (place, role) in known.items():
            if role in groups[place]:
                raise UserError(f"{path} has two adapters for {place.layer}.")
            try:
                tensor = naming.read_lora_tensor(keys, key, file.get_tensor(key))
                groups[place][role] = tensor
                finite = tensor.float().isfinite().all()
            except _BAD_TENSOR as error:
                raise UserError(f"{path}: {key} cannot be read: {first_line(error)}.") from None
            if not finite and role != "alpha":  # which is checked where it has an effect
                raise UserError(f"{path}: {key} has values that are not finite.")
        settings = peft_settings(path, metadata)
    if naming.alpha_in_metadata and not any("alpha" in group for group in groups.values()):
        settings = settings or stated_alpha(path, metadata.get("alpha"))

    updates: dict[str, list[Update]] = {part: [] for part in parts}
    taken = set[tuple[str, str]]()
    for place, tensors in groups.items():
        part, layer = homes[place] or ("", {})
        try:
            scaling = _scaling(place, tensors, settings)
            if forms and forms.is_adaln(layer["weight"][0].name.removesuffix(".weight")):
                layer = _as_trained(layer, tensors, scaling)
            found = _updates(tensors, layer, scaling, FOR_COMFYUI.items() <= metadata.items())
        except _BAD_TENSOR as error:
            raise UserError(f"{path}: {place.layer} {first_line(error)}.") from None
        if taken & (changed := {(part, piece.name) for update in found for piece in update.target}):
            raise UserError(f"{path} has two adapters for {place.layer}.")
        taken |= changed
        updates[part] += found
    if PREDICTOR in updates:
        origin = Origin(str(path), lacking=sorted(set(lacking.values())))
        updates[PREDICTOR] = carried(updates[PREDICTOR], config, origin, say, plain)
    return updates


def _parse(key: str) -> tuple[_Place, str] | None:
    prefix = _PREFIX.match(key)
    assert prefix, "it matches the empty text"
    rest = re.sub(r"\.diff_m$", ".modulation.diff", key[prefix.end() :])
    if not (match := _KEY.fullmatch(rest)):
        return None
    component = text_layers.CONNECTORS if prefix["connectors"] else ""
    if text := prefix["text"] or prefix["comfyui"]:
        component = "text_encoder_2" if "2" in text else "text_encoder"
    return _Place(component, match["layer"]), str(match.lastgroup)


def _find(place: _Place, parts: Mapping[str, Layers]) -> tuple[str, Layer] | None:
    """Trainers number the text encoders differently, so the number only breaks a tie."""
    names = {} if place.component else {PREDICTOR: flattened(place.layer)}
    if place.component.startswith("text_encoder"):
        texts = sorted(set(parts) - {PREDICTOR}, reverse=place.component.endswith("2"))
        names = dict.fromkeys(texts, text_layers.text_name(place.layer))
    names[text_layers.CONNECTORS] = text_layers.connector_name(place.layer)
    found = ((part, parts[part][n]) for part, n in names.items() if n in parts.get(part, ()))
    return next(found, None)


def _without_idle(
    parsed: Mapping[str, tuple[_Place, str] | None], parts: Mapping[str, Layers]
) -> dict[str, tuple[_Place, str] | None]:
    """Without the text encoders' layers whose adapters could not change a caption's states."""
    texts = [layers for part, layers in parts.items() if part != PREDICTOR]
    return {
        key: found
        for key, found in parsed.items()
        if not (found and found[0].component and text_layers.is_idle(found[0].layer, texts))
    }


def _check_rest(
    path: Path,
    parsed: Mapping[str, tuple[_Place, str] | None],
    known: set[str],
    config: PredictorConfig,
    say: Say,
) -> None:
    optional = "" if config.image_width else config.file_spec.image_layers
    skipped = {
        key
        for key, found in parsed.items()
        if optional and found and re.search(optional, flattened(found[0].layer))
    }
    unknown = [key for key in parsed if key not in known and key not in skipped]
    if unknown or not known:
        keys = some(unknown or list(parsed), 3) or "it has no keys"
        raise UserError(f"{path}: these match no LoRA layer of this {config.model_id}: {keys}.")
    if skipped:
        say(
            "%s: skipping %d tensor(s) for image attention, which this model does not have: %s.",
            *(path, len(skipped), some(sorted(skipped), 2)),
        )


def _scaling(place: _Place, tensors: Tensors, settings: Mapping[str, PeftSettings]) -> Scaling:
    if "alpha" in tensors:
        return Scaling(float(tensors.pop("alpha")))
    return settings.get(place.component, PeftSettings()).scaling(place.layer)


def _as_trained(layer: Layer, tensors: Tensors, scaling: Scaling) -> Layer:
    """An AdaLN layer with as many inputs as its adapter has, which may be the other form's."""
    with suppress(RuntimeError):  # the factors' ranks differ
        delta = _delta(dict(tensors), scaling)
        matrix = delta.dense(torch.device("meta")) if delta else tensors.get("diff")
        if matrix is not None and matrix.ndim == 2 and matrix.numel():
            return layer | {"weight": with_inputs(layer["weight"], matrix.shape[1])}
    return layer


def _updates(tensors: Tensors, layer: Layer, scaling: Scaling, for_comfyui: bool) -> list[Update]:
    """Pops the tensors that it uses. The caller puts the layer's name before a ValueError."""
    shapes = ", ".join(f"{role} {list(tensor.shape)}" for role, tensor in tensors.items())
    weight = layer["weight"]
    updates = []
    if delta := _delta(tensors, scaling):
        updates.append(Update(weight, delta, _magnitude(tensors, weight, for_comfyui)))
    if "diff" in tensors:
        updates.append(Update(weight, Difference(tensors.pop("diff"))))
    if "bias" in layer and "diff_b" in tensors:
        updates.append(Update(layer["bias"], Difference(tensors.pop("diff_b"))))
    if "bias" in layer and "up_bias" in tensors and isinstance(delta, Factors):
        scaled = delta.scale * tensors.pop("up_bias").float()
        updates.append(Update(layer["bias"], Difference(scaled)))
    if tensors or not updates or not all(map(_fits, updates)):
        size = [matrix_shape(weight)[0], *weight[0].row_shape]
        raise ValueError(f"has {shapes or 'only alpha'}, which do not make a weight of {size}")
    return updates


def _delta(tensors: Tensors, scaling: Scaling) -> Delta | None:
    if {"down", "up"} <= set(tensors):
        down, up = tensors.pop("down").flatten(1), tensors.pop("up").flatten(1)
        scale = scaling.at(len(down))
        if "mid" in tensors:
            down = _with_kernel(down, tensors.pop("mid"))
        return Factors(down, up, scale)
    first, second = (_product(tensors, "hada", number) for number in (1, 2))
    if first and second:
        return Hadamard(first._replace(scale=scaling.at(len(first.down))), second)
    matrices = []
    rank = None
    for number in (1, 2):
        if factors := _product(tensors, "lokr", number):
            matrices.append(factors.dense(factors.up.device))
            rank = len(factors.down)
        elif f"lokr_w{number}" in tensors:
            matrices.append(tensors.pop(f"lokr_w{number}").float().flatten(1))
    if len(matrices) == 2:
        return Kronecker(matrices[0] * scaling.at(rank or scaling.rank), matrices[1])
    if first or second or matrices:
        raise ValueError("has only one of its two LoKr or LoHa factors")
    return None


def _product(tensors: Tensors, kind: str, number: int) -> Factors | None:
    """One of LyCORIS's two matrices, where it is stored as a product."""
    names = [f"{kind}_w{number}_{side}" for side in "ab"]
    if not set(names) <= set(tensors):
        return None
    up, down = (tensors.pop(name).float().flatten(1) for name in names)
    if (core := tensors.pop(f"{kind}_t{number}", None)) is not None:
        up, down = up.T, _with_kernel(down, core)
    return Factors(down, up, 1.0)


def _with_kernel(down: Tensor, core: Tensor) -> Tensor:
    """A convolution's kernel can sit between two 1x1 factors."""
    return torch.einsum("ab...,bi->ai...", core.float(), down.float()).flatten(1)


def _magnitude(tensors: Tensors, target: Target, for_comfyui: bool) -> Magnitude | None:
    """DoRA's magnitudes: per output in peft; per output or input in LyCORIS, by their shape."""
    role = "dora_scale" if "dora_scale" in tensors else "magnitude"
    if (values := tensors.pop(role, None)) is None:
        return None
    rows, inputs = matrix_shape(target)[0], target[0].row_shape[0]
    by_input = role == "dora_scale" and values.ndim > 1 and len(values) == 1
    if values.numel() != (inputs if by_input else rows):
        raise ValueError(f"has a DoRA magnitude of {list(values.shape)} for {rows} outputs")
    values = values.float().reshape((1, -1, 1) if by_input else (-1, 1, 1))
    return Magnitude(values, "comfyui" if for_comfyui and role == "dora_scale" else "length")


def _fits(update: Update) -> bool:
    rows, columns = matrix_shape(update.target)
    if isinstance(update.delta, Difference):
        shape = [size for size in (rows, *update.target[0].row_shape) if size != 1]
        return list(update.delta.values.squeeze().shape) == shape
    try:
        return update.delta.dense(torch.device("meta")).shape == (rows, columns)
    except RuntimeError:  # the factors' ranks differ
        return False
