"""A model that is published in two forms, a full one and a pruned one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

from mm.weights.location import Location


class Forms(ABC):
    """The forms differ in the input of their AdaLN layers, which depends on the timestep alone.

    A form's curve is that input at each of a fixed series of times, [times, width].

    Attributes:
        adaln_layers: Matches our names of those layers.
        time_layers: Matches the layers that make the curve in either form, with "_" in place of
            ".". Each form lacks the other's.
        other_key: The config key that names the other form's weights.
        embedder: The module that makes the full form's curve.
        projects: Whether frozen AdaLN layers may be projected onto this model's curve.
        projection_key: The config key that forbids that.
    """

    adaln_layers: ClassVar[str]
    time_layers: ClassVar[str]
    other_key: ClassVar[str]
    embedder: ClassVar[str]
    projection_key: ClassVar[str]
    projects: bool

    def is_adaln(self, layer: str) -> bool:
        return bool(re.search(self.adaln_layers, layer))

    def makes_curve(self, layer: str) -> bool:
        return bool(re.search(self.time_layers, layer.replace(".", "_")))

    @abstractmethod
    def curve(self, weights: Location) -> Tensor:
        """That of the model whose files these are."""

    @abstractmethod
    def curve_from(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """That of a full model whose `embedder` has these weights, by their whole names."""

    @abstractmethod
    def other_curve(self, weights: Location, width: int) -> Tensor | None:
        """That of the other form of this model, which is `width` wide. None if none is at hand."""
