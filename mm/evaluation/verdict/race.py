"""The rule that picks a model. Rounds add prompts, and each drops the models that clearly lose."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

from mm.evaluation.metrics import Figures
from mm.evaluation.verdict.scores import LEAST_LEARNED, Score, score_of

Entrant = TypeVar("Entrant")

ERROR = 0.05  # the chance that one of several equal models wins, over all comparisons and rounds
SMALLEST_LEAD = 0.05  # A smaller share of the leader's score is not worth choosing by.
_FIRST_ROUND = 6


def rounds_up_to(prompts: int) -> list[int]:
    """The number of prompts after each round. It doubles, bar a last round that would be small."""
    doubling = (_FIRST_ROUND * 2**number for number in range(prompts.bit_length()))
    return [*(count for count in doubling if count <= 0.75 * prompts), prompts]


def corrected_level(comparisons: int) -> float:
    """Of two-sided intervals whose lower ends all hold, but for `ERROR`, by Bonferroni's bound."""
    return 1 - 2 * ERROR / max(2, comparisons)


class Standing(NamedTuple):
    """Where a model stood after its last round."""

    prompts: int
    figures: Figures
    score: Score
    leader: Score  # of that round


@dataclass
class Result(Generic[Entrant]):
    learned: str  # the figure that stood for what a model learned
    level: float
    standings: dict[Entrant, Standing]
    left: list[Entrant]  # those that were not dropped, the leader first

    @property
    def leading(self) -> Standing:
        return self.standings[self.left[0]]

    @property
    def beats_base(self) -> bool:
        score = self.leading.score
        is_worthwhile = score.value >= LEAST_LEARNED[self.learned]
        return is_worthwhile and score.value > score.over(None).margin_at(self.level)

    @property
    def may_beat_base(self) -> bool:
        scores = (self.standings[entrant].score for entrant in self.left)
        least = LEAST_LEARNED[self.learned]
        return any(s.value + s.over(None).margin_at(self.level) >= least for s in scores)

    def more_prompts(self) -> int | None:
        """About how many more would settle it. None if no number of them would, or is known to."""
        leading = self.leading
        score = leading.score
        if self.beats_base:
            leads = [score.over(self.standings[entrant].score) for entrant in self.left[1:]]
            smallest = SMALLEST_LEAD * score.value
            leads = [lead for lead in leads if lead.value + lead.margin_at(self.level) > smallest]
        else:
            leads = [score.over(None)]
            smallest = LEAST_LEARNED[self.learned]
        growth = 0.0
        for lead in leads:
            room = max(lead.value, smallest) ** 2 - lead.over_clips.margin_at(self.level) ** 2
            margin = lead.over_prompts.margin_at(self.level)
            if room <= 0 or math.isinf(margin):
                return None
            growth = max(growth, margin**2 / room)
        return max(1, math.ceil(leading.prompts * (growth - 1))) if leads else 0


def clearly_leads(first: Score, second: Score, level: float) -> bool:
    lead = first.over(second)
    return lead.value > max(lead.margin_at(level), SMALLEST_LEAD * abs(first.value))


def race(
    entrants: Sequence[Entrant],
    judge: Callable[[Sequence[Entrant], int], list[Figures]],
    rounds: Sequence[int],
    learned: str,
    level: float,
) -> Result[Entrant]:
    """`judge` gives the figures of some of the entrants on the first so many prompts."""
    result = Result(learned, level, {}, list(entrants))
    for prompts in rounds:
        figures = dict(zip(result.left, judge(result.left, prompts), strict=True))
        scores = {entrant: score_of(found, learned) for entrant, found in figures.items()}
        ranked = sorted(scores, key=lambda entrant: -scores[entrant].value)
        leader = scores[ranked[0]]
        for entrant in ranked:
            result.standings[entrant] = Standing(prompts, figures[entrant], scores[entrant], leader)
        result.left = [e for e in ranked if not clearly_leads(leader, scores[e], level)]
        # One round is too little to say what the winner lost.
        is_settled = result.beats_base and result.more_prompts() == 0
        if prompts > rounds[0] and (is_settled or not result.may_beat_base):
            break
    return result
