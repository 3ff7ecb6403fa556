"""The settings of `mm prepare`. Each is a flag. This module loads quickly, for `--help`."""

from dataclasses import dataclass, field, fields
from typing import Any

from mm.common.errors import UserError

USUAL_HELD_OUT = 0.05
INSTRUCTION = (
    "These are frames of one video, in order. Describe it in one or two sentences: the subject, "
    "what it does, and the setting."
)
STILL_INSTRUCTION = "Describe this picture in one or two sentences: the subject and the setting."
CONTROLS = ("edges", "depth")
# All three have the Apache 2.0 licence, which the larger Depth Anything V2 models do not.
DEPTH_MODEL = "depth-anything/Depth-Anything-V2-Small-hf"
DETECTOR = "facebook/detr-resnet-50"
SEGMENTER = "facebook/sam2.1-hiera-tiny"


def _flag(default: float | None, most: float, meaning: str, least: float = 0) -> Any:
    return field(default=default, metadata={"help": meaning, "range": (least, most)})


@dataclass(frozen=True)
class Options:
    captioner: str | None = None
    instruction: str | None = None
    control: str | None = None
    depth_model: str | None = None
    mask: str | None = None
    detector: str | None = None
    segmenter: str | None = None
    transcriber: str | None = None
    language: str | None = None
    mask_rate: float = _flag(4.0, 1000, "frames a second in which --mask looks", least=0.5)
    mask_threshold: float | None = _flag(
        None, 1, "the detector's least score for --mask (default: by its type)", least=0.1
    )
    caption_frames: int = _flag(3, 64, "frames that the captioner sees", least=1)
    caption_tokens: int = _flag(96, 4096, "the longest caption", least=1)
    held_out: float | None = _flag(
        None, 0.9, f"the share of clips for validation (default: as before, or {USUAL_HELD_OUT})"
    )
    cut_ratio: float = _flag(2.25, 1e9, "a cut changes the picture this many times its neighbours")
    cut_contrast: float = _flag(15.0, 1e9, "and by at least this many levels of 255")
    min_seconds: float | None = _flag(
        None, 1e6, "drop shorter spans (default: 1, or what is too short for a stated length)"
    )
    min_brightness: float = _flag(
        16.0, 255, "black: a quarter of the frames have nothing as bright"
    )
    min_motion: float = _flag(3.0, 255, "frozen: usually, no place changes by this many levels")
    max_blur: float = _flag(4.5, 1e9, "blurred: the sharpest edges are wider, in pixels at 360p")
    max_upscale: float = _flag(2.0, 1e9, "too small: it would be enlarged more than this")
    min_difference: float = _flag(0.6, 1, "duplicate: it differs less from a better clip")
    bar_level: float = _flag(24.0, 255, "black bars are darker than this; 0 keeps them")

    @property
    def labels(self) -> list[str]:
        """Those of `mask`, which commas divide."""
        labels = (self.mask or "").casefold().replace("_", " ").split(",")
        return sorted({" ".join(label.split()) for label in labels} - {""})

    @property
    def runs_models(self) -> bool:
        return bool(self.captioner or self.mask or self.transcriber or self.control == "depth")

    def said(self, name: str) -> str:
        return f"{flag(name)} {getattr(self, name):g}"

    def __post_init__(self) -> None:
        for option in fields(self):
            if option.metadata and (value := getattr(self, option.name)) is not None:
                least, most = option.metadata["range"]
                if not least <= value <= most:
                    raise UserError(
                        f"{flag(option.name)} {value:g} must be between {least} and {most:g}."
                    )
        if self.instruction is not None and not (self.captioner and self.instruction.strip()):
            raise UserError("--instruction needs some text, and a --captioner to follow it.")
        if self.mask is not None and not self.labels:
            raise UserError("--mask needs a label, such as person or dog.")
        for name, needed, is_given in (
            ("depth_model", "--control depth", self.control == "depth"),
            ("detector", "--mask LABEL", self.mask),
            ("segmenter", "--mask LABEL", self.mask),
            ("mask_threshold", "--mask LABEL", self.mask),
            ("language", "--transcriber MODEL", self.transcriber),
        ):
            if getattr(self, name) is not None and not is_given:
                raise UserError(f"{flag(name)} does nothing without {needed}.")


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
