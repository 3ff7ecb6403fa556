"""What `mm sample` is given besides a prompt: checked against the model, read, and encoded."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from mm.common.errors import UserError
from mm.conditioning.given import Given, GivenImage, Row, as_mask
from mm.conditioning.references import extents_in
from mm.config.conditions import FILE_KINDS, Kinds, kind_of
from mm.config.values import Shape
from mm.data.condition_files import read_condition_file
from mm.device import current
from mm.encoders.frozen import Encoders, as_bytes, as_floats, as_picture
from mm.families.spec import ModelSpec
from mm.loading.conditions import refusal
from mm.media.alignment import stretch_to
from mm.media.inputs import Input
from mm.media.references import Extent, reference_size
from mm.nn.features import AUDIO, NOTHING, VIDEO, Tensors
from mm.sampling.references import listed_references, read_given_references

# Each argument's kind of condition. `video` is none by itself: it is noised, or kept by a mask.
KIND_OF = {
    "image": "first_frame",
    "last_image": "last_frame",
    **{name: name for name in ("extend", "control", "mask", "reference", VIDEO)},
}
_USUAL_STRENGTH = 0.8


class Sources(NamedTuple):
    """What the user gave, on the host. The fields are those of `Given`."""

    media: Tensors = NOTHING  # It holds the video's sound too.
    uncropped: Mapping[str, Image.Image] = {}
    strength: float | None = None  # It is set if sampling starts from the video.
    row: Row = NOTHING
    start: float = 0.0

    def references(self, spec: ModelSpec) -> tuple[Extent, ...]:
        """For the memory plan, if the model takes several."""
        if not (spec.conditioning.several and spec.audio_ae):
            return ()
        return extents_in(self.media, spec.audio_ae.sample_rate)

    @property
    def kinds(self) -> Kinds:
        """The kinds of condition, and `video` if one is given."""
        return Kinds([*map(kind_of, self.media), *self.row]) - {AUDIO}


def read_sources(
    spec: ModelSpec, arguments: Mapping[str, Any], strength: float | None, shape: Shape, fps: float
) -> Sources:
    """Check and read `generate`'s keywords: those in `KIND_OF`, and the conditioners' columns."""
    others = {name: value for name, value in arguments.items() if name not in KIND_OF}
    row = spec.conditioning.checked_row(others)
    sources = {name: arguments[name] for name in KIND_OF if arguments.get(name) is not None}
    if not (references := listed_references(sources.get("reference"))):
        sources.pop("reference", None)
    flags = {KIND_OF[name]: f"--{name.replace('_', '-')}" for name in sources}
    _check(spec, flags, strength, shape[0])
    several: Tensors = NOTHING
    if references and spec.conditioning.several:
        del sources["reference"]
        several = read_given_references(spec, references, shape, fps)
    elif references:
        sources["reference"] = _only_reference(spec, references)
    inputs = {
        KIND_OF[name]: Input(source, flags[KIND_OF[name]], fps, is_mask=name == "mask")
        for name, source in sources.items()
    }
    if VIDEO in inputs and "control" in inputs:
        inputs["control"].line_up_with(inputs[VIDEO])
    if mask := inputs.get("mask"):
        clip = inputs.get(VIDEO) or inputs["control"]
        _check_aligned(mask, clip)
        mask.line_up_with(clip)
    media = {kind: _read(spec, kind, source, shape) for kind, source in inputs.items()}
    media |= several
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
    return Sources(media, uncropped, strength, row)


def _check(spec: ModelSpec, flags: Mapping[str, str], strength: float | None, frames: int) -> None:
    conditioning = spec.conditioning
    for kind, flag in flags.items():
        if kind == VIDEO or kind in conditioning.followed:
            continue
        if kind == "first_frame" and any(c.takes_image for c in conditioning.conditioners):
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
    if lacking := sorted(conditioning.required.intersection(FILE_KINDS) - flags.keys()):
        raise UserError(f"This model needs the condition {lacking[0]}. Give --{lacking[0]}.")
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


def _only_reference(spec: ModelSpec, references: list[Any]) -> Any:
    model = spec.predictor.model_id
    if len(references) > 1:
        raise UserError(f"--reference: {model} takes one, and {len(references)} are given.")
    if isinstance(references[0], tuple):
        raise UserError(f"--reference: {model} takes no sound as a reference.")
    return references[0]


def require_adapter(spec: ModelSpec, kinds: Collection[str]) -> None:
    """For a model that was given no LoRA: refuse the conditions that it follows only with one."""
    needing = spec.conditioning.needs_adapter.intersection(kinds)
    if lacking := sorted(needing - spec.conditioning.drawn):
        kind = lacking[0]
        raise UserError(
            f"--{kind}: this model follows it only with a LoRA that was trained for it. Give one "
            f"with --lora; or, if it is merged into the weights, add conditions.{kind}=1."
        )


def _check_something_is_generated(
    spec: ModelSpec, media: Tensors, flags: Mapping[str, str], shape: Shape
) -> None:
    if "last_frame" not in spec.conditioning.clean_kinds & media.keys():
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
    height, width = mask.size
    rows, columns = video.size
    is_near = abs(width * rows - height * columns) <= 2 * (width + height + rows + columns)
    if not (is_near or stretch_to(mask.size, video.size)):
        raise UserError(
            f"{mask.name} is {width}x{height}, and would not line up with {video.name}, which is "
            f"{columns}x{rows}. Give it the same proportions."
        )


def _read(spec: ModelSpec, kind: str, source: Input, shape: Shape) -> Tensor:
    frames = shape[0]
    size = shape[1:]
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
    here = current()
    media = spec.upload_given(sources.media)
    image = None
    if (frame := sources.media.get("first_frame")) is not None:
        picture = sources.uncropped.get("first_frame") or as_picture(as_bytes(frame[:, 0]))
        image = GivenImage(frame, picture, shape[0])
    given = Given(
        shape,
        spec.latent_shape(shape),
        fps,
        here.torch_device,
        sources.start,
        media,
        sources.row,
        image=image,
        uncropped=sources.uncropped,
        generator=generator,
        audio_ae=spec.audio_ae,
    )
    conditions = spec.conditioning.encode_one(given.only(spec.conditioning.followed), encoders)
    start = {}
    if sources.strength:
        latents = encoders.encode_clip(media[VIDEO])
        draws = spec.predictor.family.samples_video_latents
        start[VIDEO] = latents.sample(generator) if draws else latents["mean"]
        if spec.audio_ae:
            audio = spec.audio_ae.latent_shape(shape[0] / fps)
            if sources.media[AUDIO].any():
                start[AUDIO] = encoders.encode_audio(media[AUDIO], audio)
            else:
                start[AUDIO] = encoders.encode_silence(media[AUDIO].shape, audio)
    return {name: here.upload(tensor) for name, tensor in conditions.items()}, start
