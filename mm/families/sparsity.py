"""A predictor's settings for sparse attention, and how exported weights carry them."""

import logging
from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import Field

from mm.common.errors import UserError
from mm.config.keys import tunable
from mm.config.values import Beta, Count, Number
from mm.nn.tiles import Sparsity
from mm.weights.part import WeightedConfig

log = logging.getLogger(__name__)

_Side = Annotated[int, Field(gt=0, le=64), Number]
SPARSE_KEYS = {"sparsity", "sparse_tile", "sparse_min_tokens"}
_IN_CONFIG = "_sparse_attention"  # diffusers passes over keys with an underscore
SPARSE_ENTRY = "sparse_attention"  # in a file's metadata


class SparseConfig(WeightedConfig):
    """The weights are the same with and without it, so it is not part of a model's identity."""

    sparsity: Beta = tunable(0.0, "The share of tiles that attention skips. `auto` chooses it.")
    sparse_tile: tuple[_Side, _Side, _Side] = tunable(
        (4, 8, 8), "A tile's frames, rows and columns, in tokens."
    )
    sparse_min_tokens: Count = tunable(0, "A clip with fewer tokens is dense.")

    @property
    def sparse(self) -> Sparsity:
        return Sparsity(self.sparsity, self.sparse_tile, self.sparse_min_tokens)

    @staticmethod
    def read_sparse_entry(published: Mapping[str, Any]) -> dict[str, Any]:
        entry = published.get(_IN_CONFIG, {})
        if not isinstance(entry, dict) or entry.keys() - SPARSE_KEYS:
            raise UserError(
                f"predictor: config.json's {_IN_CONFIG} should have {sorted(SPARSE_KEYS)}."
            )
        return entry
