"""What the predictors' single files share."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from mm.common.errors import UserError
from mm.families.base import Family
from mm.weights.naming import FileSpec, Naming, Probe, Settings


class PredictorFile(FileSpec):
    """Its names are those that the family's adapters have."""

    def __init__(self, family: Family) -> None:
        self.family = family

    def namings(self, settings: Settings, names: Collection[str]) -> Sequence[Naming]:
        return [Naming(self.family.original_names, row_order=self._row_order)]

    def _row_order(self, name: str, rows: int) -> Tensor | None:
        swapped = self.family.swaps_halves(name.rpartition(".")[0])
        return torch.arange(rows).roll(rows // 2) if swapped else None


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
