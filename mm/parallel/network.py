"""This rank's share of a SoRAModel, and the gradients of one global batch."""

from collections.abc import Callable, Iterable, Sequence
from itertools import islice, repeat
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mm.common.errors import UserError
from mm.config.schema import Config
from mm.config.values import Recompute
from mm.device import DTYPES, current
from mm.distributed.mesh import Mesh
from mm.distributed.packing import CARRIER, pack, unpack
from mm.encoders.frozen import Encoders
from mm.families.base import Expert
from mm.nn.lora import inject
from mm.nn.predictor import Hidden, Inputs, Predictor, Transformer
from mm.parallel.schedule import schedule_for
from mm.recipes.model import Batch, NoisedBatch, SoRAModel
from mm.transforms.compile import tune
from mm.transforms.context_parallel import split_tokens
from mm.transforms.graphs import Graphs
from mm.transforms.recompute import uniform, waiting
from mm.transforms.shard import Totals, meet_replicas_once, reshard, shard, summed


class Engine:
    def __init__(
        self,
        config: Config,
        mesh: Mesh,
        expert: Expert,
        fill: Callable[[Predictor], None],
        *,
        frozen: bool = False,
        recompute: Sequence[Recompute] = (),
    ) -> None:
        """`fill` gives each stage its first values, once it is laid out. `recompute` has a mode
        for each of this rank's blocks, in place of the config's one for all."""
        self.config, self.mesh, self.expert, self.frozen = config, mesh, expert, frozen
        self.layout = layout = mesh.layout
        self.precision = DTYPES[config.train.precision or "fp32"]
        self.models: list[SoRAModel] = []
        self._modes = iter(recompute if recompute and not frozen else self._uniform_modes())
        for blocks in layout.stages(expert.config.dimensions.blocks)[mesh.pp_rank :: layout.pp]:
            fill(predictor := self._lay_out(blocks))
            model = SoRAModel(
                config, predictor=predictor, encoders=Encoders(None, []), expert=expert
            )
            if not frozen and not model.trainable():
                raise UserError(
                    f"lora.target_modules leaves the stage of blocks {blocks.start} to "
                    f"{blocks.stop - 1} nothing to train."
                )
            self.models.append(model)
        self.parameters = {n: w for model in self.models for n, w in model.trainable().items()}
        self.totals = Totals(self.parameters, mesh, config.train.global_batch_size)
        self._schedule = schedule_for(self.models, mesh)

    def _uniform_modes(self) -> Iterable[Recompute]:
        mode = "none" if self.frozen else self.config.train.recompute or "none"
        if not self.expert.config.family.splittable:
            return repeat(mode)
        blocks = self.layout.blocks_on(self.mesh.pp_rank, self.expert.config.dimensions.blocks)
        return uniform(mode, len(blocks), self.layout)

    def _lay_out(self, blocks: range) -> Predictor:
        """On the meta device until the last line, so only this rank's pieces take memory."""
        layout, mesh, train = self.layout, self.mesh, self.config.train
        predictor = self.expert.config.build()
        if self.frozen:
            predictor.requires_grad_(False).store_matrices_in(self.precision)
        elif self.config.lora:
            inject(predictor, self.config.lora, self.precision)
        if isinstance(predictor, Transformer):
            predictor.keep_stage(blocks)
            if layout.tp > 1:
                from mm.transforms.tensor_parallel import cut_block

                for block in predictor.named_blocks().values():
                    cut_block(block, mesh.devices["tp"])
            if layout.cp > 1:
                split_tokens(predictor, mesh.cp_group)
        own = predictor.own_blocks()
        modes = list(islice(self._modes, len(own)))
        offload = waiting(len(own), layout) if train.offload_activations else 0
        tune(own, modes, train.compile, offload=offload, varying=not train.cuda_graph)
        if train.cuda_graph and isinstance(predictor, Transformer):
            predictor.run_blocks = Graphs(predictor)  # type: ignore[method-assign]
        shard(predictor, own, mesh, self.precision)
        return predictor.to_empty(device=current().torch_device)

    def accumulate(self, micro_batches: Sequence[Batch], loss_scale: Tensor | float) -> Tensor:
        """Forward and backward. Returns this rank's part of the sums of losses and of weights."""
        totals = torch.zeros(2, device=current().torch_device)
        counts = (
            self.mesh.cp_rank == self.mesh.tp_rank == 0
        )  # the other ranks of its group repeat this one
        # FSDP2 averages over its ranks, where we want the sum.
        scale = loss_scale * self.layout.dp * self.layout.cp / self.config.train.global_batch_size

        def forward(stage: int, index: int) -> Tensor:
            model, batch = self.models[stage], micro_batches[index]
            output = model(batch)
            if model.pre_process and counts:
                totals[1] += (
                    batch.weight if isinstance(batch, NoisedBatch) else sum(s.weight for s in batch)
                )
            if model.post_process:
                loss = model.compute_loss(output) * len(output.output)
                if counts:
                    totals[0] += loss.detach()
                output = loss * scale
            if self.layout.replicate > 1:
                meet_replicas_once(model.predictor, output, index == len(micro_batches) - 1)
            return output

        self._schedule(forward, len(micro_batches))
        return totals

    @torch.no_grad()
    def evaluate(self, micro_batches: Sequence[Batch]) -> float:
        """Collective: the mean loss over all ranks' micro-batches."""
        loss, weight = summed(self.accumulate(micro_batches, 1.0), self.mesh).unbind()
        for model in self.models:
            reshard(model.predictor)
        return (loss / weight).item()

    @torch.no_grad()
    def predict(self, inputs: Inputs | None) -> Tensor:
        """Collective: one pass through all stages. The first takes inputs; all get the result."""
        state: Any = inputs
        for stage in range(stages := self.layout.pp * self.layout.vpp):
            chunk, owner = divmod(stage, self.layout.pp)
            if owner == self.mesh.pp_rank:
                with current().autocast(self.precision):
                    state = self.models[chunk].predictor(state)
                reshard(self.models[chunk].predictor)
            if stages > 1:
                state = self._broadcast(state, owner)
                state = state if stage == stages - 1 else Hidden(*state)
        return state.float()

    def _broadcast(self, state: Any, owner: int) -> Any:
        group, device = self.mesh.devices.get_group("pp"), current().torch_device
        packed = pack(state).flatten() if owner == self.mesh.pp_rank else None
        size = current().upload(torch.tensor(0 if packed is None else len(packed)))
        dist.broadcast(size, group=group, group_src=owner)
        packed = torch.empty(int(size), dtype=CARRIER, device=device) if packed is None else packed
        dist.broadcast(packed, group=group, group_src=owner)
        return unpack(packed)
