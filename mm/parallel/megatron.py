"""Runs a step's micro-batches through megatron-core's own schedules."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from mm.common.errors import UserError
from mm.device import current
from mm.distributed.mesh import Mesh
from mm.distributed.packing import CARRIER
from mm.parallel.schedule import StageForward

try:
    with warnings.catch_warnings(action="ignore"):  # about fused kernels that we do not use
        from megatron.core.enums import ModelType
        from megatron.core.pipeline_parallel import p2p_communication, schedules
        from megatron.core.process_groups_config import ProcessGroupCollection
        from megatron.core.transformer import TransformerConfig
except ModuleNotFoundError as error:
    raise UserError(f"parallel.mode=megatron needs megatron-core, on Linux ({error}).") from None


class _Stage(nn.Module):
    """A model as the schedules expect to see it."""

    model_type = ModelType.encoder_or_decoder

    def __init__(self, index: int, config: Any) -> None:
        super().__init__()
        self.index = index
        self.config = config
        self.received: Tensor | None = None

    def set_input_tensor(self, tensors: Sequence[Tensor | None]) -> None:
        self.received = tensors[0]


class _Communicator(p2p_communication.P2PCommunicator):
    def _communicate_shapes(
        self, send_next: Tensor | None, send_prev: Tensor | None, recv_prev: bool, recv_next: bool
    ) -> tuple[list[int], list[int]]:
        """Megatron batches these. With two stages both neighbours are one rank, and a batch can
        swap the shape of the activations with that of the gradients."""

        def shape(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else current().upload(torch.tensor(tensor.shape))

        from_prev, from_next = (
            torch.zeros(3, dtype=torch.int64, device=current().torch_device) for _ in range(2)
        )
        to_prev, to_next = shape(send_prev), shape(send_next)
        requests = p2p_communication._p2p_ops(
            tensor_send_prev=to_prev,
            tensor_recv_prev=from_prev if recv_prev else None,
            tensor_send_next=to_next,
            tensor_recv_next=from_next if recv_next else None,
            group=self.pp_group,
            prev_pipeline_rank=self.prev_rank,
            next_pipeline_rank=self.next_rank,
        )
        for request in requests.values():
            request.wait()
        return from_prev.tolist(), from_next.tolist()


class MegatronSchedule:
    def __init__(self, mesh: Mesh) -> None:
        layout = mesh.layout
        config = TransformerConfig(
            # Required, but only the pipeline settings are read.
            num_layers=layout.pp_size * layout.vpp_size,
            hidden_size=1,
            num_attention_heads=1,
            pipeline_model_parallel_size=layout.pp_size,
            virtual_pipeline_model_parallel_size=layout.vpp_size if layout.vpp_size > 1 else None,
            pipeline_dtype=CARRIER,
            variable_seq_lengths=True,
            moe_token_dispatcher_type="alltoall",  # variable lengths demand it
            batch_p2p_comm=False,  # see _Communicator
        )
        self.stages = [_Stage(index, config) for index in range(layout.vpp_size)]
        self.groups = groups = ProcessGroupCollection()
        groups.pp, groups.tp = mesh.devices.get_group("pp"), mesh.devices.get_group("tp")
        groups.cp, groups.dp_cp = mesh.cp_group, mesh.devices.get_group("shard")
        groups.embd = groups.pos_embd = None
        self.communicator = _Communicator(groups.pp, config)
        if layout.vpp_size > 1:
            self.schedule = schedules.forward_backward_pipelining_with_interleaving
        elif layout.pp_size > 1:
            self.schedule = schedules.forward_backward_pipelining_without_interleaving
        else:
            self.schedule = schedules.forward_backward_no_pipelining

    def __call__(self, forward: StageForward, count: int) -> None:
        undo = count / self.groups.cp.size()  # the schedule rescales the last stage's output

        def step(indices: Iterator[int], stage: _Stage) -> tuple[Tensor, Any]:
            received, stage.received = stage.received, None
            return forward(stage.index, next(indices), received), lambda out: (out * undo, {})

        with _on_our_device():
            self.schedule(
                forward_step_func=step,
                data_iterator=[iter(range(count)) for _ in self.stages],
                model=self.stages,
                num_microbatches=count,
                seq_length=1,  # shapes travel with the tensors
                micro_batch_size=1,
                forward_only=not torch.is_grad_enabled(),
                p2p_communicator=self.communicator,
                pg_collection=self.groups,
            )


@contextmanager
def _on_our_device() -> Iterator[None]:
    """Only these two modules see the stand-in, so the model's own operators pay nothing."""
    schedules.torch = p2p_communication.torch = current().in_place_of_cuda()
    try:
        yield
    finally:
        schedules.torch = p2p_communication.torch = torch
