"""How many ranks do what. No process is needed."""

import math
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Layout:
    pp_size: int = 1
    replicate: int = 1
    shard: int = 1
    cp_size: int = 1
    tp_size: int = 1
    vpp_size: int = 1
    megatron: bool = False
    layers_per_stage: tuple[int, ...] | None = None

    @property
    def dp_size(self) -> int:
        """How many groups of ranks train on different samples."""
        return self.replicate * self.shard

    @property
    def ranks(self) -> int:
        return self.dp_size * self.pp_size * self.cp_size * self.tp_size

    @property
    def sharers(self) -> int:
        """Ranks that shard one copy of the weights."""
        return self.shard * self.cp_size

    @property
    def uses_fsdp(self) -> bool:
        return self.dp_size * self.cp_size > 1

    def stages(self, blocks: int) -> list[range]:
        """The blocks of each stage, in the model's order. Stage i is on pipeline rank i % pp."""
        count = self.pp_size * self.vpp_size
        # Later stages take the remainder, since the first also holds the encoders.
        sizes = self.layers_per_stage or [(blocks + index) // count for index in range(count)]
        return [range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True)]

    def blocks_on(self, rank: int, blocks: int) -> list[int]:
        """The indices of the blocks that a pipeline rank holds."""
        return [block for stage in self.stages(blocks)[rank :: self.pp_size] for block in stage]

    def forward_count(self, micro_batches: int) -> int:
        """The interleaved schedule needs a multiple of pp. With exactly pp, the first rank never
        leaves its warm-up, and its exchange of shapes with the next one deadlocks."""
        return (
            max(2, -(-micro_batches // self.pp_size)) * self.pp_size
            if self.vpp_size > 1
            else micro_batches
        )

    @property
    def sizes(self) -> dict[str, int]:
        """Each axis's size, under its name in the config."""
        split = {name: getattr(self, f"{name}_size") for name in ("pp", "vpp", "tp", "cp")}
        return {"replicate": self.replicate, "shard": self.shard, **split}

    def overrides(self) -> str:
        used = (
            f"parallel.{k}={size}" for k, size in self.sizes.items() if size > 1 and k != "shard"
        )
        return " ".join(used) or "parallel.mode=fsdp2"

    def describe(self) -> str:
        return (
            ", ".join(f"{k} {size}" for k, size in self.sizes.items() if size > 1) or "one process"
        )


def ulysses_and_ring(heads: int, cp: int) -> tuple[int, int]:
    """As many ranks as can trade tokens for heads, which moves less; a ring for the rest."""
    ulysses = math.gcd(heads, cp)
    return ulysses, cp // ulysses


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
