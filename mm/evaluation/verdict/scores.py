"""One number for a model: what it learned, times a factor of at most 1 for each thing it lost.

Some factors come from the prompts and others from the held-out clips. The two are independent, so
a score keeps an estimate for each, and their errors add as squares.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mm.evaluation.metrics import Figures
from mm.evaluation.statistics import Estimate, combined

_CERTAIN = Estimate(1.0, np.ones(2), 1)


class Penalty(NamedTuple):
    """A factor that is 1 until a figure is `allowed`, and falls to `least` where it is `worst`."""

    allowed: float
    worst: float
    least: float

    def factor(self, figure: Estimate) -> Estimate:
        def ramp(values: np.ndarray) -> np.ndarray:
            severity = np.clip((values - self.allowed) / (self.worst - self.allowed), 0, 1)
            return 1 - (1 - self.least) * severity

        return combined(ramp, figure)

    def is_proven(self, figure: Estimate, level: float) -> bool:
        excess = math.copysign(1, self.worst - self.allowed) * (figure.value - self.allowed)
        return excess > figure.margin_at(level)


# A video without motion is useless. A LoRA that leaks or copies is still better than none.
OVER_PROMPTS = {
    "motion": Penalty(0.8, 0.2, 0.0),
    "diversity": Penalty(0.4, 0.0, 0.25),
    "prompt_effect": Penalty(0.4, 0.0, 0.25),
    "sound": Penalty(0.6, 0.0, 0.25),
    "drift": Penalty(0.1, 0.5, 0.6),
    "copying": Penalty(0.2, 1.0, 0.5),
}
# These are the falls of the held-out losses, as shares of the largest fall of any model.
OVER_CLIPS = {"picture_fit": Penalty(0.8, -0.8, 0.5), "sound_fit": Penalty(0.8, 0.0, 0.5)}
PENALTIES = OVER_PROMPTS | OVER_CLIPS

# The figures that can stand for what a model learned, with the least that counts as anything.
LIKENESS, LOSS_FALL = "likeness", "loss_fall"
LEAST_LEARNED = {LIKENESS: 0.05, LOSS_FALL: 0.02}
LEAST_SURVIVAL = 0.8  # of an update in the merge, below which it counts as rounded away


class Difference(NamedTuple):
    over_prompts: Estimate
    over_clips: Estimate

    @property
    def value(self) -> float:
        return self.over_prompts.value

    def margin_at(self, level: float) -> float:
        return math.hypot(self.over_prompts.margin_at(level), self.over_clips.margin_at(level))


class Score(NamedTuple):
    """The same value twice: with each prompt left out, and with each held-out clip left out."""

    over_prompts: Estimate
    over_clips: Estimate
    factors: Mapping[str, float]  # by figure, with what it learned first

    @property
    def value(self) -> float:
        return self.over_prompts.value

    def over(self, other: "Score | None") -> Difference:
        """Its lead over another model on the same prompts, or over the base, which scores 0."""
        if other is None:
            return Difference(self.over_prompts, self.over_clips)
        return Difference(
            _lead(self.over_prompts, other.over_prompts), _lead(self.over_clips, other.over_clips)
        )


def _lead(first: Estimate, second: Estimate) -> Estimate:
    if len(first.left_out) == len(second.left_out):
        return combined(np.subtract, first, second)
    # One of them has no figures of this kind, and so is a constant.
    if len(first.left_out) > len(second.left_out):
        return combined(lambda values: values - second.value, first)
    return combined(lambda values: first.value - values, second)


def score_of(figures: Figures, learned: str) -> Score:
    factors = {learned: figures[learned]}
    factors |= {
        name: PENALTIES[name].factor(figures[name]) for name in PENALTIES if name in figures
    }
    of_clips = {LOSS_FALL, *OVER_CLIPS}
    prompts = _product([factor for name, factor in factors.items() if name not in of_clips])
    clips = _product([factor for name, factor in factors.items() if name in of_clips])
    return Score(
        combined(lambda values: values * clips.value, prompts),
        combined(lambda values: values * prompts.value, clips),
        {name: factor.value for name, factor in factors.items()},
    )


def _product(factors: list[Estimate]) -> Estimate:
    """Only some clips may have sound. Leaving out one of the others changes nothing for it."""
    factors = factors or [_CERTAIN]
    groups = max(len(factor.left_out) for factor in factors)

    def padded(factor: Estimate) -> Estimate:
        rest = np.full(groups - len(factor.left_out), factor.value)
        return factor._replace(left_out=np.append(factor.left_out, rest))

    return combined(lambda *values: np.prod(values, axis=0), *map(padded, factors))
