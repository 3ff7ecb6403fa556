"""The time of a training step. docs/parallel.md states the model."""

from mm.distributed.layout import Layout, ulysses_and_ring
from mm.planning.cluster import Cluster
from mm.planning.memory import TrainingMemory
from mm.planning.settings import Settings


def step_seconds(
    job: TrainingMemory, layout: Layout, settings: Settings, cluster: Cluster
) -> float:
    ranks = [_Rank(job, layout, rank, settings, cluster) for rank in range(layout.pp_size)]
    micro_batch, replicas = max((rank.micro_batch(), rank.replicas()) for rank in ranks)
    slots = ranks[0].activations.micro_batches + (layout.pp_size - 1) / layout.vpp_size
    seconds = micro_batch * slots + max(0.0, replicas - micro_batch / 2)
    if (interval := settings.encoder_offload_interval) > 1:
        seconds += cluster.round_trip(job.online_weights(settings)) / interval
    captions = job.config.train.global_batch_size / layout.dp_size
    seconds += captions * cluster.round_trip(job.streamed_text(settings)) / 2
    if job.config.train.optimizer == "muon":  # The ranks share the matrices out.
        seconds += cluster.computing(job.weights.muon_flops / layout.ranks)
    return seconds


class _Rank:
    """The seconds of one pipeline rank. Each of its blocks counts as the model's mean block."""

    def __init__(
        self, job: TrainingMemory, layout: Layout, rank: int, settings: Settings, cluster: Cluster
    ) -> None:
        self.job = job
        self.layout = layout
        self.rank = rank
        self.settings = settings
        self.cluster = cluster
        self.activations = job.activations(layout, rank, settings.feed_forward_chunks)
        self.modes = self.activations.modes(settings)
        self.size = job.spec.predictor.dimensions
        self.passes = job.passes(layout)
        self.trained, self.plain = self.passes  # with gradients, and without
        # The backward pass ends at the first block that trains.
        pairs = zip(self.activations.blocks, self.modes, strict=True)
        self.reached = [mode for block, mode in pairs if block >= job.weights.forward_only]
        recomputed = (len(self.reached) - self.reached.count("none")) / len(self.modes)
        self.forwards = self.trained * (1 + recomputed) + self.plain
        self.backwards = self.trained * len(self.reached) / len(self.modes)

        # From here on, it is this rank's share of one block's forward pass.
        clips = self.activations.clips_per_pass / layout.cp_size
        flops, attention, tokens = job.mean_block
        self.tokens = clips * tokens
        self.states = self.tokens * self.size.width * job.precision.itemsize
        self.attention = clips * attention / layout.tp_size
        # Every cp rank repeats the work on the tokens that it has whole, such as the sound's.
        repeated = 1 + job.predictor.handoff.whole_share * (layout.cp_size - 1)
        self.linear = clips * (flops - attention) * repeated / layout.tp_size
        self.block = max(job.weights.blocks(layout.tp_size))

    def micro_batch(self) -> float:
        """FSDP2's exchanges overlap with everything else."""
        blocks = len(self.modes)
        busy = self._compute() + blocks * (self._tensor_parallel() + self._context_parallel())
        return max(busy, blocks * self._sharding()) + self._handoffs()

    def replicas(self) -> float:
        """Their exchange of gradients, once a step."""
        layout = self.layout
        shard = self.job.trained_bytes(self.block) / layout.sharers
        ring = self.cluster.seconds(shard, layout.replicate, layout.sharers * layout.tp_size)
        return 2 * self.trained * len(self.modes) * ring

    @property
    def _passes(self) -> float:
        """A micro-batch's work without recompute, in forward passes."""
        return self.passes.work(bool(self.job.config.lora))

    def _compute(self) -> float:
        cluster, settings = self.cluster, self.settings
        forward = self.linear + self.attention
        again = {"none": 0, "selective": self.linear, "full": forward}
        flops = sum(self._passes * forward + self.trained * again[mode] for mode in self.reached)
        flops += (len(self.modes) - len(self.reached)) * (self.trained + self.plain) * forward
        if settings.feed_forward_chunks > 1:  # The backward pass repeats the widening layer.
            widening = 2 * self.tokens * self.size.width * self.size.ffn_width / self.layout.tp_size
            flops += self.trained * len(self.reached) * widening
        copies = 0.0
        if settings.offload_activations:
            copies = cluster.round_trip(self.trained * sum(self.activations.offloaded(self.modes)))
        if not settings.stream_blocks:
            # The copies overlap too, but a small gain is not worth pinning the host's memory.
            return cluster.computing(flops) + copies
        # A streamed block comes in once for each pass, while other blocks compute.
        moving = self.job.frozen(self.layout, self.rank, settings.stream_blocks)[1].moving
        copies += cluster.round_trip(moving * (self.trained + self.backwards + self.plain) / 2)
        return max(cluster.computing(flops), copies)

    def _tensor_parallel(self) -> float:
        """A block all-reduces three times forward and five times backward, in two rings each."""
        rings = 2 * (3 * self.forwards + 5 * self.backwards)
        return rings * self.cluster.seconds(self.states, self.layout.tp_size, 1)

    def _context_parallel(self) -> float:
        layout, cluster, spec = self.layout, self.cluster, self.job.spec
        ulysses, ring = ulysses_and_ring(self.size.heads // layout.tp_size, layout.cp_size)
        states = self.states / layout.tp_size
        trades = 4 * (self.forwards + self.backwards)
        if spec.predictor.sparse.for_clip(spec.tokens(self.job.workload.largest)).share:
            # Every group of a ring gets all tokens.
            return trades * cluster.seconds(states * ring, layout.cp_size, layout.tp_size)
        # Keys and values go round while attention runs. Backward, so do their fp32 gradients.
        turns = self.forwards + self.backwards * (1 + 4 / self.job.precision.itemsize)
        going_round = turns * cluster.seconds(2 * states * ring, ring, ulysses * layout.tp_size)
        exposed = max(0.0, going_round - cluster.computing(self._passes * self.attention))
        return trades * cluster.seconds(states, ulysses, layout.tp_size) + exposed

    def _sharding(self) -> float:
        def ring(size: float) -> float:
            return self.cluster.seconds(size, self.layout.sharers, self.layout.tp_size)

        gathering = ring(self.job.precision.itemsize * self.block.total)
        reducing = ring(self.job.trained_bytes(self.block))
        return (self.trained + self.backwards + self.plain) * gathering + self.backwards * reducing

    def _handoffs(self) -> float:
        layout = self.layout
        stride = layout.ranks // layout.pp_size
        each = self.cluster.seconds(2 * self.activations.handoff, min(2, layout.pp_size), stride)
        return (2 * self.trained + self.plain) * layout.vpp_size * each
