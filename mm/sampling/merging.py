"""Adapters merged into a predictor's weights as ComfyUI merges them, with all of its rounding.

It decodes a weight to the model's dtype, adds one adapter after the other in that dtype, and
quantises the sum again if the weight was quantised. `mm sample` keeps adapters beside the weights.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from mm.common.runs import names_checkpoint
from mm.common.seeding import derive
from mm.device import current
from mm.device.cpu import HOST
from mm.families.base import PredictorConfig
from mm.loading.lora.names import original_layers, own_layers
from mm.loading.lora.updates import Difference, Update, merge_updates
from mm.loading.quantized import formats_of
from mm.nn import projected
from mm.nn.model import Model
from mm.nn.quantized import quantized_layers
from mm.transforms.lora_overlay import Change
from mm.weights.quantization import Format
from mm.weights.requantizing import can_requantize, requantize
from mm.weights.shards import Shard
from mm.weights.source import WeightSource
from mm.weights.stored import open_stored

Group = tuple[str, ...]  # the names of our matrices that are one tensor in ComfyUI
Matrices = dict[str, Tensor]
_HALF = {"BF16": torch.bfloat16, "F16": torch.float16}
_RUN_IN_FP16 = ("wan", "wan_vace", "hunyuan_video15", "unet")  # ComfyUI runs the others in bf16
_MEASURED_GROUPS = 32


class Survival(NamedTuple):
    """What a merge made of an update. Both are shares of that update's norm."""

    share: float  # the projection of the merged change on it
    noise: float  # the rest of the merged change


def merge_dtype(config: PredictorConfig, precision: torch.dtype, stated: bool) -> torch.dtype:
    """The dtype in which adapters are added. `stated` is whether the user chose `precision`."""
    is_half = precision != torch.float32
    if is_half and stated:
        return precision
    is_quantized = False
    if config.location and not names_checkpoint(config.from_pretrained):
        is_quantized = bool(config.stored_formats())
        if not is_quantized and (dtype := _HALF.get(_stored_kind(config))):
            return dtype
    if is_half or is_quantized or config.quantize:
        return torch.float16 if config.model_id in _RUN_IN_FP16 else torch.bfloat16
    return torch.float32


def _stored_kind(config: PredictorConfig) -> str:
    if config.is_single_file:
        return config.file_weights().largest_kind()
    assert config.location
    entries = open_stored(config.location.weight_files()).entries.values()
    return max(entries, key=lambda entry: entry.size).kind


class BlockMatrices:
    """The weights that a merge rounds. Changes to any other are applied exactly."""

    def __init__(self, config: PredictorConfig, from_files: bool) -> None:
        outline = config.build()
        forms = config.forms()
        self.shapes = {
            f"{place}.{name}.weight": tuple(layer.weight.shape)
            for place, block in outline.named_blocks().items()
            for name, layer in block.named_modules()
            if isinstance(layer, nn.Linear)
            and name not in outline.fp32_matrices
            and not (forms and forms.is_adaln(f"{place}.{name}"))
        }
        formats = formats_of(outline, config, from_files)
        self.formats = {f"{name}.weight": format for name, format in formats.items()}
        self.groups: dict[str, Group] = {}
        for layer in original_layers(own_layers(outline), config.file_spec).values():
            group = tuple(dict.fromkeys(piece.name for piece in layer.get("weight", ())))
            if self.shapes.keys() >= set(group):
                self.groups |= dict.fromkeys(group, group)

    def group_of(self, update: Update) -> Group | None:
        return self.groups.get(update.target[0].name)

    def is_patched_in_use(self, name: str) -> bool:
        """As a GGUF weight is. Its rounded change is then kept beside it."""
        return name in self.formats and not can_requantize(self.formats[name])

    def left_beside(self, updates: Sequence[Update]) -> list[Update]:
        """For the memory plan: updates that take the room which these need after a merge."""
        whole = Difference(torch.empty(0))
        return [
            Update(update.target, whole) if self.group_of(update) else update
            for update in updates
            if not self.group_of(update) or self.is_patched_in_use(update.target[0].name)
        ]


