"""Stratified timesteps: a run's samples take quantiles that spread evenly over the distribution."""

import torch

from mm.common.seeding import derive

_BITS = 63
_GOLDEN = 0x4F1BBCDCBFA53E0B  # (sqrt(5) - 1) / 2, in units of 2 ** -63


class StratifiedGenerator(torch.Generator):
    """A sample's generator, which also holds the quantile of its timestep."""

    quantile: float


def stratified_generator(run_seed: int, index: int) -> StratifiedGenerator:
    """For the sample with this index in its run.

    The quantiles advance by the golden ratio, so any stretch of samples covers 0..1 evenly, within
    a step and across steps. The run's seed gives the offset, so each quantile alone is uniform.
    """
    place = (derive(run_seed, "timesteps") + index * _GOLDEN) % 2**_BITS
    generator = StratifiedGenerator()
    generator.quantile = (place >> (_BITS - 53)) / 2**53
    return generator
