"""FlashAttention 3 and 4, which torch can put behind its own flash operator.

The operator keeps its name, so compiled graphs, selective recompute and ring attention need not
know of them. They have run only as stand-ins, and never on a card.
"""

from typing import NamedTuple

import torch
from torch.nn import attention

from mm.device.base import Device, heads_first
from mm.device.packages import failure

OTHER_CARD = "it is not made for this card"
_TOLERANCE = 3e-2  # of the largest expected value


class Version(NamedTuple):
    torch_name: str
    module: str
    cards: tuple[int, ...]  # the major compute capabilities on which torch uses it


VERSIONS = {
    "FlashAttention 3": Version("FA3", "flash_attn_interface", (9,)),
    "FlashAttention 4": Version("FA4", "flash_attn.cute", (9, 10)),
}


def use(name: str) -> None:
    """For the whole process. Any name that is not in `VERSIONS` brings back torch's own kernel."""
    if name in VERSIONS:
        attention.activate_flash_attention_impl(VERSIONS[name].torch_name)
    elif attention.current_flash_attention_impl():
        attention.restore_flash_attention_impl()


def obstacle(name: str, device: Device, major: int, width: int, dtype: torch.dtype) -> str | None:
    """Why that version cannot serve a job with heads of this width, if it cannot.

    Gradients are checked too, unless they are turned off. Afterwards torch's own kernel is in use.
    """
    version = VERSIONS[name]
    if major not in version.cards:
        return OTHER_CARD
    # A build may leave out widths and types, and the operator also serves the sound's attention
    # and the encoders'.
    training = torch.is_grad_enabled()
    cases = {(128, dtype): False, (256, dtype): False, (64, torch.float16): False}
    cases |= {(64, dtype): training, (width + -width % 8, dtype): training}
    try:
        use(name)
        for case, with_gradients in cases.items():
            if not _agrees(device, *case, with_gradients):
                return f"its results are wrong for heads of width {case[0]}"
    except Exception as error:  # Its compiler and its assertions raise errors of any kind.
        return failure(error, version.module)
    finally:
        use("")
    return None


def _agrees(device: Device, width: int, dtype: torch.dtype, with_gradients: bool) -> bool:
    """With the plain definition in fp32. The log-sum-exp counts, since ring attention needs it."""
    generator = torch.Generator().manual_seed(0)
    grad, q, k, v = (
        device.upload(torch.randn(2, length, 2, width, generator=generator).to(dtype))
        for length in (300, 300, 200, 200)
    )
    out, lse = Device.attention_forward(device, q, k, v)
    expected = [out, lse]
    if with_gradients:
        expected += Device.attention_backward(device, grad, out, lse, q, k, v)
    qkv = [x.requires_grad_(with_gradients) for x in (q, k, v)]
    got = heads_first(*torch.ops.aten._scaled_dot_product_flash_attention(*heads_first(*qkv))[:2])
    if with_gradients:
        got += torch.autograd.grad(got[0], qkv, grad)
    return all(
        (result - reference).abs().max() <= _TOLERANCE * reference.abs().max()
        for result, reference in zip(got, expected, strict=True)
    )
