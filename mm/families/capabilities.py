"""The table of capabilities: what a model can do, and why some models cannot.

A model has every capability that none of its `limits` takes away. The refusals, the table in the
manual and the tests' matrix all come from here.
"""

from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Protocol

from mm.common.errors import UserError

# Each capability, and the setting or command that asks for it.
CAPABILITIES: Mapping[str, str] = {
    "pp": "parallel.pp",
    "vpp": "parallel.vpp",
    "tp": "parallel.tp",
    "cp": "parallel.cp",
    "encoder_dp": "enable_encoder_dp",
    "feed_forward_chunks": "train.feed_forward_chunks",
    "stream_blocks": "train.stream_blocks",
    "sparsity": "predictor.sparsity",
    "routing": "train.token_routing",
    "packing": "train.pack_tokens",
    "cuda_graph": "train.cuda_graph",
    "step_cache": "step_cache",
    "batching": "train.micro_batch_size",
    "plan": "mm plan",
    "distill": "recipe=distill",
}


class Limit(NamedTuple):
    """One row of the table: what a model cannot do, and the one cause.

    Attributes:
        lacks: Names from `CAPABILITIES`.
        reason: A clause about the model, which ends the refusal.
    """

    lacks: tuple[str, ...]
    reason: str


NO_ROW_OF_BLOCKS = Limit(
    (
        *("pp", "vpp", "tp", "cp", "feed_forward_chunks", "stream_blocks"),
        *("sparsity", "routing", "packing", "step_cache", "plan"),
    ),
    "it is a UNet, and not one row of transformer blocks",
)
BLOCK_ARGUMENTS = Limit(
    ("packing", "cuda_graph"),
    "its blocks take more than the video, text and time states, and only those are joined in a "
    "pack or captured in a graph",
)
ONE_SAMPLE_A_PASS = Limit(
    ("batching",),
    "its sequence has no padding, so samples whose captions differ in length cannot share a pass",
)
SOUND = Limit(("distill",), "it has sound, and that recipe's loss covers the video alone")
# A block that reads `time[:, 0]` or pools the text would run on a pack, and mix up its samples.
PACKING_UNDECLARED = Limit(
    ("packing",),
    "it does not declare that its blocks keep the samples of a pack apart (`limits = ()` does)",
)


class HasLimits(Protocol):
    limits: ClassVar[tuple[Limit, ...]]
    model_id: str


def supports(model: HasLimits, capability: str) -> bool:
    return refusal(model, capability) is None


def refusal(model: HasLimits, capability: str, setting: str | None = None) -> str | None:
    """Why the model lacks the capability, or None if it has it.

    `setting` is what the user asked for, such as `parallel.pp=2`. It defaults to the bare key.
    """
    key = CAPABILITIES[capability]
    for limit in model.limits:
        if capability in limit.lacks:
            return (
                f"{setting or key} does not work with predictor.model_id={model.model_id}: "
                f"{limit.reason}."
            )
    return None


def require(model: HasLimits, capability: str, setting: str | None = None) -> None:
    """Raises the refusal, if there is one."""
    if message := refusal(model, capability, setting):
        raise UserError(message)
