"""Pruned MiniMax H3, in which a small table over the timestep replaces the time embedder.

The AdaLN layers depend on the timestep alone, and hold 13 B of the full model's 33 B weights. Here
each takes a row of that table, which is 8 wide in the published files. As in ComfyUI, the table and
those layers stay in fp32.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from mm.device import current
from mm.families.minimax_h3.predictor import MiniMaxH3, MiniMaxH3Block
from mm.nn.wrapping import Forward, wrap_forward

TABLE = "adaln_t_table"


def interpolate(table: Tensor, times: Tensor) -> Tensor:
    """The rows of `table` are evenly spaced over the times 0..1. Returns a row for each time."""
    places = times.clamp(0, 1) * (len(table) - 1)
    before = places.floor().clamp(max=len(table) - 2)
    rows = before.long()
    return table[rows].lerp(table[rows + 1], (places - before)[:, None])


class PrunedBlock(MiniMaxH3Block):
    def modulations(self, time: Tensor) -> Tensor:
        device = current().type
        # FSDP2 gathers the weights that train in the run's precision.
        in_fp32 = self.adaln_proj.linear.bias.dtype == torch.float32
        if not (in_fp32 and torch.is_autocast_enabled(device)):
            return super().modulations(time)
        dtype = torch.get_autocast_dtype(device)
        with current().autocast(torch.float32):
            return super().modulations(time).to(dtype)


class PrunedMiniMaxH3(MiniMaxH3):
    block_class: ClassVar = PrunedBlock
    fp32_matrices = ("adaln_proj.linear",)

    def __init__(self, config: Any, model: Any) -> None:
        del model.time_proj, model.time_embedder
        shape = (config.time_table_rows, config.time_embed_dim)
        model.register_parameter(TABLE, nn.Parameter(torch.empty(shape, device="meta")))
        super().__init__(config, model)
        wrap_forward(model.norm_out.linear, _without_autocast)

    def embed_times(self, times: Tensor) -> Tensor:
        """The table gets no gradient. A step would move only the rows of its own timesteps, and
        so make the curve rough."""
        return interpolate(getattr(self, TABLE).detach(), times)


def _without_autocast(forward: Forward) -> Forward:
    def run(layer: nn.Module, time: Tensor) -> Tensor:
        with current().autocast(torch.float32):
            return forward(layer, time)

    return run
