"""Adapters that lie on a laid-out model for a while, and leave it exactly as it was.

They wait on the host. As a block is entered, its share of them is uploaded and merged into
stand-ins for its layers, which are dropped as it ends. That is after FSDP2 has gathered the block's
weights or streaming has brought them in, and those weights are only read.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from mm.device import current
from mm.loading.lora.names import Piece
from mm.loading.lora.updates import Update, merge_updates
from mm.nn.adapted import AdaptedLinear
from mm.nn.model import Model
from mm.nn.quantized import FrozenMatrix
from mm.transforms.compile import uncompiled
from mm.weights.shards import is_distributed

_OUTSIDE = ""  # the place of the layers that are in no block
# Each form of change takes graphs of its own. A resized LoRA has other ranks in every block.
_MOST_COMPILED_FORMS = 4


class Change(NamedTuple):
    """What one adapter does to one model."""

    updates: Sequence[Update]
    strength: float


@contextmanager
def on_predictor(stages: Iterable[Model], changes: Sequence[Change]) -> Iterator[None]:
    """For passes without gradients. Compiled blocks get further graphs, and keep their others."""
    overlays = [
        overlay
        for stage in stages
        for overlay in _overlays(stage, stage.named_blocks(), changes).values()
    ]
    with ExitStack() as stack:
        for overlay in overlays:
            stack.enter_context(overlay.at_each_call())
        if len({overlay.form() for overlay in overlays if overlay.is_block}) > _MOST_COMPILED_FORMS:
            stack.enter_context(uncompiled())
        yield


@contextmanager
def on_encoder(model: nn.Module, changes: Sequence[Change]) -> Iterator[None]:
    """For a library's model, whose callers may go straight to the modules inside it."""
    with ExitStack() as stack:
        for place, overlay in _overlays(model, dict(_listed_layers(model)), changes).items():
            if place == _OUTSIDE:
                stack.callback(overlay.take_off)
                overlay.put_on()
            else:
                stack.enter_context(overlay.at_each_call())
        yield


def _listed_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost lists, but for plain layers, which are swapped whole."""
    for name, child in module.named_children():
        if isinstance(module, nn.ModuleList) and any(child.children()):
            yield prefix + name, child
        else:
            yield from _listed_layers(child, f"{prefix}{name}.")


def _overlays(
    model: nn.Module, blocks: Mapping[str, nn.Module], changes: Sequence[Change]
) -> "dict[str, _Overlay]":
    """By the block's name. A pipeline stage passes over the layers of the other stages."""
    by_place = defaultdict[str, list[Change]](list)
    for updates, strength in changes:
        shares = defaultdict[str, list[Update]](list)
        for update in updates:
            name = update.target[0].name
            if not _holds(model, name):
                continue
            place = next((block for block in blocks if name.startswith(f"{block}.")), _OUTSIDE)
            pieces = (p._replace(name=p.name.removeprefix(f"{place}.")) for p in update.target)
            shares[place].append(update._replace(target=tuple(pieces)))
        for place, share in shares.items():
            by_place[place].append(Change(share, strength))
    return {
        place: _Overlay(model.get_submodule(place), shares, is_block=place != _OUTSIDE)
        for place, shares in by_place.items()
    }


def _holds(model: nn.Module, parameter: str) -> bool:
    layer, _, name = parameter.rpartition(".")
    try:
        return hasattr(model.get_submodule(layer), name)
    except AttributeError:
        return False


