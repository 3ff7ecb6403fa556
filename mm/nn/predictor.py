"""What every predictor offers."""

from abc import ABC, abstractmethod

from torch import Tensor

from mm.nn.features import Tensors
from mm.nn.model import Model
from mm.nn.states import Hidden, Inputs


class Predictor(Model, ABC):
    """The network that trains. Its parameters have the names that diffusers gives them."""

    @abstractmethod
    def forward(self, inputs: Inputs | Hidden) -> Tensor | Tensors | Hidden:
        """Returns the prediction or, before the last pipeline stage, what the next one takes.

        A prediction is a tensor like the video's latents, or such a tensor for each stream by name.
        """
