"""Fitting a diffusion job to its devices, and again if its first step still runs out of memory."""

import logging
import math
from dataclasses import replace

from mm.common.errors import UserError
from mm.common.files import GIB
from mm.data.splits import Clips
from mm.device import current
from mm.device.launch import local_size
from mm.device.memory import USABLE, free_host_memory, whole_host_memory
from mm.distributed.layout import Layout
from mm.distributed.world import World
from mm.families.capabilities import supports
from mm.families.flops import Flops
from mm.job import Job
from mm.loading.config import Config
from mm.planning.advice import advice, shortage
from mm.planning.cluster import Cluster
from mm.planning.fit import Estimate, encodes_once, fit, leaner
from mm.planning.memory import TrainingMemory
from mm.planning.settings import FLAGS, TILED, storable
from mm.planning.workload import Workload, store_folder
from mm.training.encode import fill_store

log = logging.getLogger(__name__)

_MANY_PIXELS = 2**28  # in a step
_MANY_FLOPS = 2**36  # in one sample's forward pass


class Fitter:
    """Every method is collective. The main rank decides."""

    def __init__(
        self, config: Config, layout: Layout, world: World, data: Clips, done: int
    ) -> None:
        self.config = config
        self.layout = layout
        self.world = world
        self.data = data
        here = current()
        train = config.train
        workload = world.on_main(lambda: Workload.of(config, data.datasets, done))
        self._job = TrainingMemory(config, workload, on_host=not here.accelerator)
        memory_gb = world.smallest(here.budget_gb(train))
        # A CPU job has a limit only if the user gives one.
        host_gb = world.smallest(max(1, free_host_memory()) / GIB) if here.accelerator else None
        self._cluster = Cluster(world.size, memory_gb, host_gb, node_size=local_size())
        self._estimate: Estimate | None = None
        if not supports(config.spec.predictor, "plan"):
            return
        if memory_gb or train.activation_budget_gb:
            self._estimate = world.on_main(lambda: self._first_choice(self._cluster))
            self._announce(self._estimate)
        elif self._is_large():
            # Nothing is chosen without a limit, but beyond the machine's the system kills it.
            whole = whole_host_memory() / USABLE / GIB / local_size()
            world.on_main(lambda: self._first_choice(replace(self._cluster, memory_gb=whole)))

    def _is_large(self) -> bool:
        """Whether the job is worth a memory estimate, which takes seconds."""
        shape = self._job.workload.largest
        pixels = math.prod(shape) * self.config.train.global_batch_size
        return pixels > _MANY_PIXELS or Flops(self.config.spec)(shape) > _MANY_FLOPS

    def _first_choice(self, cluster: Cluster) -> Estimate:
        estimate = fit(self._job, self.layout, cluster)
        if not estimate.fits:
            raise UserError(
                f"This job does not fit. {shortage(estimate, cluster)}\n"
                f"{advice(self._job, estimate, cluster)}"
            )
        return estimate

    def step_down(self) -> bool:
        """Take the next cheaper choice, if there is one. For one process."""
        if not (estimate := self._estimate and leaner(self._job, self._estimate, self._cluster)):
            return False
        log.warning("The first step ran out of memory. Starting it again with less.")
        self._estimate = estimate
        self._announce(estimate)
        return True

    def _announce(self, estimate: Estimate) -> None:
        limit = f" of {self._cluster.memory_gb:.3g}" if self._cluster.memory_gb else ""
        modes = ", ".join(f"{mode} in {count}" for mode, count in estimate.recompute.items())
        log.info(
            "Memory: about %.3g%s GiB a device, with %s. Recompute: %s block(s).",
            *(estimate.memory.peak / GIB, limit),
            *(" ".join(estimate.overrides) or "your settings", modes),
        )
        if estimate.host > self._cluster.usable_host:  # That is only while loading, so swap may do.
            log.warning(
                "Loading the encoders can take %.3g GiB of the host's memory, and %.3g are free.",
                *(estimate.host / GIB, self._cluster.host_gb),
            )
        if estimate.chosen.get("sampling.tiled_decoding"):
            log.warning("Previews %s", TILED)

    def prepare(self, job: Job) -> Job:
        """The job with the chosen settings. Fills its feature store, if it gets one."""
        config, estimate = self.config, self._estimate
        if estimate:
            config = config.with_values(estimate.chosen)
            job = replace(job, recompute=estimate.modes[job.mesh.pp_rank])
        else:
            config = config.with_values({"train": current().with_defaults(config.train)})
        if config.encode_once if estimate else self.world.on_main(lambda: encodes_once(self._job)):
            kinds = storable(config)
            folder = store_folder(config)
            log.info(
                "Encoding %s once, into %s (up to %.3g GiB).",
                " and ".join("clips" if "video" in flag else "captions" for flag in kinds),
                *(folder, self._job.store_size() / GIB),
            )
            config = config.with_values(kinds | {"data.cache_dir": str(folder)})
            # A kind that the user loads is theirs to fill: its encoder may not be here.
            filling = config.with_values(dict.fromkeys(FLAGS, False) | kinds)
            fill_store(
                filling, self.data, job.digests, self.world, job.progress, resuming=job.done > 0
            )
        sharers = self.layout.tp_size, self.layout.cp_size
        query = config.spec.attention_shape(
            self.data.shape, config.train.micro_batch_size, *sharers
        )
        if kernel := current().choose_attention(query, config.dtype, self._calls_per_length(job)):
            log.info("The fastest attention kernel here is %s.", kernel)
        return replace(job, config=config)

    def _calls_per_length(self, job: Job) -> float:
        """How often a rank's attention sees the same lengths, if the captions have all lengths."""
        train, spec = self.config.train, self.config.spec
        layout = self.layout
        samples = (train.steps - job.done) * train.global_batch_size / layout.dp_size
        lengths = len(self._job.workload.at_all_sizes) * spec.text_encoders[0].max_states
        passes = max(1.0, samples / train.micro_batch_size / lengths)
        return passes * spec.predictor.dimensions.blocks / layout.pp_size
