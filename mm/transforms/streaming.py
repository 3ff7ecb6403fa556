"""`train.stream_blocks`: frozen weights stay on the host, and are copied in just before use.

A block's parameters are views of a slot on the device, which it shares with other blocks. So what
autograd or a compiled graph saved of them is right again as soon as the slot is refilled.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from mm.device import current
from mm.device.cpu import HOST, Cpu
from mm.device.transfer import HostCopy, Transfer
from mm.nn.gradients import needs_gradients
from mm.nn.model import Model

RING = 2  # slots: one block computes while the next arrives
_ALIGNMENT = 512  # bytes, as in torch's allocator


def streamed(count: int, blocks: int) -> list[int]:
    """Which blocks, spread evenly, so that those that stay hide more of each copy."""
    count = min(count, blocks)
    return [(2 * index + 1) * blocks // (2 * count) for index in range(count)]


class _Slot:
    def __init__(self) -> None:
        self.size = 0
        self.memory: Tensor | None = None
        self.holder: _Unit | None = None
        self.arrival: Transfer | None = None


class Slots:
    """Device memory for frozen weights. Models that share it take turns."""

    def __init__(self) -> None:
        self.by_name = defaultdict[Hashable, _Slot](_Slot)
        self.units: list[_Unit] = []

    def release(self) -> None:
        """Free it, until a model runs again."""
        for unit in self.units:
            unit.unbind()
        for slot in self.by_name.values():
            slot.memory = slot.holder = slot.arrival = None


class _Unit:
    """The frozen parameters of some layers, which move as one."""

    def __init__(self, layers: Iterable[nn.Module], slot: _Slot) -> None:
        self.slot = slot
        self._bound = False
        self._weights = {
            (layer, name): weight.to("meta")
            for layer in layers
            for name, weight in layer.named_parameters(recurse=False)
            if not weight.requires_grad
        }
        sizes = (w.nbytes + -w.nbytes % _ALIGNMENT for w in self._weights.values())
        *self._starts, self._size = accumulate(sizes, initial=0)
        slot.size = max(slot.size, self._size)

    def _views(self, memory: Tensor) -> Iterator[tuple[nn.Module, str, Tensor]]:
        for start, ((layer, name), like) in zip(self._starts, self._weights.items(), strict=True):
            # `.data` has a version counter of its own, or autograd would object to each refill.
            yield layer, name, memory[start:][: like.nbytes].view(like.dtype).view(like.shape).data

    def _bind(self, memory: Tensor) -> None:
        for layer, name, view in self._views(memory):
            setattr(layer, name, nn.Parameter(view, requires_grad=False))

    def unbind(self) -> None:
        for layer, name in self._weights:
            setattr(layer, name, None)
        self._bound = False

    def allocate_on_host(self) -> None:
        self._bind(torch.empty(self._size, dtype=torch.uint8, device=HOST))

    def pin(self) -> None:
        whole = torch.zeros(self._size, dtype=torch.uint8, device=HOST)
        for layer, name, view in self._views(whole):
            view.copy_(getattr(layer, name))
        self.unbind()
        self._on_host = HostCopy(whole)
        for piece, values in zip(self._on_host.pieces, self._on_host.split(whole), strict=True):
            piece.copy_(values)

    def fetch(self) -> Tensor:
        slot = self.slot
        if slot.memory is None:
            slot.memory = torch.empty(slot.size, dtype=torch.uint8, device=current().torch_device)
        if slot.holder is not self:
            slot.holder, slot.arrival = self, None  # which ends a copy that was not used
            slot.arrival = self._on_host.give(slot.memory)
        return slot.memory

    def use(self, following: "list[_Unit]") -> None:
        memory = self.fetch()
        assert self.slot.arrival
        self.slot.arrival.wait()
        if not self._bound:
            self._bind(memory)
            self._bound = True
        for unit in following:
            unit.fetch()


class WeightStream:
    """`count` of a model's blocks take turns in two slots. With `whole`, its other frozen weights
    get a slot each, so that none of it is on the device while another model has the slots."""

    def __init__(self, model: Model, count: int, slots: Slots, whole: bool) -> None:
        blocks = model.own_blocks()
        turns = {index: turn for turn, index in enumerate(streamed(count, len(blocks)))}
        self._units: dict[nn.Module, _Unit] = {}
        if whole:
            inside = {layer for block in blocks for layer in block.modules()}
            ends = (layer for layer in model.modules() if layer not in inside)
            self._units[model] = _Unit(ends, slots.by_name["ends"])
        for index, block in enumerate(blocks):
            if index in turns or whole:
                name = ("ring", turns[index] % RING) if index in turns else index
                self._units[block] = _Unit(block.modules(), slots.by_name[name])
        slots.units += self._units.values()
        units = list(self._units.values())
        ring = {self._units[blocks[index]] for index in turns}

        def due(others: list[_Unit]) -> list[_Unit]:
            """The very next, and the next in the ring, whose slot is not in use by then."""
            return others[:1] + [other for other in others if other in ring][:1]

        for place, (module, unit) in enumerate(self._units.items()):
            module.register_forward_pre_hook(partial(_before, unit, due(units[place + 1 :])))
            module.register_forward_hook(partial(_after, unit, due(units[:place][::-1])))

    def hide(self) -> None:
        """Take the weights out of the model, so that it is sharded and moved without them."""
        for unit in self._units.values():
            unit.unbind()

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Inside, the hidden weights are empty tensors on the host."""
        for unit in self._units.values():
            unit.allocate_on_host()
        yield
        self.start()

    def start(self) -> None:
        """Take over the weights, which are on the host."""
        for unit in self._units.values():
            unit.pin()
            Cpu().release_memory()


def _before(unit: _Unit, ahead: list[_Unit], *_: Any) -> None:
    unit.use(ahead)


def _after(unit: _Unit, behind: list[_Unit], module: nn.Module, inputs: Any, output: Any) -> None:
    """Autograd is done with all later blocks by the time that it reaches this one's outputs."""
    if not needs_gradients(inputs):  # The backward pass ends here.
        behind = []
    for tensor in tree_leaves(output):
        if isinstance(tensor, Tensor) and tensor.requires_grad:
            tensor.register_hook(lambda _: unit.use(behind))
