"""Keeping a library's fp64 arithmetic on the host, since Ascend has none."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from mm.device import current
from mm.device.cpu import HOST


class _DoublesOnHost(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._asked_for = HOST

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if kwargs.get("dtype") == torch.float64 and kwargs.get("device"):
            self._asked_for = torch.device(kwargs["device"])
            return function(*args, **kwargs | {"device": HOST})
        result = function(*args, **kwargs)
        if function is Tensor.to and args[0].dtype == torch.float64 != result.dtype:
            on_device = self._asked_for == current().torch_device
            return current().upload(result) if on_device else result.to(self._asked_for)
        return result


def doubles_on_host(forward: Callable[..., Any]) -> Callable[..., Any]:
    """For a layer that computes a small table in fp64, and narrows it before use. The table is made
    on the host, and goes to the device as it is narrowed."""

    def run(*inputs: Any, **named: Any) -> Any:
        with _DoublesOnHost():
            return forward(*inputs, **named)

    return run
