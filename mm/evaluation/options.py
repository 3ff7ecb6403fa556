"""The flags of `mm eval`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mm.common.errors import UserError

FEATURES = "facebook/dinov2-small"
MAX_MODELS = 100
MAX_PROMPTS, MAX_SAMPLES, MAX_TRAIN_CLIPS = 2000, 100, 20_000
MAX_VIDEOS = 10_000  # of one model: distances are kept for every pair of them


@dataclass(frozen=True)
class Options:
    data: Path | None  # Without any, the judged run's own.
    output: Path
    overrides: Sequence[str] = ()
    prompts: Path | None = None
    max_prompts: int | None = None  # 32 captions, or the whole of a file
    samples: int = 2  # of each prompt
    seed: int = 0
    steps: int | None = None
    guidance: float | None = None
    step_cache: float = 1
    negative_prompt: str | None = None
    ema: bool = False
    lora: Sequence[str] = ()
    features: str = FEATURES
    text_model: str | None = None
    train_data: Path | None = None
    train_clips: int = 1000
    all_checkpoints: bool = False
    config: Path | None = None
    merge: bool | None = None  # By default, where `as_used` is so for another reason.
    other_prompts: Path | None = None

    @property
    def as_used(self) -> bool:
        """Whether a LoRA run is judged as its exported file, on the base that is given."""
        return bool(self.all_checkpoints or self.config or self.merge)

    @property
    def merges(self) -> bool:
        """Whether adapters are merged into the weights as ComfyUI merges them."""
        return self.as_used and self.merge is not False

    def __post_init__(self) -> None:
        for flag, value, least, most in (
            ("--max-prompts", self.max_prompts, 1, MAX_PROMPTS),
            ("--samples", self.samples, 1, MAX_SAMPLES),
            ("--train-clips", self.train_clips, 0, MAX_TRAIN_CLIPS),
            ("--seed", self.seed, -(2**62), 2**62),
        ):
            if value is not None and not least <= value <= most:
                raise UserError(f"{flag} {value} must be between {least} and {most}.")
