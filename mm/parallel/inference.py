"""Several ranks on one video: the two prompts of guidance apart, and the tokens split."""

import torch
import torch.distributed as dist
from torch import Tensor

from mm.common.errors import UserError
from mm.distributed.layout import Layout
from mm.distributed.mesh import Mesh
from mm.families.capabilities import refusal
from mm.loading.config import Config
from mm.nn.transformer import Transformer
from mm.transforms.context_parallel import split_tokens


class SamplingMesh:
    def __init__(self, config: Config, ranks: int, prompts: int) -> None:
        """Guidance is split first, since that needs one exchange a step and not two a block."""
        asked = config.parallel.cp
        self.halves = 2 if prompts == 2 and ranks % 2 == 0 and asked != ranks else 1
        self.cp_size = cp = ranks // self.halves
        if cp > 1 and (reason := refusal(config.spec.predictor, "cp", f"parallel.cp={cp}")):
            raise UserError(
                f"{reason} So {ranks} processes cannot share this video. Launch {prompts}, and "
                "leave cp out."
            )
        if asked not in (1, cp):
            raise UserError(
                f"{ranks} process(es) cannot share this video with parallel.cp={asked}. Remove it."
            )
        self.mesh = Mesh(Layout(replicate=self.halves, cp_size=cp), config.parallel.timeout_seconds)
        self._pair = self.mesh.group_along("replicate") if self.halves == 2 else None

    def split(self, predictor: Transformer) -> None:
        split_tokens(predictor, self.mesh.cp_group if self.mesh.distributed else None)

    def own_prompts(self, prompts: range) -> range:
        return prompts[self.mesh.dp_rank :: self.halves]

    def sum_for_prompt(self, values: Tensor) -> Tensor:
        """Collective. The sum over the ranks that run the prompt, and not the negative one."""
        return self.mesh.sum(torch.zeros_like(values) if self.mesh.dp_rank else values)

    def all_prompts(self, prediction: Tensor) -> Tensor:
        if self._pair is None:
            return prediction
        both = [
            torch.empty_like(prediction, memory_format=torch.contiguous_format) for _ in range(2)
        ]
        dist.all_gather(both, prediction.contiguous(), self._pair)
        return torch.cat(both)
