"""Moving a noised batch along flow matching's straight lines."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

from mm.nn.features import VIDEO, Tensors
from mm.nn.states import Inputs
from mm.recipes.noising import NoisedBatch
from mm.sampling.rollout import euler, rollout


def per_sample(values: Tensor) -> Tensor:
    """From [B] to what broadcasts to latents."""
    return values.view(-1, 1, 1, 1, 1)


class Point(NamedTuple):
    """A micro-batch on its way from noise to clips. What was given clean never changes."""

    start: NoisedBatch
    start_level: Tensor  # [B]
    latents: Tensor
    level: Tensor  # [B]

    @classmethod
    def at(cls, batch: NoisedBatch, level: Tensor) -> "Point":
        return cls(batch, level, batch.inputs.latents, level)

    @property
    def inputs(self) -> Inputs:
        inputs, mask = self.start.inputs, self.start.target.mask
        latents = self.latents if mask is None else self.latents.where(mask > 0, inputs.latents)
        # Frames that are given clean have timestep zero, and so keep it.
        times = (
            inputs.timesteps.reshape(len(latents), -1) * (self.level / self.start_level)[:, None]
        )
        return inputs._replace(latents=latents, timesteps=times.view_as(inputs.timesteps))

    def steps(
        self, predict: Callable[[Inputs], Tensor], levels: Tensor
    ) -> Iterator[tuple[Tensor, "Point"]]:
        """Euler steps through the levels [steps + 1, B], of which the first are this point's.

        Yields each step's velocity, and the point that it reaches.
        """

        def velocity(latents: Tensors, index: int) -> Tensors:
            point = self._replace(latents=latents[VIDEO], level=levels[index])
            return {VIDEO: predict(point.inputs)}

        transitions = rollout(velocity, {VIDEO: euler(levels)}, {VIDEO: self.latents})
        for transition, level in zip(transitions, levels[1:], strict=True):
            reached = self._replace(latents=transition.next_latents[VIDEO], level=level)
            yield transition.prediction[VIDEO], reached

    def clean(self, velocity: Tensor) -> Tensor:
        """Where that velocity leads."""
        return self.latents - per_sample(self.level) * velocity
