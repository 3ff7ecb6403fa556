"""`sampling.sage_attention`: the refusal of a job in which that kernel would not run."""

from mm.common.errors import UserError
from mm.device import DTYPES, current
from mm.distributed.layout import ulysses_and_ring
from mm.families.capabilities import NO_ROW_OF_BLOCKS
from mm.loading.config import Config


def check_sage(config: Config, tp: int = 1, cp: int = 1) -> None:
    """`config` has the device's defaults. `tp` and `cp` count the ranks that share a sample."""
    if config.sampling.sage_attention and (obstacle := _obstacle(config, tp, cp)):
        raise UserError(
            f"SageAttention cannot be used, since {obstacle}. Leave out --sage-attention and "
            "sampling.sage_attention."
        )


def _obstacle(config: Config, tp: int, cp: int) -> str | None:
    predictor = config.spec.predictor
    if NO_ROW_OF_BLOCKS in predictor.limits:
        return "this model is a UNet"
    if predictor.sparsity:
        return "this model's attention is sparse"
    _, heads, width, _ = predictor.dimensions
    if ulysses_and_ring(heads // tp, cp)[1] > 1:
        return f"{cp} ranks cannot share {heads // tp} heads evenly, and so use ring attention"
    dtype = DTYPES[predictor.dtype] if predictor.dtype else config.dtype
    return current().sage_obstacle(width // heads, dtype)
