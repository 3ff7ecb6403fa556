"""Moving a noised batch along flow matching's straight lines."""

from typing import NamedTuple

from torch import Tensor

from mm.nn.predictor import Inputs
from mm.recipes.noising import NoisedBatch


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

    def stepped(self, velocity: Tensor, level: Tensor) -> "Point":
        """One Euler step, to that level."""
        return self._replace(
            latents=self.latents + per_sample(level - self.level) * velocity, level=level
        )

    def clean(self, velocity: Tensor) -> Tensor:
        """Where that velocity leads."""
        return self.latents - per_sample(self.level) * velocity
