"""Weights that are not finite are refused as they load. Later they would pass for an overflow."""

from torch import Tensor

from mm.common.errors import UserError


def not_finite(name: str, source: object) -> UserError:
    return UserError(
        f"{name} in {source} has values that are not finite, so these weights are damaged. "
        "Download or convert them again."
    )


def require_finite(values: Tensor, name: str, source: object) -> Tensor:
    """Returns the values, which must be on the host."""
    if values.is_floating_point() and values.numel():
        # The extremes show any NaN or infinity, and need no second tensor. fp8 has no reductions.
        extremes = (values.half() if values.element_size() == 1 else values).aminmax()
        if not all(extreme.isfinite() for extreme in extremes):
            raise not_finite(name, source)
    return values
