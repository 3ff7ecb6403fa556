"""The `sora` recipe with a Huber loss. From this folder:

mm train wan2.1-t2v-1.3b data.path=clips recipe=huber:HuberRecipe options.delta=0.5
"""

import torch.nn.functional as F
from pydantic import PositiveFloat
from torch import Tensor

from mm.plugins import NoisedBatch, Section, SoraRecipe


class HuberRecipe(SoraRecipe):
    class Options(Section):
        delta: PositiveFloat = 1.0  # larger errors count linearly

    def loss(self, prediction: Tensor, batch: NoisedBatch) -> Tensor:
        target = batch.target
        error = F.huber_loss(prediction, target.values, reduction="none", delta=self.options.delta)
        return target.reduce(error)
