"""`task`, `diffusion.condition_frames` and `conditions`, checked against the model and the data."""

import logging
from collections.abc import Mapping

from mm.common.errors import UserError, did_you_mean
from mm.config.conditions import FILE_KINDS, MEDIA_KINDS, ConditionsConfig
from mm.families.spec import ModelSpec
from mm.loading.config import Config

log = logging.getLogger(__name__)


def refusal(spec: ModelSpec, kind: str) -> str:
    conditioning = spec.conditioning
    media = [name for name in MEDIA_KINDS if name in conditioning.kinds]
    taken = ", ".join([*media, *sorted(conditioning.columns)]) or "none"
    return f"{spec.predictor.model_id} cannot take the condition {kind}. It takes: {taken}."


def complete_conditions(config: Config) -> None:
    """Turn `task` into the probabilities that it stands for, and refuse what cannot be given."""
    _apply_task(config)
    spec = config.spec
    conditioning = spec.conditioning
    probs = config.condition_probs
    model = spec.predictor.model_id
    if spec.diffusion.condition_frames and not conditioning.clean_frames:
        if "first_frame" in conditioning.kinds:
            raise UserError(f"diffusion.condition_frames is not supported for {model}.")
        raise UserError(f"task=i2v and diffusion.condition_frames are not supported for {model}.")
    if spec.diffusion.condition_frames and probs.of_frames:
        raise UserError(
            "diffusion.condition_frames and conditions both choose the frames that a sample is "
            "given. Set diffusion.condition_frames=null."
        )
    if unknown := sorted(set(probs.model_extra or ()) - conditioning.columns):
        keys = [*ConditionsConfig.model_fields, *conditioning.columns]
        hint = did_you_mean(f"conditions.{unknown[0]}", [f"conditions.{key}" for key in keys])
        raise UserError(f"Unknown key conditions.{unknown[0]}.{hint}")
    if lacking := sorted(probs.kinds - conditioning.kinds):
        raise UserError(f"conditions: {refusal(spec, lacking[0])}")
    for kind in sorted(conditioning.required & conditioning.columns):
        if probs.of(kind) not in (None, 1):
            raise UserError(f"conditions.{kind}: every sample of this model needs it. Remove it.")
    prefix = probs.extend_frames
    if prefix and (fits := spec.ae.fitting_frames(prefix)) != prefix:
        raise UserError(
            f"conditions.extend_frames={prefix} does not fit the autoencoder. Use {fits}."
        )
    if spec.diffusion.audio_weight is not None and not spec.audio_ae:
        raise UserError(f"diffusion.audio_weight is set, but {model} has no sound.")
    config.train.micro_batch_size = config.micro_batch_size


def _apply_task(config: Config) -> None:
    """`task=i2v` gives every sample its first frame, unless other keys say how often."""
    spec = config.spec
    probs = config.condition_probs
    if spec.needs_image:
        if config.task == "t2v":
            raise UserError("task=t2v, but these weights need a first frame. Set task=i2v.")
        config.task = "i2v"
    elif config.task != "i2v":
        config.task = "t2v"
    elif spec.diffusion.condition_frames is None and not probs.of_frames:
        if "first_frame" in spec.conditioning.kinds - spec.conditioning.clean_kinds:
            config.conditions = probs.model_copy(update={"first_frame": 1.0})
        else:
            spec.diffusion.condition_frames = [0.0, 1.0]


def with_named_files(config: Config, counts: Mapping[str, int]) -> Config:
    """Draw the kinds that the data has. `counts` says how many clips have each kind."""
    if not (config.is_diffusion and config.predictor):
        return config
    spec = config.spec
    conditioning = spec.conditioning
    needed = conditioning.columns & conditioning.drawn
    needed |= conditioning.required.intersection(FILE_KINDS)
    if lacking := sorted(needed - counts.keys()):
        kind = lacking[0]
        column = f"{kind}_path" if kind in FILE_KINDS else kind
        is_file = kind in (*FILE_KINDS, *conditioning.files)
        what = "the path of each clip's file" if is_file else "each clip's value"
        way_out = "" if kind in conditioning.required else f" Or set conditions.{kind}=0."
        raise UserError(
            f"This model takes the condition {kind}, and no usable row of data.path has it. Give "
            f"a manifest whose column {column} holds {what}.{way_out}"
        )
    probs = config.condition_probs
    for kind in FILE_KINDS:
        probability = probs.of(kind)
        if probability and kind not in counts:
            said = f"conditions.{kind}={probability:g}, but no row of data.path has a {kind}_path."
            if f"conditions.{kind}" in config.stated_keys():
                raise UserError(said)
            log.warning(said)
        if kind not in counts or probability == 0:
            continue
        if kind not in conditioning.kinds:
            raise UserError(
                f"data.path has the column {kind}_path, but {refusal(spec, kind)} To train "
                f"without those files, set conditions.{kind}=0."
            )
        probs = probs.model_copy(update={kind: probability or 1.0})
    if probs == config.condition_probs:
        return config
    config = config.with_values({"conditions": probs})
    return config.with_values({"train.micro_batch_size": config.micro_batch_size})
