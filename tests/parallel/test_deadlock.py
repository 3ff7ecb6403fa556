"""Pipeline ranks' messages, replayed as if each blocked until its peer took it.

gloo buffers sends, so a run over it cannot show an order that would hang NCCL.
"""

from collections import deque
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from mm.distributed.groups import disconnect
from mm.distributed.layout import Layout
from mm.distributed.mesh import Mesh


def messages(layout, rank, count, backward):
    """One rank's, in order: (is a send, peer, what must match at the other end)."""
    from mm.parallel.megatron import MegatronSchedule

    found = deque()

    def note(sending, tensor, peer, group):
        found.append((sending, peer, (group is dist.group.WORLD, tensor.dtype)))
        if not sending:
            tensor.data.fill_(1)  # every shape is [1, 1, 1]
        return SimpleNamespace(wait=lambda: None)

    def forward(stage, index, received):
        output = torch.ones(1, 1, 1, requires_grad=True) * (1 if received is None else received)
        return (
            output.sum() if (rank, stage) == (layout.pp_size - 1, layout.vpp_size - 1) else output
        )

    dist.init_process_group("fake", store=FakeStore(), rank=rank, world_size=layout.pp_size)
    try:
        with pytest.MonkeyPatch.context() as patch, torch.set_grad_enabled(backward):
            patch.setattr(dist, "isend", lambda tensor, dst, group: note(True, tensor, dst, group))
            patch.setattr(dist, "irecv", lambda tensor, src, group: note(False, tensor, src, group))
            MegatronSchedule(Mesh(layout, 60))(forward, count)
    finally:
        disconnect()
    return found


def hangs(layout, count, backward):
    queues = [messages(layout, rank, count, backward) for rank in range(layout.pp_size)]
    assert all(queues)

    def deliver(rank):
        sending, peer, kind = queues[rank][0] if queues[rank] else (False, 0, None)
        if matched := sending and queues[peer] and queues[peer][0] == (False, rank, kind):
            queues[rank].popleft()
            queues[peer].popleft()
        return matched

    while any(map(deliver, range(layout.pp_size))):
        continue
    return any(queues)


@pytest.mark.parametrize("vpp", [1, 2, 4])
@pytest.mark.parametrize("pp", [2, 3, 4, 8])
@pytest.mark.slow
def test_no_schedule_deadlocks(pp, vpp):
    layout = Layout(pp_size=pp, vpp_size=vpp, megatron=True)
    counts = {layout.forward_count(asked) for asked in (1, 2, pp, 3 * pp)}
    assert [(n, back) for n in counts for back in (True, False) if hangs(layout, n, back)] == []


def test_the_replay_finds_the_deadlock_that_fillers_prevent():
    assert hangs(Layout(pp_size=2, vpp_size=2, megatron=True), 2, True)
