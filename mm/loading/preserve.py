"""`preserve`: which jobs hold a LoRA to its base, in which steps, and on which captions."""

import logging
import math

from mm.common.errors import UserError
from mm.common.runs import is_checkpoint, names_checkpoint, split_ema
from mm.common.triggers import has_trigger_word, with_class_word
from mm.config.values import Shape
from mm.loading.config import Config
from mm.loading.data_defaults import takes_one_size
from mm.loading.recipe import Passes, recipe_of
from mm.weights.checkpoint import read_manifest

log = logging.getLogger(__name__)

GENERATION_STEPS = 20  # the most that the base takes for a clip
_CLIP_SECONDS = 2
_CLIP_AREA = 480 * 832
_SAMPLES_PER_CLIP = 4


def complete_preserve(config: Config) -> None:
    """A run stores the weight as a number, and so keeps it whatever the default becomes."""
    preserve = config.preserve
    if preserve.weight is None:
        preserve.weight = 1.0 if preserve.class_word else 0.0
    if preserve.weight and preserve.clips and not preserve.clip_shape and _makes_clips(config):
        preserve.clip_shape = _usual_clip_shape(config)


def _makes_clips(config: Config) -> bool:
    """Whether the base can generate a video from a caption, with a first frame at most."""
    if not (config.is_diffusion and config.predictor):
        return False
    spec = config.spec
    if spec.predictor.family.stills_only or spec.plugin_conditioners:
        return False
    return spec.conditioning.required <= {"first_frame"}


def _usual_clip_shape(config: Config) -> Shape | None:
    """Short and small, and within both the data's bounds and what the base has learned."""
    spec, data = config.spec, config.data
    learned, _ = spec.predictor.usual_clip(spec.ae.spatial_factor)
    if takes_one_size(config):
        return learned
    parent = spec.predictor.from_pretrained
    if names_checkpoint(parent) and is_checkpoint(folder := split_ema(parent)[0]):
        shape = read_manifest(folder).shape
        if shape[0] > 1:
            learned = shape
    frames, height, width = max(data.shapes, key=lambda shape: shape[0])
    most = max(round(_CLIP_SECONDS * data.rate) + 1, data.shortest_clip)
    frames = spec.ae.fitting_frames(min(frames if frames > 1 else learned[0], most))
    area = min(learned[1] * learned[2], _CLIP_AREA)
    scale = min(1.0, math.sqrt(area / (height * width)))
    _, rows, columns = spec.multiples
    height = rows * max(1, round(height * scale / rows))
    width = columns * max(1, round(width * scale / columns))
    return (frames, height, width) if frames > 1 else None


def base_clip_shape(config: Config, mostly_stills: bool) -> Shape | None:
    """The shape of the clips that the base generates, if this job has any."""
    preserve = config.preserve
    has_clips = mostly_stills and preserve.weight and preserve.clips
    return preserve.clip_shape if has_clips else None


def encodes_conditions(config: Config) -> bool:
    """Whether those clips need the autoencoder, for a first frame or for a blank condition."""
    conditioning = config.spec.conditioning
    return bool(conditioning.required or conditioning.always)


def clips_per_step(config: Config) -> int:
    """How many of them a step has, on all ranks together, if it holds the motion."""
    return math.ceil(config.train.global_batch_size / _SAMPLES_PER_CLIP)


def check_preserve(config: Config) -> None:
    preserve = config.preserve
    if not preserve.weight:
        if preserve.class_word:  # The 0 may come from a run, or from a copy of its config.
            log.warning(
                "preserve.weight is 0, so preserve.class_word is not used. To use it, set "
                "preserve.weight=1."
            )
        return
    if "preserve" not in recipe_of(config).sections or config.data.pairs:
        what = f"recipe={config.recipe}{' on pairs' if config.data.pairs else ''}"
        raise UserError(f"preserve.weight does not work with {what}. Set preserve.weight=0.")
    if not config.lora:
        raise UserError(
            "preserve.weight holds a LoRA to its frozen base, and here all weights train. Set "
            "lora.rank, or preserve.weight=0."
        )
    if preserve.clips and preserve.clip_shape:
        _check_clip_shape(config, preserve.clip_shape)
    if not preserve.class_word:
        return
    if not (triggers := triggers_of(config)):
        raise UserError(
            "preserve.class_word takes the trigger's place in a caption, and the data has no "
            "trigger. Set data.trigger, or remove preserve.class_word."
        )
    for trigger in triggers:
        if has_trigger_word(preserve.class_word.casefold(), trigger.casefold()):
            raise UserError(
                f"preserve.class_word has the trigger {trigger}, so the LoRA would be kept from "
                "learning it. Give the subject's kind, such as dog, or remove the key."
            )


def _check_clip_shape(config: Config, shape: Shape) -> None:
    if not _makes_clips(config):
        raise UserError(
            "preserve.clip_shape: this model cannot generate a video from a caption and a first "
            "frame alone. Remove that key, or set preserve.clips=0."
        )
    if shape[0] == 1:
        raise UserError("preserve.clip_shape has one frame, and so no motion. Give it more.")
    names = [f"preserve.clip_shape: {side}" for side in ("frames", "height", "width")]
    config.spec.check_shape(shape, names)


def triggers_of(config: Config) -> list[str]:
    given = [dataset.trigger for dataset in config.data.datasets] or [config.data.trigger]
    words = ((trigger or "").strip() for trigger in given)
    return list(dict.fromkeys(word for word in words if word.strip(" ,")))


class ClassCaptions:
    """Gives a caption with the class word in the place of every dataset's trigger."""

    def __init__(self, config: Config) -> None:
        self.triggers = triggers_of(config)
        self.word = (config.preserve.class_word or "").strip()

    def __call__(self, caption: str) -> str | None:
        """None if it has no trigger."""
        return with_class_word(caption, self.triggers, self.word)


def _since_first_held(config: Config, step: int) -> int:
    """Each expert counts its own steps. A new adapter changes nothing in its first."""
    experts = sum(1 for expert in config.spec.predictor.experts() if expert.chosen)
    return (step - 1) // experts - 1


def is_held(config: Config, step: int) -> bool:
    """Whether a step also holds the model to its base, as each expert's second step does."""
    if not config.preserve.weight:
        return False
    return _since_first_held(config, step) % config.preserve.every == 0


def holds_motion(config: Config, step: int) -> bool:
    """In a job with the base's clips, those take every other held step, from the second step."""
    return _since_first_held(config, step) % (2 * config.preserve.every) == 0


def mean_passes(config: Config, clips: float | None = None) -> Passes:
    """The recipe's passes with those of `preserve`, in the mean of all steps.

    `clips` is the work of a step's generated clips as a share of its samples', if it has any.
    """
    trained, plain = recipe_of(config).passes(config)
    held = 1 / config.preserve.every if config.preserve.weight else 0.0
    if clips is not None:
        held *= (1 + clips) / 2
    return Passes(trained + held, plain + held)
