"""Ring attention. Each rank keeps its queries, and the keys and values go round.

Tensors are [B, own tokens + text, heads, D]. Every rank has all of the text, which stays.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.distributed_c10d import _resolve_process_group

from mm.device import current
from mm.device.tiled import empty_results


class _Ring:
    """Of the ranks of a group that are `stride` apart, which hold these `lengths` of tokens."""

    def __init__(self, group: Any, stride: int, lengths: Sequence[int]) -> None:
        self._group, self._stride, self._lengths = _resolve_process_group(group), stride, lengths
        self._place = self._group.rank() // stride
        self.share = lengths[self._place]

    def pass_on(self, block: Tensor, turn: int) -> Callable[[], Tensor]:
        """Send [2, B, L, heads, D] on. The result waits for the block of the next turn."""
        group, block = self._group, block.contiguous()
        length = self._lengths[(self._place - turn - 1) % len(self._lengths)]
        received = block.new_empty(*block.shape[:2], length, *block.shape[3:])
        after, before = ((group.rank() + way * self._stride) % group.size() for way in (1, -1))
        operations = [
            dist.P2POp(dist.isend, block, group=group, group_peer=after),
            dist.P2POp(dist.irecv, received, group=group, group_peer=before),
        ]
        requests = dist.batch_isend_irecv(operations)

        def wait() -> Tensor:
            for request in requests:
                request.wait()
            return operations[1].tensor  # the list also keeps what is sent alive

        return wait

    def blocks(self, k: Tensor, v: Tensor, visible: Tensor | None) -> Iterator[Sequence[Any]]:
        """Keys, values and mask: this rank's with the text, then each other's. The next block
        travels while the caller works on one."""
        block, keys = torch.stack([k[:, : self.share], v[:, : self.share]]), (k, v, visible)
        for turn in range(len(self._lengths) - 1):
            arriving = self.pass_on(block, turn)
            yield keys
            block = arriving()
            keys = (block[0], block[1], None)
        yield keys


# One operator, so that the compiler and selective recompute do not look into its loop.
@torch.library.custom_op("mm::ring_attention", mutates_args=())
def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor | None,
    group: str,
    stride: int,
    lengths: list[int],
) -> tuple[Tensor, Tensor]:
    """Also returns the log-sum-exp. `visible` is for this rank's keys."""
    total = q.new_zeros(q.shape, dtype=torch.float32)
    lse = total.new_full(q.shape[:-1], -torch.inf)
    for keys in _Ring(group, stride, lengths).blocks(k, v, visible):
        out, partial_lse = current().attention_forward(q, *keys)
        total.lerp_(out.float(), torch.sigmoid(partial_lse - lse)[..., None])
        torch.logaddexp(lse, partial_lse, out=lse)
    return total.to(q.dtype), lse


ring_attention.register_fake(empty_results)


@torch.library.custom_op("mm::ring_gradients", mutates_args=())
def _gradients(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    visible: Tensor | None,
    group: str,
    stride: int,
    lengths: list[int],
) -> tuple[Tensor, Tensor, Tensor]:
    """A block's gradients follow it round in fp32, and the last turn brings them home."""
    ring, dq = _Ring(group, stride, lengths), q.new_zeros(q.shape, dtype=torch.float32)
    arriving = None
    for turn, keys in enumerate(ring.blocks(k, v, visible)):
        partial_dq, *others = current().attention_backward(grad, out, lse, q, *keys)
        dq += partial_dq
        sums = torch.stack(others).float()
        if arriving:
            sums += arriving()
        else:
            sums, text = sums[:, :, : ring.share], sums[:, :, ring.share :]
        arriving = ring.pass_on(sums, turn)
    assert arriving
    dk, dv = (torch.cat(pair, dim=1).to(k.dtype) for pair in zip(arriving(), text, strict=True))
    return dq.to(q.dtype), dk, dv


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:4])
    ctx.ring = inputs[4:]


_gradients.register_fake(lambda *inputs: tuple(x.new_empty(x.shape) for x in inputs[3:6]))
ring_attention.register_autograd(
    lambda ctx, grad, _: (*_gradients(grad, *ctx.saved_tensors, *ctx.ring), *[None] * 4),
    setup_context=_save,
)
