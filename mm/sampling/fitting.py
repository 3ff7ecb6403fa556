"""Fitting each size of video to the device."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import torch

from mm.common.errors import UserError
from mm.common.files import GIB
from mm.device import current
from mm.device.launch import local_size
from mm.device.memory import USABLE, free_host_memory
from mm.distributed.world import World
from mm.loading.config import Config
from mm.loading.lora.updates import Update
from mm.media.references import ReferenceSets
from mm.planning.sampling import Limits, SamplingMemory, SamplingSettings, Video, as_arguments
from mm.planning.sampling_advice import refusal
from mm.planning.settings import TILED
from mm.sampling.adapters import Lora

log = logging.getLogger(__name__)


class Fitter:
    """`settings` are those for the last `video`. Once parts are offloaded, they stay so.

    With `takes_turns`, the host has no room for the text encoders beside the predictor.
    """

    def __init__(
        self,
        config: Config,
        precision: torch.dtype,
        offload: bool | None,
        from_files: bool,
        adapters: Sequence[Lora],
    ) -> None:
        self._config = config
        self._precision = precision
        self._offload = offload
        self._from_files = from_files
        self._updates = defaultdict[str, list[Update]](list)
        for lora in (lora for lora in adapters if lora.strength):
            for part, updates in lora.updates.items():
                self._updates[part] += updates
        self.video: Video | None = None
        self._references: ReferenceSets = ()
        streamed = config.train.stream_blocks or 0
        self._given = self.settings = SamplingSettings(
            bool(offload),
            config.sampling.batch_guidance is not False,
            bool(config.sampling.tiled_decoding),
            config.spec.predictor.dimensions.blocks if streamed is True else streamed,
            bool(config.stream_text_encoders),
        )
        # It is measured before any weights load, since they would count twice.
        self._usable_host = USABLE * free_host_memory() / local_size()
        self.takes_turns = False

    @cached_property
    def _memory(self) -> SamplingMemory:
        return SamplingMemory(
            self._config,
            self._precision,
            not current().accelerator,
            self._from_files,
            self._updates,
            self._references,
        )

    def fit(self, video: Video, world: World) -> None:
        """Collective. The ranks' groups must exist already, since their buffers take memory."""
        if video.references != self._references:  # The traces depend on them.
            self._references = video.references
            vars(self).pop("_memory", None)
        budget = current().budget_gb(self._config.train)
        if video != self.video and (memory_gb := world.smallest(budget)):
            offload = self.settings.offload or self._offload
            self.settings = world.on_main(lambda: self._choose(video, offload, memory_gb))
            self.takes_turns = world.on_main(self._lacks_host_memory)
        self.video = video

    def _lacks_host_memory(self) -> bool:
        lacks = current().accelerator and self._memory.host(self.settings) > self._usable_host
        if lacks and not self.takes_turns:
            log.info(
                "The host has no room for both the text encoder and the predictor, so they load "
                "in turn."
            )
        return lacks

    def _can_stay(self, video: Video, best: SamplingSettings, memory_gb: float) -> bool:
        """Videos of one size differ little in their needs, and other streaming means a new load."""
        now = self.settings
        reloads = (
            best.stream_blocks != now.stream_blocks
            or best.stream_text_encoders != now.stream_text_encoders
        )
        alike = self.video and self.video.shape == video.shape
        if not (reloads and alike and best.tiled_decoding == now.tiled_decoding):
            return False
        return self._memory.peak(video, now) <= USABLE * memory_gb * GIB

    def _choose(self, video: Video, offload: bool | None, memory_gb: float) -> SamplingSettings:
        stated = self._memory.stated(offload)
        limits = Limits(memory_gb, self._usable_host)
        if not (settings := self._memory.fit(video, stated, limits)):
            raise UserError(refusal(self._memory, video, stated, limits))
        if self._can_stay(video, settings, memory_gb):
            settings = self.settings
        log.info(
            "Memory: about %.3g of %.3g GiB, with %s.",
            *(self._memory.peak(video, settings) / GIB, memory_gb),
            " ".join(as_arguments(settings)) or "everything on the device",
        )
        if (
            settings.tiled_decoding
            and not self._config.given("ae.tiling")
            and not self._given.tiled_decoding
        ):
            log.warning("Videos %s", TILED)
        return settings
