"""One module, laid out over the ranks. Every method is collective."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from copy import copy
from itertools import islice
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mm.common.errors import UserError
from mm.config.values import Recompute
from mm.device import current
from mm.distributed.mesh import Mesh
from mm.distributed.packing import pack, unpack
from mm.families.base import PredictorConfig
from mm.job import Job
from mm.loading.training_adapters import TrainingAdapters
from mm.nn.features import Tensors
from mm.nn.gradients import needs_gradients
from mm.nn.model import OWN_ADAPTER, Model
from mm.nn.predictor import Predictor
from mm.nn.states import Hidden, Pack, hidden_from
from mm.nn.tiles import Sparsity
from mm.nn.transformer import Transformer
from mm.parallel.schedule import Schedule, StageForward, in_turn
from mm.transforms.order import Build, build_model
from mm.transforms.recompute import uniform
from mm.transforms.streaming import Slots
from mm.weights.shards import is_distributed, local


class Batch(NamedTuple):
    """A micro-batch. Anything with `inputs` and `weight` will do."""

    inputs: Any  # the module's one argument
    weight: float  # how many samples it counts as


class Totals(NamedTuple):
    """Sums over the whole global batch, the same on every rank."""

    value: Tensor  # of what `loss_fn` returned
    weight: Tensor


# From the module's output and the micro-batch, to values whose sum is differentiated.
LossFn = Callable[[Any, Any], Tensor]


def _in_fp32(prediction: Tensor | Tensors) -> Tensor | Tensors:
    if isinstance(prediction, Tensor):
        return prediction.float()
    return {name: tensor.float() for name, tensor in prediction.items()}


def _taken_over(received: Tensor) -> Hidden | Pack:
    """What the stage before has sent."""
    hidden = hidden_from(tree := unpack(received))
    if torch.is_grad_enabled() and not needs_gradients(tree):
        # Nothing has trained so far. That stage still waits for an answer, but never reads it.
        received.grad = received.detach()
    return hidden


def _schedule_for(mesh: Mesh) -> Schedule:
    if not mesh.layout.megatron:
        return in_turn
    from mm.parallel.megatron import MegatronSchedule  # importing Megatron takes seconds

    return MegatronSchedule(mesh)


class Network:
    _in_pipeline: ClassVar[list["Network"]] = []  # while its schedule runs
    _refusals: ClassVar[list[str]] = []

    def __init__(
        self,
        job: Job,
        create: Callable[[], Model],
        fill: Callable[[Model], None] | None = None,
        *,
        prefix: str = "",
        frozen: bool = False,
        sharded: bool = True,
        weights: PredictorConfig | None = None,
        slots: Slots | None = None,
        adapters: Sequence[str] = (),
        training_adapters: TrainingAdapters | None = None,
    ) -> None:
        """With `fill`, the module is created on the meta device, so that only this rank's pieces
        take memory. Unless it is `sharded`, every rank keeps all of it. A predictor that names its
        `weights` can be quantised and streamed, through `slots` if it shares them. With a LoRA, it
        has room for these further `adapters`. `fill` also fills any `training_adapters`."""
        self.mesh = job.mesh
        self.layout = job.mesh.layout
        self.dtype = job.config.dtype
        self.frozen = frozen
        self.sharded = sharded
        self._adapter: str | None = OWN_ADAPTER
        self.sparsity: Sparsity | None = weights.sparse if weights else None
        self.stages: list[Model] = []
        model = create()
        modes = iter(self._recompute_modes(job, model))
        stages = self.layout.stages(len(model.own_blocks()))
        for blocks in stages[self.mesh.pp_rank :: self.layout.pp_size]:
            model = create() if self.stages else model
            model = model if fill else model.to(current().torch_device)
            build = Build(
                job.config,
                self.dtype,
                weights,
                frozen=frozen,
                mesh=job.mesh,
                sharded=sharded,
                stage=blocks,
                recompute=list(islice(modes, len(blocks))),
                adapters=adapters,
                training_adapters=training_adapters,
                slots=slots,
            )
            self.stages.append(build_model(model, build, fill))
        self._collect_parameters(prefix)
        self._schedule = _schedule_for(job.mesh)

    def at(self, timestep: float) -> "Network":
        """The network that denoises at this timestep, when sampling."""
        return self

    def with_adapter(self, name: str | None) -> "Network":
        """A network that shares this one's frozen base: with that adapter, or frozen with none.

        The adapter's weights are named after it, and are not filled.
        """
        other = copy(self)
        other._adapter = name
        other.frozen = name is None
        other._collect_parameters(f"{name}.")
        return other

    def _collect_parameters(self, prefix: str) -> None:
        for stage in self.stages:
            stage.use_adapter(self._adapter)
        named = (item for stage in self.stages for item in stage.named_weights().items())
        self.parameters = {prefix + name: w for name, w in named if w.requires_grad}
        copies = [float(self._copies(weight)) for weight in self.parameters.values()]
        self._copies_of = current().upload(torch.tensor(copies))

    def _recompute_modes(self, job: Job, model: Model) -> Sequence[Recompute]:
        mode = "none" if self.frozen else job.config.train.recompute or "none"
        count = len(self.layout.blocks_on(self.mesh.pp_rank, len(model.own_blocks())))
        if self.frozen or not isinstance(model, Transformer):
            return [mode] * count
        return job.recompute or uniform(mode, count, self.layout)

    def __call__(self, inputs: Any) -> Any:
        """The module's output, on every rank. It has gradients where there is no pipeline."""
        if self._refusals:
            raise UserError(self._refusals[-1])
        if self._adapter != self.stages[0].adapter and torch.is_grad_enabled():
            # Recompute would rebuild the pass that is under way with the wrong adapter.
            raise UserError("A network that shares its base can only be called without gradients.")
        if self.layout.cp_size > 1:
            inputs = tree_map_only(Tensor, self._with_whole_gradient, inputs)
        if self.layout.pp_size == 1:
            output = self._run(0, inputs)
        else:
            if self._in_pipeline or (torch.is_grad_enabled() and not self.frozen):
                self.require_no_pipeline("Calling a network with gradients, or on a prediction,")
            output = self._call_stages(inputs)
        if not torch.is_grad_enabled() or self.layout.pp_size > 1:
            self._reshard()
        return output

    @classmethod
    @contextmanager
    def calls_refused(cls, why: str) -> Iterator[None]:
        """For code that the ranks do not run equally often."""
        cls._refusals.append(why)
        try:
            yield
        finally:
            cls._refusals.pop()

    def require_no_pipeline(self, what: str) -> None:
        if (size := self.layout.pp_size) > 1:
            raise UserError(f"{what} does not work with parallel.pp={size}. Remove that.")

    def forward_backward(
        self,
        batches: Sequence[Any],
        loss_fn: LossFn,
        *,
        prepare: Callable[[Any], Any] = lambda batch: batch,
        scale: Tensor | float = 1.0,
    ) -> Totals:
        """Add to the gradients those of `scale` times the sum over all ranks' micro-batches.

        `prepare` turns each into a `Batch`, without gradients, and may call any network.
        """
        totals = torch.zeros(2, device=current().torch_device)
        prepare = torch.no_grad()(prepare)
        counts = self.mesh.cp_rank == self.mesh.tp_rank == 0  # the rest of its group repeat it
        scale = scale * self.layout.dp_size * self.layout.cp_size  # reducing takes their mean
        ready = {}
        if self.layout.pp_size > 1:  # no other network can run once the stages are under way
            first, last = self.stages[0].pre_process, self.stages[-1].post_process
            for index, batch in enumerate(map(prepare, batches)):
                ready[index] = batch if last else Batch(batch.inputs if first else None, 0)

        def forward(index: int, number: int, received: Tensor | None) -> Tensor:
            stage: Any = self.stages[index]
            batch = ready[number] if ready else prepare(batches[number])
            output = self._run(index, batch.inputs, received)
            if stage.post_process:
                output = loss_fn(output, batch).sum()
                stage.use_adapter(self._adapter)  # another network may have run on this base
                if counts:
                    totals[0] += output.detach()
                    totals[1] += batch.weight
                output = output * scale
            if self.sharded and self.layout.replicate > 1 and output.requires_grad:
                # Replicas exchange gradients only in the last micro-batch's backward pass.
                final = number == len(batches) - 1
                output.register_hook(lambda _: stage.set_requires_all_reduce(final))
            return output

        self._run_schedule(forward, len(batches))
        return Totals(*self.mesh.sum(totals).unbind())

    def evaluate(self, batches: Sequence[Any], loss_fn: LossFn, **options: Any) -> float:
        """The mean over all ranks' samples. The options are those of `forward_backward`."""
        with self.evaluating():
            value, weight = self.forward_backward(batches, loss_fn, **options)
        return (value / weight).item()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """Without gradients or dropout."""
        was_training = self.stages[0].training
        for stage in self.stages:
            stage.eval()
        with torch.no_grad():
            yield
        self._reshard()
        for stage in self.stages:
            stage.train(was_training)

    def gradients(self) -> tuple[list[Tensor], Tensor]:
        """This rank's pieces, reduced over the ranks, and the squared norm of the whole."""
        # A weight that was not reached has a zero gradient, as it would when sharded.
        weights = self.parameters.values()
        grads = [torch.zeros_like(local(w)) if w.grad is None else local(w.grad) for w in weights]
        if not self.sharded and self.layout.ranks > 1:
            flat = self.mesh.sum(torch.cat([grad.flatten() for grad in grads])) / self.layout.ranks
            pieces = zip(flat.split([grad.numel() for grad in grads]), grads, strict=True)
            return [piece.view_as(grad) for piece, grad in pieces], flat.square().sum()
        if not grads:  # The LoRA is on other pipeline stages.
            return grads, self.mesh.sum(self._copies_of.sum())
        squares = torch.stack(torch._foreach_norm(grads)).square() / self._copies_of
        return grads, self.mesh.sum(squares.sum())

    def average_buffers(self) -> None:
        """Average running statistics over the ranks, since a checkpoint holds one copy."""
        for buffer in self.stages[0].buffers() if self.layout.ranks > 1 else ():
            if buffer.is_floating_point():
                buffer.copy_(self.mesh.sum(buffer / self.layout.ranks))

    def _copies(self, weight: Any) -> int:
        """How many ranks hold the same piece of a sharded weight."""
        axes = weight.device_mesh.mesh_dim_names if is_distributed(weight) else ()
        split = "tp" in axes and not weight.placements[axes.index("tp")].is_replicate()
        return self.layout.replicate * (1 if split else self.layout.tp_size)

    def _with_whole_gradient(self, tensor: Tensor) -> Tensor:
        """A context rank gives an input only its own tokens' gradient, so the ranks add them up."""
        if not (tensor.requires_grad and torch.is_grad_enabled()):
            return tensor

        def summed(grad: Tensor) -> Tensor:
            total = grad.clone(memory_format=torch.contiguous_format)
            dist.all_reduce(total, group=self.mesh.cp_group)
            return total

        view = tensor.view_as(tensor)
        view.register_hook(summed)
        return view

    def _run(self, index: int, inputs: Any, received: Tensor | None = None) -> Any:
        """Stages pass on one packed tensor, since Megatron back-propagates through only one."""
        stage = self.stages[index]
        stage.use_adapter(self._adapter)
        if self.sparsity and isinstance(stage, Transformer):
            stage.sparsity = self.sparsity
        if received is not None:
            inputs = _taken_over(received)
        with current().autocast(self.dtype):
            output = stage(inputs)
        if not stage.post_process:
            return pack(output)
        if isinstance(output, Pack):
            return Pack(map(_in_fp32, output))
        if isinstance(stage, Predictor) or isinstance(output, Tensor):
            return _in_fp32(output)
        return output

    @torch.no_grad()
    def _call_stages(self, inputs: Any) -> Any:
        outputs = []
        nothing = torch.zeros(1, 1, 1, device=current().torch_device)

        def forward(index: int, number: int, received: Tensor | None) -> Tensor:
            # The interleaved schedule needs several micro-batches. All but the first are empty.
            output = nothing if number else self._run(index, inputs, received)
            if not self.stages[index].post_process:
                return output
            outputs.append(output)
            return nothing.sum()

        self._run_schedule(forward, self.layout.forward_count(1))
        return self.mesh.from_stage(self.layout.pp_size - 1, outputs[:1])[0]

    def _run_schedule(self, forward: StageForward, count: int) -> None:
        self._in_pipeline.append(self)
        try:
            self._schedule(forward, count)
        finally:
            self._in_pipeline.pop()

    def _reshard(self) -> None:
        """After a forward pass with no backward one, the root's gathered weights would go stale."""
        for stage in self.stages:
            if reshard := getattr(stage, "reshard", None):
                reshard()
