"""A loaded model's predictor: its weights, where they wait, and its passes while it samples."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

import torch

from mm import device
from mm.device import current
from mm.device.cpu import HOST
from mm.encoders.streaming import host_weights_kept
from mm.families.base import Expert
from mm.loading.config import Config
from mm.loading.lora.reading import PREDICTOR
from mm.loading.source import ModelSource
from mm.loading.weights import RunWeights
from mm.nn.block import BlockRunner
from mm.nn.features import Tensors, by_name
from mm.nn.model import Model
from mm.nn.predictor import Predictor
from mm.nn.states import Inputs
from mm.nn.transformer import Transformer
from mm.parallel.experts import index_at
from mm.parallel.inference import SamplingMesh
from mm.sampling.adapters import Lora, own_adapter
from mm.sampling.denoise import Forward, Pass
from mm.sampling.merging import BlockMatrices, MergedWeights, Survival, merge_dtype, survival
from mm.sampling.step_cache import Peers
from mm.transforms.compile import uncompiled
from mm.transforms.lora_overlay import Change, on_predictor
from mm.transforms.order import Build, build_model
from mm.transforms.streaming import Slots


class Predictors:
    """One frozen network for each expert, which load together on first use.

    To the sampler they are one `forward`, which picks a network by the timestep.
    """

    def __init__(
        self,
        source: ModelSource,
        config: Config,
        dtype: torch.dtype,
        loras: Sequence[Lora] = (),
        merge: bool = False,
        sampling_loras: Sequence[Lora] = (),
    ) -> None:
        """`config` is the source's, with the device's defaults.

        With `merge`, adapters are rounded into the weights, and so are the `sampling_loras` while
        it samples.
        """
        self.run_adapter = own_adapter(source, loras)
        self._source = source
        self._config = config
        self._dtype = dtype
        self._loras = loras
        self._sampling_loras = sampling_loras
        self._is_sampling = True
        self._merges = merge and any(lora.updates and lora.strength for lora in self._adapters())
        self._offload = False
        self._stream_blocks = 0
        self._networks: list[Predictor] = []
        self._slots = Slots()

    def __getitem__(self, index: int) -> Predictor:
        if not self._networks:
            self._networks = list(map(self._load, self._config.spec.predictor.experts()))
        return self._networks[index]

    def place(self, offload: bool, stream_blocks: int) -> None:
        """With `offload`, a network is on the device only while it runs."""
        if stream_blocks != self._stream_blocks:
            self.unload()  # they load again, to be placed anew
        if offload and not self._offload:  # smaller videos may have left them on the device
            self._slots.release()
            for network in self._networks:
                network.to(HOST)
        self._offload = offload
        self._stream_blocks = stream_blocks

    def use_sampling_loras(self, wanted: bool) -> None:
        """Those that are merged cannot be taken off, so the weights load again."""
        if self._sampling_loras and self._networks and wanted != self._is_sampling:
            self.unload()
        self._is_sampling = wanted

    def kept_beside(self) -> list[Lora]:
        """Adapters that take the memory which its own need beside the weights."""
        if not self._merges:
            return self._adapters()
        matrices = BlockMatrices(self._config.spec.predictor, self._source.from_files)
        kept = []
        for lora in self._adapters():
            parts = (part for part in lora.updates if part.startswith(PREDICTOR))
            left = {part: matrices.left_beside(lora.updates[part]) for part in parts}
            kept.append(lora._replace(updates=lora.updates | left))
        return kept

    def merge_settings(self) -> list[object]:
        return ["merged", self._is_precision_stated] if self._merges else []

    def survival(self) -> Survival | None:
        """Of the last adapter that is not for sampling alone, over all experts that it changes."""
        place = len(self._loras)
        lora = self._adapters()[place]
        if not (self._merges and lora.strength):
            return None
        experts = (e for e in self._config.spec.predictor.experts() if lora.updates.get(e.part))
        return survival([self._merged(expert, self._adapters()) for expert in experts], place)

    def unload(self) -> None:
        self._networks = []
        self._slots = Slots()
        device.free_unused()

    @contextmanager
    def sampling(
        self, mesh: SamplingMesh, changes: Sequence[Sequence[Change]]
    ) -> Iterator[Forward]:
        """`changes` lie on each network meanwhile."""
        self.use_sampling_loras(True)
        running: dict[int, Callable[..., Tensors]] = {}
        peers = Peers(mesh.sum_for_prompt)

        def forward(inputs: Inputs, call: Pass) -> Tensors:
            index = index_at(self._config.spec, call.timestep)
            if index not in running:
                running.clear()
                stack.close()  # the network before it is finished
                running[index] = stack.enter_context(self.running(index, mesh))
                stack.enter_context(on_predictor([self[index]], changes[index]))
                # The few steps of a turbo adapter do not repay compiling, unless videos are many.
                is_adapted = changes[index] or self._sampling_loras
                if is_adapted and "train.compile" not in self._source.config.stated_keys():
                    stack.enter_context(uncompiled())
            runner = None
            if isinstance(network := self[index], Transformer):
                keep_keys = not (self._stream_blocks or changes[index])
                runner = call.cache.runner(call.name, network, peers, keep_keys)
            output = running[index](inputs, runner)
            return {name: mesh.all_prompts(rows) for name, rows in output.items()}

        with ExitStack() as stack:
            yield forward

    @contextmanager
    def running(self, index: int, mesh: SamplingMesh) -> Iterator[Callable[..., Tensors]]:
        """That network's forward pass, while it is on the device."""
        network = self[index]

        def predict(inputs: Inputs, runner: BlockRunner | None = None) -> Tensors:
            with current().autocast(self._dtype):
                if isinstance(network, Transformer):
                    return by_name(network(inputs, runner))
                return by_name(network(inputs))

        try:
            with host_weights_kept([network]) if self._offload else nullcontext():
                network.to(current().torch_device)
                if isinstance(network, Transformer):
                    mesh.split(network)
                yield predict
        finally:
            if self._offload:
                self._slots.release()  # which leaves a streamed network nothing to move
                network.to(HOST)
                current().release_memory()

    def _adapters(self, sampling: bool = True) -> list[Lora]:
        return [self.run_adapter, *self._loras, *(self._sampling_loras if sampling else ())]

    @property
    def _is_precision_stated(self) -> bool:
        config = self._source.config
        return bool(config.spec.predictor.dtype) or "train.precision" in config.stated_keys()

    def _merged(self, expert: Expert, adapters: Sequence[Lora]) -> MergedWeights:
        source = self._source
        base = source.weights(expert)
        if isinstance(base, RunWeights) and base.base:  # The run's adapter is among the others.
            base = base.base
        stored = source.run.base(expert) if source.run else expert
        files = stored.config if stored else expert.config.read_from(None, None)
        dtype = merge_dtype(files, self._dtype, self._is_precision_stated)
        changes = [Change(lora.updates.get(expert.part, ()), lora.strength) for lora in adapters]
        return MergedWeights(base, BlockMatrices(expert.config, source.from_files), changes, dtype)

    def _load(self, expert: Expert) -> Predictor:
        source = self._source
        if expert.part not in self.run_adapter.updates:
            source = source.without_adapter()

        def fill(network: Model) -> None:
            if self._merges:
                self._merged(expert, self._adapters(self._is_sampling)).fill(network)
                return
            source.fill(network, expert)
            for lora in self._loras:
                lora.merge_into(network, expert.part)

        settings = {
            "train.stream_blocks": self._stream_blocks,
            "train.cuda_graph": False,
            "train.offload_activations": False,
        }
        build = Build(
            self._config.with_values(settings),
            self._dtype,
            expert.config,
            from_files=source.from_files,
            frozen=True,
            slots=self._slots,
            device=HOST if self._offload or self._stream_blocks else None,
        )
        return build_model(expert.config.build(), build, fill)
