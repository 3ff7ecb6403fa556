"""Which layouts a model and a batch allow."""

from collections.abc import Iterator
from dataclasses import replace

from cachetools import LRUCache, cached

from mm.common.errors import UserError, nearest
from mm.config.values import Shape
from mm.distributed.layout import Layout, divisors
from mm.families import capabilities
from mm.families.base import PredictorConfig
from mm.loading.config import Config
from mm.loading.recipe import recipe_of
from mm.nn.routing import kept_tokens
from mm.nn.transformer import Transformer

_SUGGESTIONS = 8


def layout_for(config: Config, ranks: int) -> Layout:
    """The config's layout on this many ranks, or an error that lists those that would work."""
    p = config.parallel
    fixed = p.pp * p.replicate * p.cp * p.tp
    split = tuple(p.layers_per_stage) if p.layers_per_stage and p.pp > 1 else None
    megatron = p.pp > 1 or p.mode == "megatron"
    layout = Layout(p.pp, p.replicate, ranks // fixed, p.cp, p.tp, p.vpp, megatron, split)
    if ranks % fixed and not (reason := refusal(replace(layout, shard=1), config)):
        reason = (
            f"parallel.pp * replicate * cp * tp is {fixed}, which does not divide the {ranks} "
            f"process(es). Launch {nearest(ranks, fixed)} with torchrun."
        )
    elif ranks % fixed == 0:
        reason = refusal(layout, config)
    if reason is None:
        return layout
    valid = [f"\n  {other.overrides()}" for other in valid_layouts(config, ranks)]
    more = "\n  and more: see mm plan" if len(valid) > _SUGGESTIONS else ""
    listed = "".join(valid[:_SUGGESTIONS]) + more if valid else " none"
    raise UserError(f"{reason}\nValid layouts for {ranks} process(es):{listed}")


def refusal(layout: Layout, config: Config) -> str | None:
    """Why this config cannot run on this layout, if it cannot."""
    train = config.train
    stages = layout.pp_size * layout.vpp_size
    step = layout.dp_size * train.micro_batch_size
    if train.pack_tokens and train.global_batch_size < layout.dp_size:
        return (
            f"train.global_batch_size={train.global_batch_size} leaves some of the "
            f"{layout.dp_size} data-parallel ranks without a sample."
        )
    if not train.pack_tokens and train.global_batch_size % step:
        return (
            f"train.global_batch_size={train.global_batch_size} is not a multiple of "
            f"{layout.dp_size} data-parallel ranks times train.micro_batch_size="
            f"{train.micro_batch_size}. Use {nearest(train.global_batch_size, step)}."
        )
    if train.cuda_graph and (layout.ranks > 1 or layout.megatron):
        return "train.cuda_graph works on one device in fsdp2 mode only. Remove it."
    sizes = {"pp": layout.pp_size, "tp": layout.tp_size, "cp": layout.cp_size}
    asked = {name: f"parallel.{name}={size}" for name, size in sizes.items() if size > 1}
    if not config.is_diffusion:
        if asked:
            return (
                f"recipe={config.recipe} trains data-parallel only: remove parallel.pp, tp and cp."
            )
        return None
    spec = config.spec
    if train.cuda_graph:
        asked["cuda_graph"] = "train.cuda_graph"
    for capability, setting in asked.items():
        if reason := capabilities.refusal(spec.predictor, capability, setting):
            return reason
    if layout.tp_size > 1 and (cause := _needs_whole_rows(config)):
        return f"{cause} does not work with parallel.tp={layout.tp_size}. Use parallel.cp instead."
    if train.stream_blocks and not can_stream(layout):
        return "train.stream_blocks does not work with parallel.pp or parallel.tp."
    size = spec.predictor.dimensions
    if size.heads % layout.tp_size:
        return f"parallel.tp={layout.tp_size} must divide {size.heads} heads."
    if size.ffn_width % layout.tp_size:
        width = size.ffn_width
        return f"parallel.tp={layout.tp_size} must divide the feed-forward width, {width}."
    if stages > size.blocks:
        return f"parallel.pp * vpp is {stages} stages, more than the {size.blocks} blocks."
    if (split := layout.layers_per_stage) and (len(split), sum(split)) != (stages, size.blocks):
        return (
            f"parallel.layers_per_stage={list(split)} must have pp * vpp = {stages} counts "
            f"that add up to {size.blocks} blocks."
        )
    if stages > 1 and (reason := _first_stage_refusal(layout, spec.predictor)):
        return reason
    shapes = [*config.data.all_shapes, *config.data.stage_shapes]
    stills: list[Shape] = [(1, height, width) for _, height, width in shapes]
    tokens = kept_tokens(min(spec.tokens(shape) for shape in stills), train.token_routing)
    if layout.cp_size > tokens:
        routed = " that are not routed" if train.token_routing else ""
        return (
            f"parallel.cp={layout.cp_size} is more than the {tokens} tokens of one frame{routed}."
        )
    return None


def _first_stage_refusal(layout: Layout, predictor: PredictorConfig) -> str | None:
    first = len(layout.stages(predictor.dimensions.blocks)[0])
    if first >= (needed := _embed_block_count(predictor)):
        return None
    return (
        f"The first pipeline stage has {first} block(s), but {predictor.model_id} runs its first "
        f"{needed} while it embeds. Lower parallel.pp * vpp, or start parallel.layers_per_stage "
        f"with {needed} or more."
    )


# A search through the layouts asks many times, and the answer takes building the model.
@cached(LRUCache(8), key=lambda predictor: predictor.model_dump_json())
def _embed_block_count(predictor: PredictorConfig) -> int:
    model = predictor.build()
    return len(model.embed_blocks()) if isinstance(model, Transformer) else 0


def can_stream(layout: Layout) -> bool:
    return layout.pp_size * layout.tp_size == 1


def _needs_whole_rows(config: Config) -> str | None:
    """Scales follow a matrix's rows, which tensor parallelism cuts."""
    for key in ("predictor.quantize", "train.optimizer"):
        if (value := config.given(key)) not in (None, "adamw", "muon"):
            return f"{key}={value}"
    experts = config.spec.predictor.experts()
    has_base = config.lora or recipe_of(config).roles(config).frozen
    frozen = (e for e in experts if has_base or not e.chosen)
    stored = any(expert.config.stored_formats() for expert in frozen)
    return "A quantised file in predictor.from_pretrained" if stored else None


def valid_layouts(config: Config, ranks: int, vpps: tuple[int, ...] = (1,)) -> Iterator[Layout]:
    """The simplest first."""
    for pp in divisors(ranks):
        for tp in divisors(ranks // pp):
            for cp in divisors(ranks // pp // tp):
                for replicate in divisors(dp := ranks // pp // tp // cp):
                    for vpp in vpps if pp > 1 else (1,):
                        layout = Layout(pp, replicate, dp // replicate, cp, tp, vpp, pp > 1)
                        if refusal(layout, config) is None:
                            yield layout