class _Overlay:
    """The changes to one block, or to all that is outside the blocks."""

    def __init__(self, module: nn.Module, changes: Sequence[Change], is_block: bool) -> None:
        self._module = module
        self.is_block = is_block
        self._changes = changes
        self._changed = defaultdict[str, set[str]](set)  # the parameters' names, by layer
        for piece in (p for updates, _ in changes for update in updates for p in update.target):
            layer, _, name = piece.name.rpartition(".")
            self._changed[layer].add(name)
        self._undo = ExitStack()

    def form(self) -> Hashable:
        """It is equal for blocks that the changes leave with the same layers and shapes."""
        return frozenset(
            (target, type(delta), tuple(x.shape for x in tree_leaves(delta) if torch.is_tensor(x)))
            for updates, _ in self._changes
            for target, delta, _ in updates
        )

    @contextmanager
    def at_each_call(self) -> Iterator[None]:
        """Inside the hooks that FSDP2 and streaming have on the module."""
        with (
            self._module.register_forward_pre_hook(self.put_on),
            self._module.register_forward_hook(self.take_off, prepend=True, always_call=True),
        ):
            yield

    def take_off(self, *_: Any) -> None:
        self._undo.close()

    @torch.no_grad()
    def put_on(self, *_: Any) -> None:
        module = self._module
        trained = [update for layer in self._changed for update in self._unwrap(layer)]
        with ExitStack() as cutting:
            for layer, names in self._changed.items():
                self._stand_in(layer, names, cutting)
            with current().autocast(torch.float32):
                if trained:
                    merge_updates(module, trained, 1.0)
                for updates, strength in self._changes:
                    merge_updates(module, tree_map_only(Tensor, _on_device, updates), strength)
        # The uploads and merges were queued while the block before this one ran. A host that
        # went further ahead would pin every block's share, and hold it on the device.
        current().wait_for_queue()

    def _remember(self, name: str) -> None:
        module = self._module.get_submodule(name)
        self._undo.callback(setattr, module, "__class__", type(module))
        self._undo.callback(module._parameters.update, dict(module._parameters))
        self._undo.callback(module._modules.update, dict(module._modules))

    def _unwrap(self, name: str) -> list[Update]:
        """A layer's own LoRA is merged first, as it is when the run's checkpoint is sampled."""
        self._remember(name.rpartition(".")[0])
        layer: Any = self._module.get_submodule(name)
        if not hasattr(layer, "base_layer"):
            return []
        self._module.set_submodule(name, layer.base_layer)
        if not (factors := layer.factors()):
            return []
        change = tree_map_only(Tensor, _whole, factors)
        outputs, inputs = change.shape
        return [Update.of((Piece(f"{name}.weight", 0, outputs, (inputs,)),), change)]

    def _stand_in(self, name: str, changed: set[str], cutting: ExitStack) -> None:
        """Make the layer one that may be merged into. `cutting` then restores any tensor split."""
        self._remember(name)
        layer: Any = self._module.get_submodule(name)
        if hasattr(layer, "around"):
            cutting.callback(self._cut, name, layer)
            layer = _whole_linear(layer)
            self._module.set_submodule(name, layer)
        device = current().torch_device.type
        autocast = torch.is_autocast_enabled(device)
        if type(layer) is nn.Linear and (autocast or layer.weight.dtype != torch.float32):
            if autocast and self.is_block and layer.bias is not None:
                # A bias that trains is in fp32. A model that is loaded to sample has it rounded.
                layer.bias = _frozen(layer.bias.to(torch.get_autocast_dtype(device)))
            layer = AdaptedLinear(layer)
            self._module.set_submodule(name, layer)
        for key in changed - {"weight"} if isinstance(layer, FrozenMatrix) else changed:
            weight = getattr(layer, key)
            # FSDP2 gathers norms and tables in half precision, which would round a change away.
            dtype = torch.float32 if autocast and not isinstance(layer, nn.Linear) else weight.dtype
            setattr(layer, key, _frozen(_whole(weight).to(dtype, copy=True)))
            if is_distributed(weight):
                cutting.callback(_spread_like, weight, layer, key)

    def _cut(self, name: str, original: Any) -> None:
        self._module.set_submodule(name, original.around(self._module.get_submodule(name)))


def _on_device(tensor: Tensor) -> Tensor:
    return current().upload(tensor.contiguous())


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def _whole(weight: Any) -> Tensor:
    """Collective, for a weight that tensor parallelism has cut."""
    return (weight.full_tensor() if is_distributed(weight) else weight).detach()


def _whole_linear(cut: Any) -> nn.Linear:
    outputs, inputs = cut.weight.shape
    layer = nn.Linear(inputs, outputs, bias=cut.bias is not None, device="meta")
    for name, weight in cut.named_parameters(recurse=False):
        setattr(layer, name, _frozen(_whole(weight)))
    return layer


def _spread_like(original: Any, layer: nn.Module, name: str) -> None:
    from torch.distributed.tensor import distribute_tensor  # DTensor is slow to import

    whole = layer.get_parameter(name).detach()
    spread = distribute_tensor(whole, original.device_mesh, original.placements, src_data_rank=None)
    setattr(layer, name, _frozen(spread))