class MergedWeights(WeightSource):
    """A base with adapters merged in. One group of matrices is on the device at a time."""

    def __init__(
        self,
        base: WeightSource,
        matrices: BlockMatrices,
        changes: Sequence[Change],
        dtype: torch.dtype,
    ) -> None:
        self._base = base
        self._matrices = matrices
        self._dtype = dtype
        self._strengths = [change.strength for change in changes]
        # Each update comes with the place of its adapter among the changes.
        self._by_group = defaultdict[Group, list[tuple[int, Update]]](list)
        self._exact: list[tuple[int, Update]] = []
        for place, (updates, strength) in enumerate(changes):
            for update in updates if strength else ():
                group = matrices.group_of(update)
                (self._by_group[group] if group else self._exact).append((place, update))
        self._waiting = Matrices()  # merged with their group, and not yet read

    def fill(self, network: Model) -> None:
        projected.fill(network, network.shards(), self)
        layers = quantized_layers(network)
        for group, updates in self._by_group.items():
            if names := list(filter(self._matrices.is_patched_in_use, group)):
                before = self._decoded(self._stored(group), self._dtype)
                after = self._patched(before, updates)
                for name in names:
                    change = after[name].float() - before[name].float()
                    layers[name].add(change.to(layers[name].weight.device))
        for place, strength in enumerate(self._strengths):
            merge_updates(network, [update for at, update in self._exact if at == place], strength)

    def read(self, shards: Mapping[str, Shard]) -> None:
        self._base.read({name: s for name, s in shards.items() if not self._is_merged(name)})
        for name in filter(self._is_merged, shards):
            shards[name].local.copy_(self._take(name)[shards[name].index])

    def packed(self, name: str, format: Format) -> Tensor | None:
        return self._take(name) if self._is_merged(name) else self._base.packed(name, format)

    def column_scales(self, name: str) -> Tensor:
        return self._base.column_scales(name)

    def changes_by(self, adapter: int) -> Iterator[tuple[Tensor, Tensor]]:
        """What the adapter at this place should add to a matrix, and what it does add.

        The others are merged too. This takes a fixed choice of the matrices that it changes.
        """
        groups = [group for group, updates in self._by_group.items() if adapter in dict(updates)]
        groups.sort(key=lambda group: derive(0, group[0]))
        for group in groups[:_MEASURED_GROUPS]:
            updates = self._by_group[group]
            stored = self._stored(group)
            start = self._decoded(stored, torch.float32)
            own = [pair for pair in updates if pair[0] == adapter]
            exact = self._patched(start, own, exactly=True)
            before = self._in_use(stored, [pair for pair in updates if pair[0] != adapter])
            after = self._in_use(stored, updates)
            for name in group:
                merged = after[name] - before[name]
                if (format := self._matrices.formats.get(name)) and format.has_column_scales:
                    merged *= self._base.column_scales(name).to(merged.device)
                yield exact[name] - start[name], merged

    def _is_merged(self, name: str) -> bool:
        is_changed = self._matrices.groups.get(name) in self._by_group
        return is_changed and not self._matrices.is_patched_in_use(name)

    def _take(self, name: str) -> Tensor:
        if name not in self._waiting:
            group = self._matrices.groups[name]
            self._waiting = self._merged(self._stored(group), self._by_group[group])
        return self._waiting.pop(name)

    def _stored(self, group: Group) -> Matrices:
        """On the device. Each is packed if it has a format, and else in fp32."""
        found = {}
        for name in group:
            format = self._matrices.formats.get(name)
            if format and (packed := self._base.packed(name, format)) is not None:
                found[name] = packed.to(current().torch_device)
                continue
            matrix = torch.empty(self._matrices.shapes[name], device=HOST)
            self._base.read({name: Shard.of(matrix)})
            matrix = matrix.to(current().torch_device)
            found[name] = format.pack(matrix) if format else matrix
        return found

    def _decoded(self, stored: Matrices, dtype: torch.dtype) -> Matrices:
        decoded = {}
        for name, matrix in stored.items():
            if matrix.dtype == torch.int8:
                columns = self._matrices.shapes[name][1]
                matrix = self._matrices.formats[name].unpack(matrix, torch.float32)[:, :columns]
            decoded[name] = matrix.to(dtype)
        return decoded

    def _patched(
        self, matrices: Matrices, updates: Sequence[tuple[int, Update]], exactly: bool = False
    ) -> Matrices:
        """Copies in the same dtype, which are rounded after each update."""
        apply = _applied_exactly if exactly else _applied_in_comfyui
        patched = {name: matrix.clone() for name, matrix in matrices.items()}
        for place, update in updates:
            parts = [patched[piece.name][piece.rows] for piece in update.target]
            whole = apply(update, torch.cat(parts), self._strengths[place])
            for part, rows in zip(parts, whole.split(list(map(len, parts))), strict=True):
                part.copy_(rows)
        return patched

    def _merged(self, stored: Matrices, updates: Sequence[tuple[int, Update]]) -> Matrices:
        """Each is packed again if its format allows that."""
        merged = self._patched(self._decoded(stored, self._dtype), updates)
        by_format = defaultdict[Format, list[str]](list)
        for name in stored:
            if (format := self._matrices.formats.get(name)) and can_requantize(format):
                by_format[format].append(name)
        for format, names in by_format.items():
            # As in ComfyUI, the seed comes from the layer's name.
            generator = torch.Generator().manual_seed(derive(0, names[0]))
            values = torch.cat([merged[name] for name in names])
            before = torch.cat([stored[name] for name in names])
            packed = requantize(values, before, format, generator)
            merged |= zip(names, packed.split([len(stored[name]) for name in names]), strict=True)
        return merged

    def _in_use(self, stored: Matrices, updates: Sequence[tuple[int, Update]]) -> Matrices:
        """The values that a product with these weights has, in fp32."""
        rounded = self._decoded(self._merged(stored, updates) if updates else stored, self._dtype)
        return {name: matrix.float() for name, matrix in rounded.items()}


@torch.no_grad()
def survival(experts: Sequence[MergedWeights], adapter: int) -> Survival | None:
    """Of the adapter at this place among the changes. None if it changes no rounded weight."""
    product = intended_square = merged_square = 0.0
    for weights in experts:
        for intended, merged in weights.changes_by(adapter):
            product += (merged * intended).sum().item()
            intended_square += intended.square().sum().item()
            merged_square += merged.square().sum().item()
    if not intended_square > 0:
        return None
    share = product / intended_square
    return Survival(share, max(0.0, merged_square / intended_square - share**2) ** 0.5)


def _applied_exactly(update: Update, weight: Tensor, strength: float) -> Tensor:
    weight = weight.float()
    return weight.lerp(update.applied_to(weight), strength)


def _applied_in_comfyui(update: Update, weight: Tensor, strength: float) -> Tensor:
    """It scales a DoRA's rows in the weight's dtype, and by their lengths before the change."""
    magnitude = update.magnitude
    if magnitude is None or magnitude.form == "growth" or len(magnitude.values) != len(weight):
        return _applied_exactly(update, weight, strength)
    changed = weight + update.delta.dense(weight.device).to(weight.dtype)
    lengths = weight.norm(dim=1, keepdim=True) + torch.finfo(weight.dtype).eps
    changed *= magnitude.values.to(weight).view(-1, 1) / lengths
    return changed if strength == 1 else weight + strength * (changed - weight)
