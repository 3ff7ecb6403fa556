"""From what was measured on each clip to the figures of a set of clips."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from mm.evaluation.statistics import Estimate, energy_distance, mean

LOWER, HIGHER, AS_REAL = "lower is better", "higher is better", "compare to real"
_PARTS = ("looks", "movement")


class Metric(NamedTuple):
    title: str
    aim: str
    meaning: str


METRICS = {
    "val_loss": Metric("Validation loss", LOWER, "The diffusion loss on the held-out clips."),
    "distance": Metric(
        "Distance", LOWER, "The energy distance to the real clips: 0 if they cannot be told apart."
    ),
    "distance_looks": Metric("Distance in looks", LOWER, "The part of it from single frames."),
    "distance_movement": Metric(
        "Distance in movement", LOWER, "The part of it from how frames change."
    ),
    "text_alignment": Metric("Text alignment", HIGHER, "The cosine between frames and prompt."),
    "flicker": Metric("Flicker", AS_REAL, "Change of a pixel that the next frame undoes."),
    "motion": Metric("Motion", AS_REAL, "Change of a pixel that lasts."),
    "subject_consistency": Metric(
        "Subject consistency", AS_REAL, "Each frame's cosine to the first and the one before."
    ),
    "diversity": Metric("Diversity", AS_REAL, "The distance between two clips of one prompt."),
    "nearest_distance": Metric(
        "Nearest training clip",
        AS_REAL,
        "The distance to it. Far below the real clips' is copying.",
    ),
}
Figures = dict[str, Estimate]  # by name, without those that cannot be computed


class Measured(NamedTuple):
    """A set of clips. Those of one group share their prompt, and are not independent."""

    clips: Sequence[Mapping[str, Tensor]]
    groups: np.ndarray

    def stacked(self, name: str) -> Tensor:
        return torch.stack([clip[name] for clip in self.clips]).double()

    def distances(self, other: "Measured", parts: Sequence[str] = _PARTS) -> np.ndarray:
        held = (part for part in parts if part in self.clips[0])  # stills have no movement
        each = [torch.cdist(self.stacked(part), other.stacked(part)) for part in held]
        return torch.stack(each).sum(0).numpy()


def figures_of(sampled: Measured, real: Measured | None, train: Measured | None) -> Figures:
    found: dict[str, Estimate | None] = {}
    if real:
        apart = {f"distance_{part}": [part] for part in _PARTS if "movement" in sampled.clips[0]}
        for name, parts in {"distance": _PARTS, **apart}.items():
            within = sampled.distances(sampled, parts), real.distances(real, parts)
            found[name] = energy_distance(
                sampled.distances(real, parts), within, (sampled.groups, real.groups)
            )
    for name in METRICS.keys() & sampled.clips[0].keys():
        found[name] = mean(sampled.stacked(name).numpy(), sampled.groups)
    found["diversity"] = diversity(sampled)
    if train:
        found["nearest_distance"] = mean(sampled.distances(train).min(1), sampled.groups)
    return {name: estimate for name, estimate in found.items() if estimate}


def diversity(sampled: Measured) -> Estimate | None:
    first, second = np.nonzero(np.triu(sampled.groups[:, None] == sampled.groups, 1))
    return mean(sampled.distances(sampled)[first, second], sampled.groups[first])
