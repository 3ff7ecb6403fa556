"""`lora.dropout`: each sample does without some of each adapter's rank channels.

A sample's masks are drawn on the host from its seed, and travel with it as one small tensor. They
hold for all of its tokens, so it does not matter which rank has which of those.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from cachetools import LRUCache, cached
from torch import Tensor
from torch.utils._pytree import tree_leaves

from mm.common.seeding import derive
from mm.device import current
from mm.loading.config import Config
from mm.nn.dropout import Droppable
from mm.nn.lora import dropout_layers
from mm.nn.model import Model
from mm.nn.states import Context, Inputs
from mm.nn.transformer import Transformer
from mm.nn.wrapping import Forward, wrap_forward

Layers = Sequence[tuple[int, Droppable]]  # each with its place in the masks


def draw_masks(config: Config, seeds: Sequence[int]) -> Tensor | None:
    """The factor of each rank channel, [B, layers, rank], with a mean of 1."""
    if not (config.lora and (dropout := config.lora.dropout)):
        return None
    shape = len(_layer_names(config)), config.lora.sizes[0]
    generators = (torch.Generator().manual_seed(derive(seed, "lora.dropout")) for seed in seeds)
    draws = torch.stack([torch.rand(shape, generator=generator) for generator in generators])
    return current().upload(torch.where(draws < dropout, 0.0, 1 / (1 - dropout)))


def add_dropout(model: Model, config: Config) -> None:
    """It goes around recompute and compiling, to which a mask is then one more input."""
    places = {name: place for place, name in enumerate(_layer_names(config))}
    holders: dict[str, Any] = model.row_blocks() if isinstance(model, Transformer) else {"": model}
    for prefix, holder in holders.items():
        layers = [(places[n], m) for n, m in holder.named_modules(prefix=prefix) if n in places]
        if layers:
            holder.dropout_layers = layers
            wrap_forward(holder, _whole_model if holder is model else _block)


def _key(config: Config) -> tuple[str, ...]:
    assert config.lora
    return config.spec.predictor.model_dump_json(), config.lora.model_dump_json()


# Every micro-batch asks, and the answer takes building the model.
@cached(LRUCache(8), key=_key)
def _layer_names(config: Config) -> list[str]:
    assert config.lora
    return dropout_layers(config.spec.predictor.build(), config.lora)


def _whole_model(forward: Forward) -> Forward:
    def run(model: Any, inputs: Inputs) -> Any:
        masks = inputs.lora_masks if model.training and torch.is_grad_enabled() else None
        return _with_masks(model.dropout_layers, masks, partial(forward, model, inputs))

    return run


def _block(forward: Forward) -> Forward:
    def run(
        block: Any, video: Tensor, text: Any, time: Tensor, context: Context, *streams: Any
    ) -> Any:
        # A layer cannot tell which sample a row of a pack belongs to.
        if context.segments is not None and context.segments.has_dropout:
            return context.segments.in_turn(partial(run, block), video, text, time)
        call = partial(forward, block, video, text, time, context, *streams)
        return _with_masks(block.dropout_layers, context.lora_masks, call)

    return run


def _with_masks(layers: Layers, masks: Tensor | None, call: Callable[[], Any]) -> Any:
    """Other passes may run before this one is recomputed, so its backward pass sets them again."""
    # These are copies, since compiled kernels take a module's tensors to be aligned.
    keeps = [None if masks is None else masks[:, place].clone() for place, _ in layers]

    def set_masks(*_: Any) -> None:
        for (_place, layer), keep in zip(layers, keeps, strict=True):
            layer.keep = keep

    set_masks()
    output = call()
    for tensor in tree_leaves(output):
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            tensor.register_hook(set_masks)
    return output
