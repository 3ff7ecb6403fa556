"""What a checkpoint records of its clips, so that a resume can tell whether they are the same."""

import hashlib
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mm.common.memo import digest_of
from mm.data.listing import Listing


class Fingerprint(NamedTuple):
    """Checkpoints record it, so the rule for each part cannot change."""

    listed: str  # of the clips' `Listing.marks` in order, and of any `DataConfig.epoch_settings`
    contents: str = ""  # of their `Listing.contents`
    buckets: str = ""  # of their shapes, if those come from the data

    @classmethod
    def of(
        cls,
        listing: Listing,
        rows: np.ndarray,
        shapes: np.ndarray | None,
        settings: Mapping[str, str],
    ) -> "Fingerprint":
        listed = digest_of(_sha256(listing.marks[rows]))
        if settings:
            listed = digest_of(listed, dict(settings))
        contents = listing.contents[rows]
        if listing.spans_as_stated or (shapes is None and not contents.any()):
            return cls(listed)
        buckets = "" if shapes is None else _sha256(shapes.astype("<i4"))[:16]
        return cls(listed, digest_of(listed, _sha256(contents), buckets)[:16], buckets)

    @classmethod
    def parse(cls, text: str) -> "Fingerprint":
        return cls(*text.split("-")[:3])

    def __str__(self) -> str:
        return "-".join(filter(None, self))


def _sha256(values: np.ndarray) -> str:
    return hashlib.sha256(values.tobytes()).hexdigest()
