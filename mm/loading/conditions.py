"""The task and the conditions, checked against what the model can take."""

import logging
from collections.abc import Mapping

from mm.common.errors import UserError
from mm.config.conditions import FILE_KINDS, KINDS
from mm.families.spec import ModelSpec
from mm.loading.config import Config

log = logging.getLogger(__name__)


def refusal(spec: ModelSpec, kind: str) -> str:
    taken = ", ".join(own for own in KINDS if own in spec.conditioning.kinds) or "none"
    return f"{spec.predictor.model_id} cannot take the condition {kind}. It takes: {taken}."


def complete_conditions(config: Config) -> None:
    spec, condition_probs = config.spec, config.condition_probs
    predictor, diffusion = spec.predictor, spec.diffusion
    config.task = config.task or ("i2v" if spec.needs_image else "t2v")
    if config.task == "t2v" and spec.needs_image:
        raise UserError("task=t2v, but these weights need a first frame. Set task=i2v.")
    unset = diffusion.condition_frames is None and not condition_probs.of_frames
    if config.task == "i2v" and not spec.needs_image and unset:
        if "first_frame" in spec.conditioning.kinds and not predictor.clean_kinds:
            config.conditions = condition_probs.model_copy(update={"first_frame": 1.0})
        else:
            diffusion.condition_frames = [0.0, 1.0]
    if diffusion.condition_frames and not predictor.clean_kinds:
        raise UserError(
            f"task=i2v and diffusion.condition_frames are not supported for {predictor.model_id}."
            if "first_frame" not in spec.conditioning.kinds
            else f"diffusion.condition_frames is not supported for {predictor.model_id}."
        )
    if diffusion.condition_frames and condition_probs.of_frames:
        raise UserError(
            "diffusion.condition_frames and conditions both choose the frames that a sample is "
            "given. Set diffusion.condition_frames=null."
        )
    if lacking := sorted(condition_probs.kinds - spec.conditioning.kinds):
        raise UserError(f"conditions: {refusal(spec, lacking[0])}")
    if (prefix := condition_probs.extend_frames) and (
        fits := spec.ae.fitting_frames(prefix)
    ) != prefix:
        raise UserError(
            f"conditions.extend_frames={prefix} does not fit the autoencoder. Use {fits}."
        )
    if diffusion.audio_weight is not None and not spec.audio_ae:
        raise UserError(f"diffusion.audio_weight is set, but {predictor.model_id} has no sound.")
    config.train.micro_batch_size = config.micro_batch_size


def with_named_files(config: Config, counts: Mapping[str, int]) -> Config:
    """`counts` says how many clips name a file of each kind."""
    if not (config.is_diffusion and config.predictor):
        return config
    spec, condition_probs = config.spec, config.condition_probs
    for kind in FILE_KINDS:
        chance, count = getattr(condition_probs, kind), counts.get(kind, 0)
        if chance and not count:
            said = f"conditions.{kind}={chance:g}, but no row of data.path has a {kind}_path."
            if f"conditions.{kind}" in config.stated_keys():
                raise UserError(said)
            log.warning(said)
        if not count or chance == 0:
            continue
        if kind not in spec.conditioning.kinds:
            raise UserError(
                f"data.path has the column {kind}_path, but {refusal(spec, kind)} To train "
                f"without those files, set conditions.{kind}=0."
            )
        condition_probs = condition_probs.model_copy(update={kind: chance or 1.0})
    if condition_probs == config.condition_probs:
        return config
    config = config.with_values({"conditions": condition_probs})
    return config.with_values({"train.micro_batch_size": config.micro_batch_size})
