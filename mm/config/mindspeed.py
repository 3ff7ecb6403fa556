"""MindSpeed-MM's Wan model JSON, translated to our keys. What is not known here passes through."""

import logging
import re
from pathlib import Path
from typing import Any

from mm.common.errors import UserError

log = logging.getLogger(__name__)
Tree = dict[str, Any]

_PREDICTOR_NAMES = {
    "num_heads": "num_attention_heads",
    "in_dim": "in_channels",
    "out_dim": "out_channels",
    "seperated_timestep": "expand_timesteps",
}
_TASKS = {"t2v": "t2v", "wan2.2-t2v": "t2v", "i2v": "i2v", "wan2.2-i2v": "i2v", "ti2v": "i2v"}
_PLACEHOLDER = re.compile(r"Wan2[\w.\-]*-Diffusers/\w+/?")  # for its examples' users to replace
_RUNTIME = {
    "": ("patch",),
    "predictor": (
        *("max_seq_len", "attention_async_offload", "use_fused_rmsnorm", "clip_token_len"),
        *("FPDT", "FPDT_chunk_number", "FPDT_with_offload", "fa_layout"),
    ),
    "diffusion": ("extra_one_step",),
    "ae": ("tiling_param",),
    "text_encoder": ("hub_backend", "low_cpu_mem_usage"),
}
# Keys that change the model, with the only value that we compute the same way.
_FIXED: dict[str, Tree] = {
    "predictor": {"qk_norm": True, "qk_norm_type": "rmsnorm"},
    "diffusion": {
        "sigma_min": 0,
        "sigma_max": 1,
        "inverse_timesteps": False,
        "reverse_sigmas": False,
    },
    "ae": {"norm_latents": True, "norm_mode": "channel_specified_shift_scale"},
    "text_encoder": {},
}
_IDS = {
    "predictor": ("wandit", "wan"),
    "diffusion": ("wan_flow_match_scheduler", "flow_matching"),
    "ae": ("wan_video_vae", "wan_vae"),
    "text_encoder": ("UMT5", "umt5"),
}


def translate(tree: Tree, source: object) -> Tree:
    """Convert the sections that have a MindSpeed-MM model id, and leave the others as they are."""
    mindspeed_keys = [
        key
        for key, (model_id, _) in _IDS.items()
        if isinstance(tree.get(key), dict) and tree[key].get("model_id") == model_id
    ]
    if not mindspeed_keys:
        return tree
    ignored = [key for key in _RUNTIME[""] if tree.pop(key, None) is not None]
    for key in mindspeed_keys:
        part = tree[key]
        part["model_id"] = _IDS[key][1]
        ignored += [f"{key}.{name}" for name in _RUNTIME[key] if part.pop(name, None) is not None]
        for name, supported in _FIXED[key].items():
            if (value := part.pop(name, supported)) != supported:
                raise UserError(
                    f"{source}: {key}.{name}={value!r} is not supported, only {supported}."
                )
    try:
        for key, convert in (("predictor", _predictor), ("diffusion", _diffusion), ("ae", _ae)):
            if key in mindspeed_keys:
                convert(tree[key], tree)
    except (TypeError, KeyError, ZeroDivisionError, AttributeError) as error:
        raise UserError(f"{source}: {key} has a missing or mistyped value ({error}).") from None
    _drop_placeholders(tree, source)
    if ignored:
        log.warning(
            "%s: these only tune MindSpeed-MM, and are ignored: %s.", source, ", ".join(ignored)
        )
    return tree


def _drop_placeholders(tree: Tree, source: object) -> None:
    """Drop the example configs' dummy paths, which would fail confusingly as hub ids."""
    for key in ("ae", "text_encoder", "image_encoder"):
        path = str(tree[key].get("from_pretrained")) if isinstance(tree.get(key), dict) else ""
        if _PLACEHOLDER.fullmatch(path) and not Path(path).exists():
            del tree[key]["from_pretrained"]
            log.warning(
                "%s: there is no folder %s, so %s follows from_pretrained.", source, path, key
            )


def _predictor(part: Tree, tree: Tree) -> None:
    part |= {key: part.pop(name) for name, key in _PREDICTOR_NAMES.items() if name in part}
    width, image = part.pop("hidden_size"), part.pop("img_dim", 1280)
    part["attention_head_dim"] = width / part["num_attention_heads"]
    if (kind := part.pop("model_type", "t2v")) not in _TASKS:
        raise UserError(f"predictor.model_type={kind} is not supported, only {', '.join(_TASKS)}.")
    tree.setdefault("task", _TASKS[kind])
    if kind == "i2v":  # only Wan 2.1 has image attention
        part |= {"image_dim": image, "added_kv_proj_dim": width}
    if dtype := part.pop("dtype", None):
        tree.setdefault("train", {}).setdefault("precision", dtype)
    if length := part.pop("text_len", None):
        tree.setdefault("text_encoder", {}).setdefault("max_length", length)
    if stages := part.pop("pipeline_num_layers", None):  # a list of lists when interleaved
        flat = [n for chunk in stages for n in (chunk if isinstance(chunk, list) else [chunk])]
        tree.setdefault("parallel", {}).setdefault("layers_per_stage", flat)


def _diffusion(part: Tree, tree: Tree) -> None:
    shift = part.setdefault("shift", 3.0)
    part["weighting"] = "bell"
    # Its boundaries are shares of the list of timesteps, which starts at pure noise.
    levels = (1 - part.pop("max_timestep_boundary", 1), 1 - part.pop("min_timestep_boundary", 0))
    part["noise_range"] = [shift * level / (1 + (shift - 1) * level) for level in levels]


def _ae(part: Tree, tree: Tree) -> None:
    part |= {"tiling": part.pop("enable_tiling", False), "sample": part.pop("do_sample", True)}
    if encoder := part.pop("i2v_processor", {}).get("image_encoder"):
        tree.setdefault("image_encoder", {"from_pretrained": encoder})
