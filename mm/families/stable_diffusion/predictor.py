"""Stable Diffusion's predictor, which is diffusers' own UNet."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from mm.common.errors import UserError, first_line
from mm.nn.predictor import Predictor
from mm.nn.states import Hidden, Inputs


class UNet(Predictor):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        from diffusers import UNet2DConditionModel

        super().__init__()
        try:
            unet = UNet2DConditionModel.from_config(dict(settings))
        except ValueError as error:
            raise UserError(f"predictor: {first_line(error)}") from None
        # Its layers become ours, so that their names gain no prefix.
        self._modules = unet._modules
        self.run = unet.forward
        # Without dropout, recompute need not read the random state, which a CUDA graph forbids.
        for block in self.own_blocks():
            block.draws_nothing = True

    def named_blocks(self) -> Mapping[str, nn.Module]:
        kinds = ("ResnetBlock2D", "Transformer2DModel")
        return {name: m for name, m in self.named_modules() if _kind(m) in kinds}

    def usual_lora_targets(self) -> set[str]:
        return {name for name, _ in self.named_modules() if ".transformer_blocks." in name}

    def forward(self, inputs: Inputs | Hidden) -> Tensor:
        assert isinstance(inputs, Inputs)
        text = inputs.text[0].states.float()
        return self.run(inputs.latents[:, :, 0], inputs.timesteps, text).sample[:, :, None]


def _kind(module: nn.Module) -> str:
    return type(module).__name__.removeprefix("FSDP")  # sharding subclasses a module
