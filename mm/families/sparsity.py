"""A predictor's settings for sparse attention, and how exported weights carry them."""

import logging
from collections.abc import Collection, Mapping
from typing import Annotated, Any

from pydantic import Field

from mm.common.errors import UserError
from mm.config.keys import tunable
from mm.config.sources import combine
from mm.config.validation import validate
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

    @property
    def sparse_overrides(self) -> str:
        tile = ",".join(map(str, self.sparse_tile))
        overrides = f"predictor.sparsity={self.sparsity:g} predictor.sparse_tile=[{tile}]"
        if self.sparse_min_tokens:
            overrides += f" predictor.sparse_min_tokens={self.sparse_min_tokens}"
        return overrides

    def sparse_entry(self) -> dict[str, Any]:
        """For an exported config.json."""
        if not self.sparsity:
            return {}
        return {_IN_CONFIG: self.model_dump(mode="json", include=SPARSE_KEYS)}

    @staticmethod
    def read_sparse_entry(published: Mapping[str, Any]) -> dict[str, Any]:
        entry = published.get(_IN_CONFIG, {})
        if not isinstance(entry, dict) or entry.keys() - SPARSE_KEYS:
            raise UserError(
                f"predictor: config.json's {_IN_CONFIG} should have {sorted(SPARSE_KEYS)}."
            )
        return entry

    def sparse_metadata(self) -> dict[str, str]:
        """For an exported file that has no config.json."""
        return {SPARSE_ENTRY: self.sparse_overrides} if self.sparsity else {}

    def adopt_sparse_metadata(self, metadata: Mapping[str, Any], stated: Collection[str]) -> None:
        """Take what a file says, but for the config keys that the user set."""
        keys = {f"predictor.{key}" for key in SPARSE_KEYS}.difference(stated)
        words = str(metadata.get(SPARSE_ENTRY, "")).split()
        overrides = [word for word in words if "=" in word and word.partition("=")[0] in keys]
        entry = combine(overrides).get("predictor", {})
        checked = validate(SparseConfig, {"model_id": self.model_id, **entry}, "predictor")
        for key in entry:
            setattr(self, key, getattr(checked, key))

    def warn_if_denser(self, name: object, metadata: Mapping[str, Any]) -> None:
        if (needed := metadata.get(SPARSE_ENTRY)) and not self.sparsity:
            log.warning("%s was trained with sparse attention. Add %.100s.", name, ascii(needed))
