"""The `conditions` section: how often a training sample is given each kind of condition."""

from itertools import product
from typing import Self

from pydantic import ConfigDict, Field, model_validator

from mm.common.seeding import uniform
from mm.config.keys import tunable
from mm.config.values import Frames, Section, Share

Kinds = frozenset[str]
NO_KINDS = Kinds()
# The kinds that mm reads as pixels: from the clip itself, or from files that a manifest names.
# A conditioner may take any other name too.
FRAME_KINDS = ("first_frame", "last_frame", "extend")
FILE_KINDS = ("control", "mask", "reference")
MEDIA_KINDS = (*FRAME_KINDS, *FILE_KINDS)
# A sample's files each have a slot: their kind, with a number for any reference after the first.
MAX_REFERENCES = 12
REFERENCE_SLOTS = ("reference", *(f"reference.{place}" for place in range(1, MAX_REFERENCES)))
CONDITION_SLOTS = (*FILE_KINDS, *REFERENCE_SLOTS[1:])
# A row may also name files that are no condition: where its loss counts, and its sound.
LOSS_MASK = "loss_mask"
AUDIO_FILE = "audio"
# A run's fingerprint depends on each slot's place, so a new one goes at the end.
FILE_SLOTS = (*CONDITION_SLOTS, LOSS_MASK, AUDIO_FILE)
SOUND_SUFFIX = ".sound"  # after a reference's slot, for its sound
# This section's other keys, and the other arguments of `generate` and `SoRAModel.encode`.
RESERVED_NAMES = (
    *("first_and_last", "extend_frames", "prompt", "negative_prompt", "image", "last_image"),
    *("video", "audio", "strength", "frames", "height", "width", "fps", "steps", "guidance"),
    *("seed", "step_cache", "return_sound", "clip", "caption", "sound", "start", LOSS_MASK),
)
_ROUNDING = 1e-6


def kind_of(name: str) -> str:
    """The kind of condition that a slot, or the sound in it, belongs to."""
    return "reference" if name.removesuffix(SOUND_SUFFIX) in REFERENCE_SLOTS else name


class ConditionsConfig(Section):
    """A sample gets at most one of the first four. Every other kind is drawn independently.

    A kind of a plug-in's own is a key here too, and is 1 when left out.
    """

    model_config = ConfigDict(extra="allow")
    __pydantic_extra__: dict[str, Share | None] = Field(init=False)

    first_frame: Share = tunable(0.0, "The share of samples that are given their first frame.")
    last_frame: Share = tunable(0.0, "The share that are given their last frame.")
    first_and_last: Share = tunable(0.0, "The share that are given both.")
    extend: Share = tunable(0.0, "The share that are given their first frames, to extend.")
    extend_frames: Frames | None = tunable(None, "How many frames that is; by default, half.")
    control: Share | None = tunable(None, "The share given their `control_path`; by default, 1.")
    mask: Share | None = tunable(None, "The share given their `mask_path`; by default, 1.")
    reference: Share | None = tunable(None, "The same for `reference_path`.")

    @model_validator(mode="after")
    def _exclusive(self) -> Self:
        if (total := self.of_frames) > 1 + _ROUNDING:
            raise ValueError(
                "conditions.first_frame, last_frame, first_and_last and extend exclude each other, "
                f"so they can add up to 1, and not to {total:g}"
            )
        return self

    def of(self, kind: str) -> float | None:
        """The probability of a kind, or None if it is left out."""
        return dict(self).get(kind)

    @property
    def of_frames(self) -> float:
        """The probability that a sample is given any of its own frames."""
        return self.first_frame + self.last_frame + self.first_and_last + self.extend

    def _draws(self) -> dict[int | str, list[tuple[Kinds, float]]]:
        """Each independent draw's outcomes and their probabilities, by the label of its seed."""
        draws: dict[int | str, list[tuple[Kinds, float]]] = {}
        draws[0] = [
            (Kinds({"first_frame"}), self.first_frame),
            (Kinds({"last_frame"}), self.last_frame),
            (Kinds({"first_frame", "last_frame"}), self.first_and_last),
            (Kinds({"extend"}), self.extend),
        ]
        for label, kind in enumerate(FILE_KINDS, 1):
            draws[label] = [(Kinds({kind}), getattr(self, kind) or 0.0)]
        for kind, probability in (self.model_extra or {}).items():
            draws[kind] = [(Kinds({kind}), probability or 0.0)]
        for outcomes in draws.values():
            rest = 1 - sum(probability for _, probability in outcomes)
            outcomes[:] = [outcome for outcome in outcomes if outcome[1]]
            if rest > _ROUNDING:
                outcomes.append((NO_KINDS, rest))
        return draws

    def draw(self, seed: int) -> Kinds:
        """The kinds that the sample with this seed gets, as far as its row has them."""
        drawn = NO_KINDS
        for label, outcomes in self._draws().items():
            left = uniform(seed, "condition", label)
            for kinds, probability in outcomes:  # noqa: B007
                if (left := left - probability) < 0:
                    break
            drawn |= kinds
        return drawn

    def outcomes(self) -> set[Kinds]:
        """All that `draw` can give."""
        combinations = product(*self._draws().values())
        return {NO_KINDS.union(*(kinds for kinds, _ in drawn)) for drawn in combinations}

    @property
    def kinds(self) -> Kinds:
        """The kinds that `draw` can give."""
        return NO_KINDS.union(*self.outcomes())
