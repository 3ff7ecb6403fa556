"""`data.stages`: the smaller clip sizes that a run trains at first."""

import math
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from mm.config.keys import fixed
from mm.config.values import MAX_COUNT, Frames, Rate, Section, Shape, Side


def _step_or_share(value: Any) -> int | float:
    if str(value) == "1.0":
        raise ValueError("should be below 1 as a share of the run, or 1 for the first step")
    with suppress(ValueError, TypeError, OverflowError):
        number = float(value)
        if 0 < number < 1:
            return number
        if number.is_integer() and 1 <= number <= MAX_COUNT and not isinstance(value, bool):
            return int(number)
    raise ValueError("should be a step, or a share of the run between 0 and 1")


class StageConfig(Section):
    until: Annotated[int | float, BeforeValidator(_step_or_share)] = Field(
        description="The stage's last step. Below 1, it is a share of the run."
    )
    frames: Frames | None = fixed(None, "The most frames in a clip.")
    height: Side | None = fixed(None, "A clip's height. Other buckets take the same area.")
    width: Side | None = fixed(None, "A clip's width. Other buckets take the same area.")
    scale: Annotated[Rate, Field(le=1)] | None = fixed(
        None, "A factor on every height and width, rounded to what the model takes."
    )

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.scale and (self.height or self.width):
            raise ValueError("data.stages: give a stage a scale, or a height and width, not both")
        if not (self.frames or self.height or self.width or self.scale):
            raise ValueError("data.stages: a stage needs frames, height, width or scale")
        return self

    def __repr__(self) -> str:
        """As the user would write it, for messages."""
        given = self.model_dump(exclude_none=True).items()
        return "{" + ", ".join(f"{name}: {value}" for name, value in given) + "}"

    def shrink(self, bucket: Shape, usual: tuple[int, int], multiples: Shape) -> Shape:
        """A bucket's shape in this stage. `usual` is the run's own height and width.

        A bucket of any other size keeps its proportions, so that it shows the same picture.
        """
        frames, height, width = bucket
        frames = min(frames, self.frames or frames)
        scale = self.scale or 1.0
        if self.height or self.width:
            size = self.height or usual[0], self.width or usual[1]
            if (height, width) == usual and size[0] <= height and size[1] <= width:
                return frames, *size
            scale = min(1.0, math.sqrt(math.prod(size) / (height * width)))
        return frames, _rounded(height * scale, multiples[1]), _rounded(width * scale, multiples[2])


def _rounded(side: float, multiple: int) -> int:
    return multiple * max(1, math.floor(side / multiple + 0.5))


def _in_order(stages: Sequence[StageConfig]) -> Sequence[StageConfig]:
    if len({stage.until < 1 for stage in stages}) > 1:
        raise ValueError("should give every until as a step, or every one as a share")
    for earlier, later in pairwise(stages):
        if later.until <= earlier.until:
            raise ValueError(f"should be in order, but until={later.until} follows {earlier.until}")
    return stages


Stages = Annotated[
    list[StageConfig],
    Field(max_length=16),
    BeforeValidator(lambda stages: [] if stages is None else stages),
    AfterValidator(_in_order),
]
