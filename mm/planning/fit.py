"""Choosing what the user left unset: the fastest settings that fit. `mm train` and `mm plan`
both come here."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from mm.common.errors import UserError
from mm.common.files import GIB
from mm.common.progress import working
from mm.device.memory import USABLE
from mm.distributed.layout import Layout
from mm.parallel.layouts import can_stream
from mm.planning.activations import Modes
from mm.planning.cluster import Cluster
from mm.planning.memory import Memory, TrainingMemory
from mm.planning.settings import Settings, as_overrides, given, storable
from mm.planning.timing import step_seconds

_SAMPLES_A_VISIT = 32  # that offloaded encoders encode each time they come to the device
_CHUNKS = 4  # of the feed-forward, which then holds less than attention does
MOST_CHUNKS = 8  # for a block whose feed-forward runs beside its attention
_RETRY_SHARE = 0.85  # of an estimate that turned out too low
_NOTICEABLE = 0.98  # a smaller saving is not worth loading the weights again


@dataclass(frozen=True)
class Estimate:
    layout: Layout
    settings: Settings
    chosen: dict[str, Any]  # the settings that were not the user's, by config key
    modes: Sequence[Modes]  # of each pipeline rank's blocks
    memory: Memory
    host: float  # bytes of a machine
    seconds: float
    fits: bool

    @property
    def overrides(self) -> list[str]:
        return as_overrides(self.chosen)

    @property
    def recompute(self) -> Counter[str]:
        """How many blocks have each mode."""
        return Counter(mode for modes in self.modes for mode in modes)

    @property
    def most_recompute(self) -> str:
        return next(mode for mode in ("full", "selective", "none") if self.recompute[mode])


@working("Estimating the memory")
def fit(job: TrainingMemory, layout: Layout, cluster: Cluster) -> Estimate:
    """The fastest settings that fit this layout or, if none do, the closest."""
    _check_activation_budget(job, layout)
    best = _estimate(job, layout, cluster, _first_or_closest(job, layout, cluster))
    for group in _groups(job, layout, cluster) if best.fits else ():
        tried = (_least_recompute(job, layout, cluster, settings) for settings in group)
        if fitting := [estimate for estimate in tried if estimate.fits]:
            best = min(fitting, key=lambda estimate: estimate.seconds)
            break
    if job.config.checkpoint.background is not None:
        return best
    # It comes last: it saves a wait now and then, where less recompute speeds up every step.
    saving = _estimate(job, layout, cluster, replace(best.settings, background_save=True))
    return saving if _excess(saving.memory, cluster) <= _excess(best.memory, cluster) else best


def leanest(job: TrainingMemory, layout: Layout, cluster: Cluster) -> Memory:
    """With every saving that is open, and the share between device and host that comes closest.

    It takes two traces of a block, where `fit` can take nine.
    """
    *_, group = _groups(job, layout, cluster)
    tried = (job(layout, _most_recompute(job, layout, cluster, settings)) for settings in group)
    return min(tried, key=lambda memory: _excess(memory, cluster))


def fits(memory: Memory, cluster: Cluster) -> bool:
    return _fullness(memory, cluster) <= 1


def _first_or_closest(job: TrainingMemory, layout: Layout, cluster: Cluster) -> Settings:
    """Any settings that fit, or else the closest. Only the fewest and most chunks are traced."""
    every = [settings for group in _groups(job, layout, cluster) for settings in group]
    counts = sorted({settings.feed_forward_chunks for settings in every})
    if sum(job.trained_state(layout, 0)) > cluster.usable:  # Then only the closest is of interest.
        counts = counts[-1:]
    tried = {}
    for count in dict.fromkeys((counts[0], counts[-1])):
        for base in (settings for settings in every if settings.feed_forward_chunks == count):
            settings = _most_recompute(job, layout, cluster, base)
            if fits(memory := job(layout, settings), cluster):
                return settings
            tried[settings] = _excess(memory, cluster)
    return min(tried, key=tried.__getitem__)


def _most_recompute(
    job: TrainingMemory, layout: Layout, cluster: Cluster, base: Settings
) -> Settings:
    """That is full recompute, unless the user has chosen."""
    train = job.config.train
    settings = replace(base, recompute="full")
    if train.activation_budget_gb or train.recompute:
        settings = replace(
            base, recompute=train.recompute, activation_budget_gb=train.activation_budget_gb
        )
    return _fewest_streamed(job, layout, cluster, settings)


@working("Comparing layouts")
def fit_each(job: TrainingMemory, layouts: Iterable[Layout], cluster: Cluster) -> list[Estimate]:
    """Those that fit, fastest first; then the others, smallest first."""
    estimates = []
    refusal = None
    for layout in layouts:
        try:
            estimates.append(fit(job, layout, cluster))
        except UserError as error:  # The user's activation budget is too small for this layout.
            refusal = error
    if refusal and not estimates:
        raise refusal
    return sorted(estimates, key=lambda e: (not e.fits, e.seconds if e.fits else e.memory.peak))


def leaner(job: TrainingMemory, failed: Estimate, cluster: Cluster) -> Estimate | None:
    """The next choice after one that ran out of memory. The step is the likeliest cause, so the
    other phases shrink only when it cannot."""
    step = failed.memory.total("step")
    peak = failed.memory.peak
    limits = replace(cluster, step_gb=_RETRY_SHARE * step / GIB)
    if (estimate := fit(job, failed.layout, limits)).memory.total("step") < _NOTICEABLE * step:
        return estimate
    limits = replace(cluster, step_gb=step / GIB, memory_gb=_RETRY_SHARE * peak / USABLE / GIB)
    estimate = fit(job, failed.layout, limits)
    smaller = estimate.memory.peak < _NOTICEABLE * peak and estimate.memory.total("step") <= step
    return estimate if smaller else None


def encodes_once(job: TrainingMemory) -> bool:
    """Whether a feature store is worth filling, whatever the memory."""
    config = job.config
    if config.encode_once is not None:
        return config.encode_once
    return job.workload.repeats and not job.on_host and _may_store(job)


def _may_store(job: TrainingMemory) -> bool:
    config = job.config
    if config.enable_encoder_dp or config.encoder_offload_interval > 1:
        return False  # The user asks for encoding during training.
    return bool(storable(config)) and job.store_size() <= job.workload.disk


def _groups(job: TrainingMemory, layout: Layout, cluster: Cluster) -> Iterator[list[Settings]]:
    """A group is tried only if nothing in those before it fits. Recompute is still open."""
    config = job.config
    stated = given(config)
    can_move = not job.on_host and not config.train.cuda_graph  # blocks or activations
    share = config.train.global_batch_size // layout.dp_size

    def options(field: str, usual: Any, lean: Any, possible: object) -> list[Any]:
        if field in stated:
            return [stated[field]]
        return [usual, lean] if possible else [usual]

    store = encodes_once(job)
    chunk_counts = options("feed_forward_chunks", 1, _CHUNKS, True)
    if "feed_forward_chunks" not in stated:
        chunk_counts.append(MOST_CHUNKS)
    streams = can_move and job.frozen_models and can_stream(layout)
    stream_text = stated.get("stream_text_encoders", job.encoders.must_stream_text(cluster.usable))
    for tiled, chunks, stream, once in product(
        options("tiled_decoding", False, True, config.preview),
        chunk_counts,
        options("stream_blocks", 0, True, streams),
        options("encode_once", store, True, not store and _may_store(job)),
    ):
        base = Settings(
            stream_blocks=stream,
            encode_once=once,
            stream_text_encoders=stream_text and not job.on_host,
            tiled_decoding=tiled,
            background_save=stated.get("background_save", False),
        )
        interval = max(2, _SAMPLES_A_VISIT // share)
        can_offload = not job.on_host and job.online_weights(base)
        # Beside streaming, chunks can make room for less recompute, and so gain time.
        counts = options("feed_forward_chunks", chunks, _CHUNKS, stream and chunks == 1)
        yield [
            replace(
                base,
                feed_forward_chunks=count,
                offload_activations=offload,
                encoder_offload_interval=visits,
                batch_guidance=batched,
            )
            for count, offload, visits, batched in product(
                counts,
                options("offload_activations", False, True, can_move),
                options("encoder_offload_interval", 1, interval, can_offload),
                options("batch_guidance", True, False, config.preview),
            )
        ]


def _least_recompute(
    job: TrainingMemory, layout: Layout, cluster: Cluster, base: Settings
) -> Estimate:
    train = job.config.train
    if train.activation_budget_gb or train.recompute:
        return _estimate(job, layout, cluster, _most_recompute(job, layout, cluster, base))
    none, selective, full = (replace(base, recompute=m) for m in ("none", "selective", "full"))
    if base.stream_blocks is True and not cluster.host_gb:
        # Less recompute is more on the host, and a machine with a small card may have little.
        return _estimate(job, layout, cluster, full)
    if base.offload_activations:  # Less recompute is more to copy, so either may be faster.
        estimates = [_estimate(job, layout, cluster, each) for each in (full, selective)]
        return min(estimates, key=lambda e: e.seconds if e.fits else math.inf)

    # The first pipeline rank keeps the most. Its ladder gives the budgets that are worth trying.
    chunks = base.feed_forward_chunks
    first = job.activations(layout, 0, chunks)
    least = _least_budget(job, layout, chunks)
    choices = [full]
    for modes in first.ladder[1:-1]:
        if modes == first.modes(selective) and layout.pp_size == 1:
            choices.append(selective)
        elif (budget := first.budget(modes)) >= least:
            choices.append(replace(base, activation_budget_gb=_rounded_up(budget / GIB)))
    choices.append(none)

    def too_full(settings: Settings) -> bool:
        return not fits(job(layout, _fewest_streamed(job, layout, cluster, settings)), cluster)

    fitting = bisect_left(choices, True, key=too_full)
    return _estimate(job, layout, cluster, choices[max(0, fitting - 1)])


def _fewest_streamed(
    job: TrainingMemory, layout: Layout, cluster: Cluster, settings: Settings
) -> Settings:
    if settings.stream_blocks is not True:
        return settings
    blocks = job.spec.predictor.dimensions.blocks
    each = [replace(settings, stream_blocks=count) for count in range(blocks + 1)]
    device = replace(cluster, host_gb=None)

    def enough(settings: Settings) -> bool:
        return fits(job(layout, settings), device)

    return each[0] if enough(each[0]) else each[bisect_left(each, True, 1, blocks, key=enough)]


def _rounded_up(value: float) -> float:
    """Rounded up to four significant digits."""
    places = 3 - math.floor(math.log10(value))
    return round(math.floor(value * 10**places + 1) / 10**places, places)


def _fullness(memory: Memory, cluster: Cluster) -> float:
    """The largest share of any limit. Up to 1 fits."""
    return max(
        memory.peak / cluster.usable,
        memory.total("step") / GIB / (cluster.step_gb or math.inf),
        memory.host * cluster.local_devices / cluster.usable_host,
    )


def _excess(memory: Memory, cluster: Cluster) -> tuple[float, float]:
    """Orders what does not fit. The device counts first, since a host is easier to enlarge."""
    return max(1.0, memory.peak / cluster.usable), max(1.0, _fullness(memory, cluster))


def _estimate(
    job: TrainingMemory, layout: Layout, cluster: Cluster, settings: Settings
) -> Estimate:
    settings = _fewest_streamed(job, layout, cluster, settings)
    memory = job(layout, settings)
    chunks = settings.feed_forward_chunks
    return Estimate(
        layout,
        settings,
        settings.chosen(job.config),
        [job.activations(layout, rank, chunks).modes(settings) for rank in range(layout.pp_size)],
        memory,
        max(memory.host, memory.loading) * cluster.local_devices,
        step_seconds(job, layout, settings, cluster),
        fits(memory, cluster),
    )


def _least_budget(job: TrainingMemory, layout: Layout, chunks: int) -> float:
    """The bytes of activations that full recompute needs, on the fullest pipeline rank."""
    ranks = (job.activations(layout, rank, chunks) for rank in range(layout.pp_size))
    return max(rank.budget(rank.ladder[0]) for rank in ranks)


def _check_activation_budget(job: TrainingMemory, layout: Layout) -> None:
    if not (budget := job.config.train.activation_budget_gb):
        return
    least = _least_budget(job, layout, job.config.train.feed_forward_chunks or 1) / GIB
    if budget < least:
        raise UserError(
            f"train.activation_budget_gb={budget:g} is below the {least:.3g} GiB that full "
            "recompute needs. Raise it, lower train.micro_batch_size, or raise parallel.cp."
        )
