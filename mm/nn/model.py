"""What any module offers so that a network can be built from it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from mm.nn.layers import TokenWise
from mm.weights.shards import Shard

OWN_ADAPTER = "default"  # as peft names it
TRAINING_ADAPTER = "training_adapter"  # a layer's child, which no file or checkpoint holds
_ADAPTER = re.compile(r"(\.(?:lora_[AB]|lora_growth|lokr_w[12]))\.(\w+)(?=\.)")


class Model(nn.Module):
    """Written for one device. Its `forward` takes one argument."""

    pre_process = post_process = True  # whether it is a pipeline's first stage, and its last
    adapter: str | None = OWN_ADAPTER  # the one in use, if it has any
    fp32_matrices: tuple[str, ...] = ()  # a block's layers that are never held rounded
    merged_updates: Sequence[Any] = ()  # what `lora.training_adapters` added to its parameters

    def use_adapter(self, name: str | None) -> None:
        """For running, and for `named_weights`. None leaves the base alone."""
        for module in self.modules() if name != self.adapter else ():
            if hasattr(type(module), "adapter"):
                module.adapter = name  # type: ignore[assignment]

    def named_blocks(self) -> Mapping[str, nn.Module]:
        """The units of sharding, recompute and compilation that this stage holds, in order."""
        return {}

    def own_blocks(self) -> list[Any]:
        return list(self.named_blocks().values())

    def named_weights(self) -> dict[str, nn.Parameter]:
        """The parameters by their names in a checkpoint, without what peft's wrappers add."""
        return {
            _ADAPTER.sub(r"\1", name.replace(".base_layer.", ".")): weight
            for name, weight in self.named_parameters()
            if f".{TRAINING_ADAPTER}." not in name
            if not (found := _ADAPTER.search(name)) or found[2] == self.adapter
        }

    def shards(self, prefix: str = "") -> dict[str, Shard]:
        return {prefix + name: Shard.of(weight) for name, weight in self.named_weights().items()}

    def usual_lora_targets(self) -> set[str]:
        """The attention and feed-forward layers."""
        return set()

    def chunk_feed_forwards(self, count: int) -> None:
        for block in self.own_blocks():
            for module in block.modules():
                if isinstance(module, TokenWise):
                    module.chunks = count

    def store_matrices_in(self, dtype: torch.dtype) -> None:
        """For weights that are not trained. Norms and embedders are small, and stay in fp32."""
        for block in self.own_blocks():
            for name, module in block.named_modules():
                if isinstance(module, nn.Linear) and name not in self.fp32_matrices:
                    module.to(dtype)
