"""What `mm sample` is given besides a prompt: checked against the model, read, and encoded."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor

from mm.common.errors import UserError
from mm.conditioning.base import GivenImage
from mm.conditioning.clean_frames import CleanFrames
from mm.conditioning.given import Given, as_mask
from mm.config.values import Shape
from mm.data.condition_files import read_condition_file, reference_size
from mm.device import current
from mm.encoders.frozen import Encoders, as_bytes, as_floats, as_picture
from mm.families.spec import ModelSpec
from mm.loading.conditions import refusal
from mm.media.inputs import Input, Source
from mm.nn.features import AUDIO, NOTHING, VIDEO, Tensors

# Each argument's kind of condition. `video` is none by itself: it is noised, or kept by a mask.
KIND_OF = {
    "image": "first_frame",
    "last_image": "last_frame",
    **{name: name for name in ("extend", "control", "mask", "reference", VIDEO)},
}
_USUAL_STRENGTH = 0.8


class Sources(NamedTuple):
    media: Tensors = NOTHING  # by kind, as `Given` has them but on the host; and the video's sound
    uncropped: Mapping[str, Image.Image] = {}
    strength: float | None = None  # if sampling starts from the video


def read_sources(
    spec: ModelSpec,
    arguments: Mapping[str, Source | None],
    strength: float | None,
    shape: Shape,
    fps: float,
) -> Sources:
    flags = {KIND_OF[n]: f"--{n.replace('_', '-')}" for n, s in arguments.items() if s is not None}
    _check(spec, flags, strength, shape[0])
    inputs = {
        KIND_OF[name]: Input(source, flags[KIND_OF[name]], fps)
        for name, source in arguments.items()
        if source is not None
    }
    if mask := inputs.get("mask"):
        _check_aligned(mask, inputs.get(VIDEO) or inputs["control"])
    media = {kind: _read(spec, kind, source, shape) for kind, source in inputs.items()}
    _check_something_is_generated(spec, media, flags, shape)
    if "extend" in media and spec.needs_image:
        media["first_frame"] = media["extend"][:, :1]
    if VIDEO not in media and "mask" in media:
        media[VIDEO] = media["control"]
    elif VIDEO in media and "mask" not in media and strength is None:
        strength = _USUAL_STRENGTH
    if strength and (ae := spec.audio_ae):
        sound = inputs[VIDEO].sound(shape[0], ae.sample_rate, ae.channels)
        silence = torch.zeros(ae.channels, round(shape[0] / fps * ae.sample_rate))
        media[AUDIO] = silence if sound is None else sound
    uncropped = {kind: source.picture for kind, source in inputs.items() if source.picture}
    return Sources(media, uncropped, strength)


def _check(spec: ModelSpec, flags: Mapping[str, str], strength: float | None, frames: int) -> None:
    conditioning = spec.conditioning
    for kind, flag in flags.items():
        by_plugin = kind == "first_frame" and any(one.takes_image for one in conditioning.plugins)
        if kind == VIDEO or kind in conditioning.followed or by_plugin:
            continue
        untrained = (
            "start from an image" if kind == "first_frame" else f"follow the condition {kind}"
        )
        if kind not in conditioning.kinds:
            raise UserError(f"{flag}: {refusal(spec, kind)}")
        raise UserError(
            f"{flag}: this model was not trained to {untrained}. Train it with conditions.{kind}; "
            f"or, if a LoRA has taught it that, add conditions.{kind}=1 here."
        )
    if spec.needs_image and not flags.keys() & {"first_frame", "extend"}:
        raise UserError("This is an image-to-video model. Give its first frame with --image.")
    if "last_frame" in conditioning.required - flags.keys():
        raise UserError("This model goes from a first frame to a last one. Give --last-image too.")
    if "first_frame" in flags and "extend" in flags:
        raise UserError("--image and --extend both give the first frame. Use one of them.")
    if frames == 1 and (kinds := sorted(flags.keys() & {"extend", "last_frame"})):
        raise UserError(
            f"{flags[kinds[0]]} leaves nothing to generate in one frame. Raise --frames."
        )
    if "mask" in flags and not flags.keys() & {VIDEO, "control"}:
        raise UserError("--mask needs --video, which is kept where the mask is black.")
    if strength is not None and VIDEO not in flags:
        raise UserError("--strength needs --video, the video to start from.")
    if strength is not None and not 0 < strength <= 1:
        raise UserError(f"--strength {strength} must be above 0, and 1 at most.")


def require_adapter(spec: ModelSpec, kinds: Collection[str]) -> None:
    """For a model that was given no LoRA: refuse the conditions that it follows only with one."""
    needy = {kind for one in spec.conditioning.media for kind in one.needs_adapter}
    if lacking := sorted(needy.intersection(kinds) - spec.condition_probs.kinds):
        kind = lacking[0]
        raise UserError(
            f"--{kind}: this model follows it only with a LoRA that was trained for it. Give one "
            f"with --lora; or, if it is merged into the weights, add conditions.{kind}=1."
        )


def _check_something_is_generated(
    spec: ModelSpec, media: Tensors, flags: Mapping[str, str], shape: Shape
) -> None:
    clean = (one.kinds for one in spec.conditioning.media if isinstance(one, CleanFrames))
    if "last_frame" not in media or not any("last_frame" in kinds for kinds in clean):
        return
    for kind in media.keys() & {"first_frame", "extend"}:
        given = spec.ae.latent_shape((media[kind].shape[1], shape[1], shape[2]))[0]
        if given + 1 >= spec.ae.latent_shape(shape)[0]:
            raise UserError(
                f"{flags[kind]} and --last-image leave nothing to generate in {shape[0]} frames. "
                "Raise --frames."
            )


def _check_aligned(mask: Input, video: Input) -> None:
    """Each is cropped about its own middle."""
    (height, width), (rows, columns) = mask.size, video.size
    if abs(width * rows - height * columns) > 2 * (width + height + rows + columns):  # rounding
        raise UserError(
            f"{mask.name} is {width}x{height}, and would not line up with {video.name}, which is "
            f"{columns}x{rows}. Give it the same proportions."
        )


def _read(spec: ModelSpec, kind: str, source: Input, shape: Shape) -> Tensor:
    frames, size = shape[0], shape[1:]
    if kind in ("first_frame", "last_frame"):
        return spec.predictor.prepare_frame(source.read(1, *size, last=kind == "last_frame"))
    if kind == "extend":
        count = spec.ae.fitting_frames(min(source.frames, spec.prefix_frames(frames)))
        return source.read(count, *size, last=True)
    if kind == "reference":
        if source.frames == 1:
            return source.read(1, *reference_size(*source.size))
        if not spec.conditioning.reference_videos:
            raise UserError(f"{source.name} is a video, and this model takes a picture there.")
        return source.read(spec.ae.fitting_frames(min(source.frames, frames)), *size)
    held = source.frames == 1 and kind != VIDEO
    if kind == "mask" and source.media:  # by the rules of training, for alpha and palettes
        framing = source.framing(1 if held else frames, *size)
        pixels = as_floats(read_condition_file(kind, source.media, framing))
    else:
        pixels = source.read(1 if held else frames, *size)
    pixels = pixels.expand(-1, frames, -1, -1)
    return as_mask(pixels) if kind == "mask" else pixels


def encode_sources(
    spec: ModelSpec,
    sources: Sources,
    shape: Shape,
    fps: float,
    encoders: Encoders,
    generator: torch.Generator,
) -> tuple[dict[str, Tensor], Tensors]:
    """The conditions; and the latents that sampling starts from, by name, if there are any."""
    here, conditioning = current(), spec.conditioning
    media = {kind: here.upload(pixels) for kind, pixels in sources.media.items()}
    given = Given(shape, media, here.torch_device, sources.uncropped, generator)
    conditions = dict(
        conditioning.encode_one(given.only(given.kinds & conditioning.followed), encoders)
    )
    if (frame := sources.media.get("first_frame")) is not None:
        picture = sources.uncropped.get("first_frame") or as_picture(as_bytes(frame[:, 0]))
        for one in (one for one in conditioning.plugins if one.takes_image):
            conditions |= one.for_sampling(
                GivenImage(frame, picture, shape[0]), encoders, generator
            )
    start = {}
    if sources.strength:
        latents = encoders.encode_clip(media[VIDEO])
        draws = spec.predictor.family.samples_video_latents
        start[VIDEO] = latents.sample(generator) if draws else latents["mean"]
        if spec.audio_ae:
            audio = spec.audio_ae.latent_shape(shape[0] / fps)
            start[AUDIO] = encoders.encode_audio(media[AUDIO], audio)
    return {name: here.upload(tensor) for name, tensor in conditions.items()}, start
