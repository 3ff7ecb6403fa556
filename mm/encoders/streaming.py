"""Frozen weights that stay on the host and visit the device, whole or a layer at a time."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain

import torch
from torch import Tensor, nn

from mm.device import current

_Held = list[tuple[nn.Module, str, Tensor]]


def layers_of(model: nn.Module) -> list[nn.Module]:
    """The items of its outermost lists of modules, which run one after the other."""
    if isinstance(model, nn.ModuleList):
        return list(model)
    return [layer for child in model.children() for layer in layers_of(child)]


class LayerStream:
    """Copies each layer of a model on the host to the device, for as long as that layer runs."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._on_host: _Held = []
        for layer in layers_of(model):
            layer.register_forward_pre_hook(self._fetch)
            layer.register_forward_hook(self._drop, always_call=True)
        self.to(current().torch_device)

    def to(self, device: torch.device) -> None:
        """Moves what is outside the layers."""
        inside = {module for layer in layers_of(self._model) for module in layer.modules()}
        _put(_tensors(module for module in self._model.modules() if module not in inside), device)

    def _fetch(self, layer: nn.Module, inputs: object) -> None:
        self._on_host = _tensors(layer.modules())
        _put(self._on_host, current().torch_device)

    def _drop(self, layer: nn.Module, inputs: object, output: object) -> None:
        for module, name, tensor in self._on_host:
            setattr(module, name, tensor)


@contextmanager
def host_weights_kept(models: Iterable[nn.Module]) -> Iterator[None]:
    """Frozen models that move to the device inside get the host's weights back, without a copy."""
    held = [
        (module, name, weight)
        for model in models
        for module in model.modules()
        for name, weight in module.named_parameters(recurse=False)
    ]
    # Moving a model changes its parameters in place. One that has two names must stay one.
    kept = {id(weight): nn.Parameter(weight.detach(), requires_grad=False) for *_, weight in held}
    try:
        yield
    finally:
        for module, name, weight in held:
            setattr(module, name, kept[id(weight)])


def _tensors(modules: Iterable[nn.Module]) -> _Held:
    return [
        (module, name, tensor)
        for module in modules
        for name, tensor in chain(
            module.named_parameters(recurse=False), module.named_buffers(recurse=False)
        )
    ]


def _put(held: _Held, device: torch.device) -> None:
    """The copies block. With `upload`, the host would run ahead and queue every layer at once."""
    for module, name, tensor in held:
        copy = tensor.to(device)
        is_parameter = isinstance(tensor, nn.Parameter)
        setattr(module, name, nn.Parameter(copy, requires_grad=False) if is_parameter else copy)
