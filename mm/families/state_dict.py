"""How other programs name and store a predictor's tensors: in LoRA files, and in single files."""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, ClassVar

import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.weights.naming import FileSpec, Naming, Probe, Settings
from mm.weights.stored import StoredFile


class StateDictAdapter(FileSpec):
    """Translates between diffusers' names, which our parameters have, and those used elsewhere.

    A family sets an instance as its config's `file_spec`. This base keeps every name as it is.
    With `identifying_keys` and `read_settings`, whole models are read from single files too.
    Each method's `settings` are the predictor's keys.

    Attributes:
        original_names: Regular expressions from our layer names to those of the authors' code,
            which ComfyUI and kohya use. They apply in order. Layers that get one name are fused
            there, in the order in which the predictor defines them.
        other_spellings: Regular expressions from those names to others that LoRA files use. Each
            applies on its own.
        swapped_halves: Globs of our layers whose two halves of outputs are swapped there.
        image_layers: Matches the layers that only image-conditioned models have, with "_" in place
            of ".". Other models skip them in a LoRA file.
        kohya_keys: ComfyUI reads this family's LoRA files under kohya's names.
        peft_keys: The authors' code reads only `lora_A` and `lora_B`, and no alpha.
        alpha_in_metadata: A LoRA file may state one alpha for all layers in its metadata.
        form_keys: The keys in which two forms of one model differ, such as a full and a pruned
            one. A single file decides them, whatever a run or a preset has.
        task_keys: Those of `read_variant` that a preset must agree with, since its other parts
            depend on them.
        bundled: The components of the encoders that the predictor's file holds too, each with its
            names there. `metadata` finds a component's settings under its name.
    """

    original_names: ClassVar[Mapping[str, str]] = {}
    other_spellings: ClassVar[Mapping[str, str]] = {}
    swapped_halves: ClassVar[tuple[str, ...]] = ()
    image_layers: ClassVar[str] = ""
    kohya_keys: ClassVar[bool] = False
    peft_keys: ClassVar[bool] = False
    alpha_in_metadata: ClassVar[bool] = False
    form_keys: ClassVar[tuple[str, ...]] = ()
    task_keys: ClassVar[tuple[str, ...]] = ()
    bundled: ClassVar[Mapping[str, Naming]] = {}

    def original_name(self, layer: str) -> str:
        for pattern, replacement in self.original_names.items():
            layer = re.sub(pattern, replacement, layer)
        return layer

    def swaps_halves(self, layer: str) -> bool:
        return any(fnmatchcase(layer, glob) for glob in self.swapped_halves)

    def namings(self, settings: Settings, names: Collection[str]) -> Sequence[Naming]:
        return [Naming(self.original_names, row_order=self._row_order)]

    def _row_order(self, name: str, rows: int) -> Tensor | None:
        swapped = self.swaps_halves(name.rpartition(".")[0])
        return torch.arange(rows).roll(rows // 2) if swapped else None

    def read_variant(self, name: str, file: StoredFile | None) -> dict[str, Any]:
        """Settings that only a file's name or metadata tells, since variants have the same shapes.

        They overrule a preset, but not the user. `file` is None until it is downloaded.
        """
        return {}

    def scheduler_settings(self, settings: Settings) -> Settings | None:
        """The diffusion keys that replace the scheduler's config, which a single file lacks.

        None means that only the pipeline's own config will do.
        """
        return None

    def exported_name(self, name: str) -> str:
        """One of the authors' names, with any prefix that an exported file gives it."""
        return name

    def in_place_of(self, part: str, settings: Settings) -> dict[str, Any]:
        """More keys, where a single file stands in for this part of a pipeline."""
        return {}

    def computed_tensors(self, settings: Settings) -> dict[str, Tensor]:
        """Tables that our model computes and that ComfyUI reads from the file, by their names."""
        return {}

    def stays_in_fp32(self, settings: Settings, name: str) -> bool:
        """Whether an exported file, which is in bf16, has the tensor of this name in fp32."""
        return False

    def read_lora_tensor(self, settings: Settings, key: str, tensor: Tensor) -> Tensor:
        """Reorders the rows of a LoRA factor, if its key shows a trainer with another order."""
        return tensor

    def lora_metadata(self, settings: Settings) -> dict[str, str]:
        """What an exported LoRA file must tell whoever loads it."""
        return {}

    def check_lora(self, settings: Settings, name: str, metadata: Mapping[str, str]) -> None:
        """Refuses the LoRA called `name` if it was trained under other settings."""


def heads(file: Probe, width: int, published: Mapping[int, int], known: Settings) -> dict[str, Any]:
    """No shape shows the heads, so they are stated, or `published` has them for this width."""
    count, size = (str(known.get(key)) for key in ("num_attention_heads", "attention_head_dim"))
    stated = int(count) if count.isdecimal() else 0
    fits = stated and not width % stated and size in ("None", str(width // stated))
    if not (found := stated if fits else published.get(width)):
        if stated:
            raise UserError(
                f"{file.file.path} is {width} wide, which predictor.num_attention_heads={stated} "
                "and predictor.attention_head_dim do not make. Set both."
            )
        raise file.ask(f"the heads of a model {width} wide", "predictor.num_attention_heads")
    return {"num_attention_heads": found, "attention_head_dim": width // found}
