"""LoRA, LoKr and DoRA adapters: what they hold, which layers get one, and merging them."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor, nn

from mm.common.errors import UserError, did_you_mean
from mm.config.blocks import block_numbers
from mm.config.schema import LoraConfig
from mm.nn.model import Model
from mm.nn.transformer import Transformer
from mm.weights.shards import Shard
from mm.weights.source import WeightSource

# How the names of the tensors that train end.
DOWN, UP = "lora_A.weight", "lora_B.weight"
FIRST, SECOND = "lokr_w1.weight", "lokr_w2.weight"
GROWTH = "lora_growth.weight"
TRAINED = (DOWN, UP, FIRST, SECOND, GROWTH)

SHORTEST = 1e-12  # DoRA divides by no row's length that is less
COMFYUI_EPSILON = torch.finfo(torch.float32).eps  # which it adds to a row's length


class Factors(NamedTuple):
    """A layer's weight changes by scale * up @ down."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [outputs, rank]
    scale: float  # alpha / rank

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    def dense(self, device: torch.device) -> Tensor:
        return self.scale * self.up.to(device).float() @ self.down.to(device).float()


class Kronecker(NamedTuple):
    """LoKr."""

    first: Tensor
    second: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.first) * len(self.second), self.first.shape[1] * self.second.shape[1]

    def dense(self, device: torch.device) -> Tensor:
        return torch.kron(self.first.to(device).float(), self.second.to(device).float())


class Magnitude(NamedTuple):
    """How DoRA scales the rows, or the columns, of a changed weight.

    Attributes:
        values: [outputs, 1, 1] or [1, inputs, 1].
        form: With `length` they are the new lengths, as in peft and LyCORIS. With `growth` they
            are added to the lengths before the change, as in our checkpoints. `comfyui` divides
            them by those, where they are for rows.
    """

    values: Tensor
    form: Literal["length", "growth", "comfyui"] = "length"

    def gains(self, weight: Tensor, changed: Tensor) -> Tensor:
        """What `changed` is multiplied by. Both are [outputs, inputs, a convolution's kernel]."""
        values = self.values.to(weight.device).float()
        others = [axis for axis, size in enumerate(values.shape) if size == 1]
        if self.form == "comfyui" and len(values) == len(weight):
            return values / (weight.norm(dim=others, keepdim=True) + COMFYUI_EPSILON)
        if self.form == "growth":
            values = values + weight.norm(dim=(1, 2), keepdim=True)
            others = [1, 2]
        return values / changed.norm(dim=others, keepdim=True).clamp(min=SHORTEST)


class Dora(NamedTuple):
    """A linear layer's LoRA, with a magnitude for each row. Its methods take the base's weight."""

    factors: Factors
    magnitude: Magnitude

    @property
    def shape(self) -> tuple[int, int]:
        return self.factors.shape

    def of_rows(self, rows: slice) -> "Dora":
        values = self.magnitude.values[rows]
        factors = self.factors._replace(up=self.factors.up[rows])
        return Dora(factors, self.magnitude._replace(values=values))

    def gains(self, weight: Tensor) -> Tensor:
        """[outputs, 1]."""
        changed = weight + self.factors.dense(weight.device)
        return self.magnitude.gains(weight[..., None], changed[..., None])[..., 0]

    def applied_to(self, weight: Tensor) -> Tensor:
        return (weight + self.factors.dense(weight.device)) * self.gains(weight)

    def lengths(self, weight: Tensor) -> Tensor:
        """Those of the adapted rows. One whose gain is negative counts as negative."""
        changed = weight + self.factors.dense(weight.device)
        return changed.norm(dim=1) * self.gains(weight)[:, 0]


LayerAdapter = Factors | Kronecker | Dora
Adapter = dict[str, LayerAdapter]  # by layer name


def linear_layers(model: Model) -> dict[str, nn.Linear]:
    return {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear)}


def targets(model: Model, requested: Sequence[str] | None, blocks: str | None = None) -> list[str]:
    """The layers that `lora.target_modules` and `lora.blocks` choose in a whole model."""
    layers = _with_endings(model, requested)
    if blocks is None:
        return layers
    chosen = tuple(f"{block}." for block in chosen_blocks(model, blocks))
    kept = {name for name in layers if name.startswith(chosen)}
    for ending in requested or ():
        named = _with_endings(model, [ending])
        if not any(block_of(model, name) for name in named):
            kept.update(named)  # It can only mean these, such as an embedder's layers.
        elif kept.isdisjoint(named):
            raise UserError(
                f"lora.blocks={blocks} leaves out every layer that ends in {ending}, which "
                "lora.target_modules has."
            )
    if not any(name.startswith(chosen) for name in kept):
        raise UserError(f"lora.target_modules names no layer in lora.blocks={blocks}.")
    return [name for name in layers if name in kept]


def chosen_blocks(model: Model, blocks: str) -> list[str]:
    """The names of the blocks that `lora.blocks` means."""
    if not isinstance(model, Transformer):
        raise UserError(
            "lora.blocks: a UNet has no row of blocks. Name its layers in lora.target_modules."
        )
    numbers = model.block_numbers()
    wanted = block_numbers(blocks)
    if max(wanted) > (last := max(numbers.values())):
        raise UserError(f"lora.blocks has {max(wanted)}, and this model's blocks are 0 to {last}.")
    return [name for name, number in numbers.items() if number in wanted]


def block_of(model: Model, layer: str) -> str | None:
    """The block of a transformer's row that holds this layer, if any does."""
    for holder in model.block_lists if isinstance(model, Transformer) else ():
        if found := re.match(rf"{re.escape(holder)}\.\d+(?=\.)", layer):
            return found[0]
    return None


def dropout_layers(model: Model, config: LoraConfig) -> list[str]:
    """Those in the row of blocks, where the first axis is known to be the samples. A UNet's all."""
    layers = targets(model, config.target_modules, config.blocks)
    if not isinstance(model, Transformer):
        return layers
    return [name for name in layers if block_of(model, name)]


def _with_endings(model: Model, requested: Sequence[str] | None) -> list[str]:
    """By default, every attention and feed-forward projection in the blocks."""
    layers = list(linear_layers(model))
    if requested is None:
        usual = model.usual_lora_targets()
        return [name for name in layers if name in usual]
    endings = tuple(f".{ending}" for ending in requested)
    for ending in endings:
        if not any(f".{name}".endswith(ending) for name in layers):
            known = {".".join(name.split(".")[-count:]) for name in layers for count in (1, 2, 3)}
            raise UserError(
                f"lora.target_modules: no linear layer's name ends in {ending[1:]}."
                f"{did_you_mean(ending[1:], sorted(known))}"
            )
    return [name for name in layers if f".{name}".endswith(endings)]


@torch.no_grad()
def merge(shards: Mapping[str, Shard], adapter: Adapter, base: WeightSource) -> None:
    """The shards hold the weights of `base`."""
    for layer, change in adapter.items():
        name = f"{layer}.weight"
        if not ((shard := shards.get(name)) and shard.local.numel()):
            continue
        weight, (rows, columns) = shard.local, shard.index
        if isinstance(change, Dora):  # It needs whole rows, which a shard may not have.
            whole = base.rows(name, shard.shape, rows)
            weight.copy_(change.of_rows(rows).applied_to(whole)[:, columns])
        elif isinstance(change, Kronecker):
            weight.copy_(weight.float() + change.dense(weight.device)[rows, columns])
        else:
            down, up, scale = change
            product = up[rows].to(weight.device) @ down[:, columns].to(weight.device)
            weight.copy_(weight.float() + scale * product)
