"""How many ranks do what, and whether a model and a batch allow it. No process is needed."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate

from mm.common.errors import UserError, nearest
from mm.config.schema import Config
from mm.config.values import Shape
from mm.families.spec import ModelSpec

_SUGGESTIONS = 8


@dataclass(frozen=True)
class Layout:
    pp: int = 1
    replicate: int = 1
    shard: int = 1
    cp: int = 1
    tp: int = 1
    vpp: int = 1
    megatron: bool = False
    layers_per_stage: tuple[int, ...] | None = None

    @classmethod
    def of(cls, config: Config, ranks: int) -> "Layout":
        """The config's layout on this many ranks, or an error that lists those that would work."""
        p = config.parallel
        fixed = p.pp * p.replicate * p.cp * p.tp
        split = tuple(p.layers_per_stage) if p.layers_per_stage and p.pp > 1 else None
        megatron = p.pp > 1 or p.mode == "megatron"
        layout = cls(p.pp, p.replicate, ranks // fixed, p.cp, p.tp, p.vpp, megatron, split)
        if ranks % fixed and not (problem := replace(layout, shard=1).problem(config)):
            problem = (
                f"parallel.pp * replicate * cp * tp is {fixed}, which does not divide the {ranks} "
                f"process(es). Launch {nearest(ranks, fixed)} with torchrun."
            )
        elif ranks % fixed == 0:
            problem = layout.problem(config)
        if problem is None:
            return layout
        valid = [f"\n  {other.overrides()}" for other in valid_layouts(config, ranks)]
        more = "\n  and more: see mm plan" if len(valid) > _SUGGESTIONS else ""
        listed = "".join(valid[:_SUGGESTIONS]) + more if valid else " none"
        raise UserError(f"{problem}\nValid layouts for {ranks} process(es):{listed}")

    @property
    def dp(self) -> int:
        """Groups of ranks that train on different samples."""
        return self.replicate * self.shard

    @property
    def ranks(self) -> int:
        return self.dp * self.pp * self.cp * self.tp

    @property
    def sharers(self) -> int:
        """Ranks that shard one copy of the weights."""
        return self.shard * self.cp

    @property
    def uses_fsdp(self) -> bool:
        return self.dp * self.cp > 1

    def problem(self, config: Config) -> str | None:
        train, stages = config.train, self.pp * self.vpp
        if train.global_batch_size % (step := self.dp * train.micro_batch_size):
            return (
                f"train.global_batch_size={train.global_batch_size} is not a multiple of {self.dp} "
                f"data-parallel ranks times train.micro_batch_size={train.micro_batch_size}. "
                f"Use {nearest(train.global_batch_size, step)}."
            )
        if train.cuda_graph and (self.ranks > 1 or self.megatron):
            return "train.cuda_graph works on one device in fsdp2 mode only. Remove it."
        spec = ModelSpec.of(config) if config.is_diffusion else None
        if not spec or not spec.predictor.family.splittable:
            what = (
                f"predictor.model_id={spec.predictor.model_id}"
                if spec
                else f"recipe={config.recipe}"
            )
            split_up = self.pp * self.tp * self.cp > 1
            return (
                f"{what} trains data-parallel only: remove parallel.pp, tp and cp."
                if split_up
                else None
            )
        size = spec.predictor.dimensions
        if size.heads % (self.tp * self.cp):
            return f"parallel.tp * cp is {self.tp * self.cp}, and must divide {size.heads} heads."
        if size.ffn_width % self.tp:
            return f"parallel.tp={self.tp} must divide the feed-forward width, {size.ffn_width}."
        if stages > size.blocks:
            return f"parallel.pp * vpp is {stages} stages, more than the {size.blocks} blocks."
        if (split := self.layers_per_stage) and (len(split), sum(split)) != (stages, size.blocks):
            return (
                f"parallel.layers_per_stage={list(split)} must have pp * vpp = {stages} counts "
                f"that add up to {size.blocks} blocks."
            )
        stills: list[Shape] = [(1, height, width) for _, height, width in config.data.shapes]
        if self.cp > (tokens := max(1, min(spec.tokens(shape) for shape in stills))):
            return f"parallel.cp={self.cp} is more than the {tokens} tokens of one frame."
        return None

    def stages(self, blocks: int) -> list[range]:
        """The blocks of each stage, in the model's order. Stage i is on pipeline rank i % pp."""
        count = self.pp * self.vpp
        # Later stages take the remainder, since the first also holds the encoders.
        sizes = self.layers_per_stage or [(blocks + index) // count for index in range(count)]
        return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def blocks_on(self, rank: int, blocks: int) -> list[int]:
        """Those of a pipeline rank."""
        return [block for stage in self.stages(blocks)[rank :: self.pp] for block in stage]

    def forward_count(self, micro_batches: int) -> int:
        """The interleaved schedule needs a multiple of pp. With exactly pp, the first rank never
        leaves its warm-up, and its exchange of shapes with the next one deadlocks."""
        return max(2, -(-micro_batches // self.pp)) * self.pp if self.vpp > 1 else micro_batches

    def overrides(self) -> str:
        sizes = {name: getattr(self, name) for name in ("replicate", "pp", "vpp", "tp", "cp")}
        settings = [f"parallel.{name}={size}" for name, size in sizes.items() if size > 1]
        return " ".join(settings) or "parallel.mode=fsdp2"

    def describe(self) -> str:
        names = ("replicate", "shard", "pp", "vpp", "tp", "cp")
        sizes = [f"{name} {size}" for name in names if (size := getattr(self, name)) > 1]
        return ", ".join(sizes) or "one process"


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def valid_layouts(config: Config, ranks: int, vpps: tuple[int, ...] = (1,)) -> Iterator[Layout]:
    """The simplest first."""
    for pp in divisors(ranks):
        for tp in divisors(ranks // pp):
            for cp in divisors(ranks // pp // tp):
                for replicate in divisors(dp := ranks // pp // tp // cp):
                    for vpp in vpps if pp > 1 else (1,):
                        layout = Layout(pp, replicate, dp // replicate, cp, tp, vpp, pp > 1)
                        if layout.problem(config) is None:
                            yield layout
