"""The time of a training step. docs/parallel.md states the model."""

from statistics import fmean

from mm.distributed.layout import Layout, ulysses_and_ring
from mm.nn.routing import kept_tokens, routed_blocks
from mm.planning.cluster import Cluster
from mm.planning.memory import TrainingMemory
from mm.planning.settings import Settings


def step_seconds(
    job: TrainingMemory, layout: Layout, settings: Settings, cluster: Cluster
) -> float:
    ranks = (_micro_batch(job, layout, rank, settings, cluster) for rank in range(layout.pp_size))
    micro, replicas = max(ranks)
    first = job.activations(layout, 0, settings.feed_forward_chunks)
    slots = first.micro_batches + (layout.pp_size - 1) / layout.vpp_size
    seconds = micro * slots + max(0.0, replicas - micro / 2)
    if (interval := settings.encoder_offload_interval) > 1:
        seconds += cluster.round_trip(job.online_weights(settings)) / interval
    if job.config.train.optimizer == "muon":  # the ranks share the matrices out
        seconds += job.predictor.muon_flops / layout.ranks / (cluster.tflops * 1e12)
    return seconds


def _micro_batch(
    job: TrainingMemory, layout: Layout, rank: int, settings: Settings, cluster: Cluster
) -> tuple[float, float]:
    """The seconds of one on this pipeline rank, and of the replicas' exchange once a step."""
    config, size, shape = job.config, job.spec.predictor.dimensions, job.workload.largest
    activations = job.activations(layout, rank, settings.feed_forward_chunks)
    modes, blocks = activations.modes(settings), len(activations.blocks)
    clips, routing = activations.clips_per_pass, config.train.token_routing
    # Each is a mean over the blocks, some of which may see fewer tokens.
    lengths = [job.spec.tokens(shape)] * size.blocks
    for index in routed_blocks(size.blocks):
        lengths[index] = kept_tokens(lengths[index], routing)
    tokens, flops = clips * fmean(lengths), clips * job.spec.flops(shape, routing) / size.blocks
    sparsity = job.spec.predictor.sparse.for_clip(job.spec.tokens(shape))
    attention = clips * fmean(job.spec.attention_flops(length, sparsity) for length in lengths)

    trained, plain = job.passes
    passes = job.passes.work(bool(config.lora))
    again = {"none": 0, "selective": flops - attention, "full": flops}
    work = sum(passes * flops + trained * again[mode] for mode in modes)
    chunked = (settings.feed_forward_chunks > 1) * trained
    work += chunked * blocks * 2 * tokens * size.width * size.ffn_width
    compute = work / (layout.tp_size * layout.cp_size) / (cluster.tflops * 1e12)
    offloaded = settings.offload_activations * trained * activations.offloaded(modes)
    copies = cluster.round_trip(offloaded)
    if settings.stream_blocks:  # in once for each pass, while other blocks compute
        moving = job.frozen(layout, rank, settings.stream_blocks)[1].moving
        compute = max(compute, copies + cluster.round_trip(moving * (trained + plain / 2)))
    else:  # they overlap too, but a small gain is not worth pinning the host's memory
        compute += copies

    value = job.precision.itemsize
    states = value * size.width * tokens / layout.cp_size
    forwards = trained * (1 + fmean(mode != "none" for mode in modes)) + plain
    # A block all-reduces three times forward and five times backward; each is two rings.
    tp = 2 * (3 * forwards + 5 * trained) * cluster.seconds(states, layout.tp_size, 1)
    ulysses, ring = ulysses_and_ring(size.heads // layout.tp_size, layout.cp_size)
    own, peers = states / layout.tp_size, ulysses
    if sparsity.share:  # every group of a ring gets all tokens
        own, peers, ring = own * ring, layout.cp_size, 1
    cp = 4 * (forwards + trained) * cluster.seconds(own, peers, layout.tp_size)
    # Keys and values go round while attention runs; backward, so do their fp32 gradients.
    turns = cluster.seconds(2 * own * ring, ring, ulysses * layout.tp_size)
    behind = passes * attention / (layout.tp_size * layout.cp_size) / (cluster.tflops * 1e12)
    cp += max(0.0, turns * (forwards + trained * (1 + 4 / value)) - behind)
    block = max(job.predictor.block_weights(layout.tp_size))
    gradient = 4 * (block.adapters if config.lora else block.total)
    rings = [value * block.total] * (2 * trained + plain) + [gradient] * trained
    fsdp = sum(cluster.seconds(ring, layout.sharers, layout.tp_size) for ring in rings)
    handoff = cluster.seconds(2 * states, min(2, layout.pp_size), layout.ranks // layout.pp_size)
    replicas = cluster.seconds(
        gradient / layout.sharers, layout.replicate, layout.sharers * layout.tp_size
    )
    handoffs = (2 * trained + plain) * layout.vpp_size * handoff
    micro = max(compute + blocks * (tp + cp), blocks * fsdp) + handoffs
    return micro, 2 * trained * blocks * replicas
