"""Every config key, except those of `data`, and those that a model part or a recipe declares."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PrivateAttr,
    SerializeAsAny,
    model_validator,
)

from mm.common.errors import nearest
from mm.config.conditions import ConditionsConfig
from mm.config.data import DataConfig, DataPath
from mm.config.origins import Origins, flatten
from mm.config.recipes import DistillConfig, DpoConfig, VaeConfig
from mm.config.registry import RECIPES
from mm.config.values import (
    MAX_BATCH,
    Amount,
    Beta,
    Count,
    Dtype,
    LocalPath,
    Number,
    PathOrHubId,
    Positive,
    Rate,
    Recompute,
    Seconds,
    Section,
)


class Part(Section):
    """One of the model's parts. `model_id` selects a subclass, which adds its own settings."""

    model_id: str


def _flag_or_count(value: Any) -> Any:
    """Left to pydantic, the text "1" would be true."""
    if value is None or str(value).lower() in ("true", "false"):
        return value
    if not str(value).isdecimal():
        raise ValueError("should be true, false or a number of blocks")
    return int(value)


class TrainConfig(Section):
    """The settings for the device, speed and memory follow the machine when left out."""

    output_dir: LocalPath = Field(default="runs/default", validate_default=True)
    steps: Positive = 1000
    epochs: Annotated[float, Field(gt=0, le=100_000), Number] | None = None  # in place of `steps`
    global_batch_size: Annotated[int, Field(gt=0, le=MAX_BATCH), Number] = 4
    micro_batch_size: Positive = 1
    pack_tokens: Positive | None = None  # in place of `micro_batch_size`
    token_routing: Beta = 0.0
    sparsity_warmup_steps: Count = 0
    seed: Annotated[int, Number] = 0
    lr: Amount = 1e-4
    warmup_steps: Count = 0
    schedule: Literal["constant", "cosine", "linear"] = "constant"
    decay_steps: Positive | None = None
    min_lr: Amount = 0.0
    optimizer: Literal["adamw", "adamw8bit", "muon"] = "adamw"
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    muon_momentum: Beta = 0.95
    eps: Rate = 1e-8
    weight_decay: Amount = 0.01
    max_grad_norm: Amount = 1.0
    max_bad_steps: Positive = 3
    max_loss_growth: Amount = 100.0  # over the run's first loss; 0 allows any
    device: Literal["auto", "cpu", "cuda", "npu"] = "auto"
    precision: Dtype | None = None
    compile: bool | None = None
    memory_gb: Rate | None = None
    recompute: Recompute | None = None
    activation_budget_gb: Rate | None = None  # chooses `recompute` for each block
    offload_activations: bool = False
    stream_blocks: Annotated[bool | int | None, BeforeValidator(_flag_or_count)] = None
    feed_forward_chunks: Annotated[int, Field(gt=0, le=64), Number] | None = None
    cuda_graph: bool = False
    tf32: bool | None = None  # on, unless the precision is fp32

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        total, micro = self.global_batch_size, self.micro_batch_size
        if total % micro and not self.pack_tokens:
            fitting = max(size for size in range(1, min(micro, total) + 1) if total % size == 0)
            raise ValueError(
                f"train.global_batch_size={total} is not a multiple of "
                f"train.micro_batch_size={micro}. Use a global size of {nearest(total, micro)}, "
                f"or a micro size of {fitting}"
            )
        for key in ("offload_activations", "stream_blocks"):
            if self.cuda_graph and getattr(self, key):
                raise ValueError(f"train.cuda_graph cannot be combined with train.{key}")
        if self.min_lr > self.lr:
            raise ValueError(f"train.min_lr={self.min_lr} is above train.lr={self.lr}")
        return self


class ParallelConfig(Section):
    """The ranks that these sizes leave over shard the weights."""

    mode: Literal["fsdp2", "megatron"] | None = None  # megatron when pp > 1, else fsdp2
    replicate: Positive = 1
    pp: Positive = 1
    vpp: Positive = 1
    tp: Positive = 1
    cp: Positive = 1
    layers_per_stage: list[Positive] | None = None  # pp * vpp counts, in the model's order
    timeout_seconds: Annotated[Seconds, Field(gt=0)] = 1800.0

    @model_validator(mode="after")
    def _pipeline(self) -> Self:
        if self.pp > 1 and self.mode == "fsdp2":
            raise ValueError(f"parallel.pp={self.pp} needs parallel.mode=megatron, not fsdp2")
        if self.vpp > 1 and self.pp == 1:
            raise ValueError(f"parallel.vpp={self.vpp} needs parallel.pp of 2 or more")
        return self


def _names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


class LoraConfig(Section):
    """With `from_pretrained`, the rank and targets that are left out come from that file."""

    rank: Annotated[int, Field(gt=0, le=4096), Number] | None = None
    alpha: Rate | None = None
    target_modules: Annotated[list[str], BeforeValidator(_names), Field(min_length=1)] | None = None
    from_pretrained: PathOrHubId | None = None

    @property
    def sizes(self) -> tuple[int, float]:
        """Rank and alpha."""
        return (rank := self.rank or 16), self.alpha or rank


def _flag_as_count(value: Any) -> Any:
    return {"true": 1, "false": 0}.get(str(value).lower(), value)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _recipe(name: str) -> str:
    if name not in RECIPES:
        raise ValueError(f"should be {RECIPES.choices}")
    return name


class CheckpointConfig(Section):
    every: Count = 500
    keep: Count = 3
    keep_best: Annotated[Count, BeforeValidator(_flag_as_count)] = 0
    background: bool | None = None  # where the host has room for a copy of the state


class EmaConfig(Section):
    decay: Beta = 0.999


class ValidationConfig(Section):
    path: DataPath | None = None  # left out, the rows that the data marks as held out
    every: Positive = 500
    max_clips: Positive = 64
    draws: Annotated[int, Field(gt=0, le=1000), Number] = 2  # of noise and timestep, for each clip
    ema: bool = False


class PreviewConfig(Section):
    """Sampling settings that are left out are those of `mm sample`."""

    every: Positive = 500
    prompts: Annotated[list[str], BeforeValidator(_as_list), Field(max_length=64)] = Field(
        default_factory=list
    )
    batch: Annotated[int, Field(ge=0, le=64), Number] = 2  # samples of the step's own batch
    steps: Annotated[int, Field(gt=0, le=1000), Number] | None = None
    guidance: Amount | None = None
    negative_prompt: str | None = None
    seed: Annotated[int, Field(ge=0, lt=1 << 62), Number] = 0
    ema: bool = False


class SamplingConfig(Section):
    """For `mm sample` and previews. What is left out is chosen to fit `train.memory_gb`."""

    batch_guidance: bool | None = None
    tiled_decoding: bool | None = None


class LoggingConfig(Section):
    tensorboard: bool = True
    profile_step: Positive | None = None
    wandb_project: str | None = None
    mirror: str | None = None  # an fsspec URL
    mirror_wait_seconds: Seconds = 600.0  # at the end of the job


# Their defaults are plain values, but mm may choose others where they are left out or null.
OPTIONAL_KEYS = (
    *("load_video_features", "load_text_features", "encoder_offload_interval"),
    *("train.offload_activations", "ae.tiling"),
)


class RawConfig(Section):
    """The keys, checked. `load_config` completes them, and gives the parts their real types."""

    recipe: Annotated[str, AfterValidator(_recipe)] = "sora"
    task: Literal["t2v", "i2v"] | None = None  # what the weights are for, when left out
    from_pretrained: PathOrHubId | None = None
    ae: SerializeAsAny[Part] | None = None
    audio_ae: SerializeAsAny[Part] | None = None
    text_encoder: list[SerializeAsAny[Part]] = Field(default_factory=list)
    image_encoder: SerializeAsAny[Part] | None = None
    predictor: SerializeAsAny[Part] | None = None
    diffusion: SerializeAsAny[Part] | None = None
    conditioner: list[SerializeAsAny[Part]] = Field(default_factory=list)  # plug-ins
    conditions: ConditionsConfig | None = None
    lora: LoraConfig | None = None
    vae: VaeConfig | None = None
    distill: DistillConfig | None = None
    dpo: DpoConfig | None = None
    options: dict[str, Any] = Field(default_factory=dict)  # of a user's own recipe
    load_video_features: bool = False
    load_text_features: bool = False
    encode_once: bool | None = None
    enable_encoder_dp: bool = False
    encoder_offload_interval: Positive = 1
    data: DataConfig = Field(default_factory=DataConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    ema: EmaConfig | None = None
    validation: ValidationConfig | None = None
    preview: PreviewConfig | None = None
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    logging: LoggingConfig = Field(default_factory=LoggingConfig)
    _origins: Origins = PrivateAttr(default_factory=Origins)

    @property
    def is_diffusion(self) -> bool:
        """A recipe from outside the package is one if the config gives it a model."""
        built_in = self.recipe in ("sora", "distill", "dpo")
        return built_in or bool(self.from_pretrained or self.predictor)

    @property
    def held_out(self) -> DataConfig | None:
        """The validation clips, read with nothing left to chance."""
        if not self.validation:
            return None
        window = "start" if self.data.window == "random" else self.data.window
        fixed = {"window": window, "crop": "center", "caption_dropout": 0.0}
        return self.data.model_copy(
            update={"path": self.validation.path or self.data.path, **fixed}
        )

    def given(self, key: str) -> Any:
        """The value of `name` or `section.name`; None unless the user set it."""
        section, _, name = key.rpartition(".")
        holder = getattr(self, section) if section else self
        return getattr(holder, name) if holder and name in holder.model_fields_set else None

    def record_stated(self, keys: frozenset[str]) -> None:
        self._origins = Origins(keys, flatten(self.as_tree()))

    def stated_keys(self) -> frozenset[str]:
        """Those that came from the user, and not from a preset, the weights or a default."""
        return self._origins.stated_in(self.as_tree())

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy with these keys set, unchecked. None leaves a key out."""
        changed = self.model_copy(deep=True)
        for key, value in values.items():
            section, _, name = key.rpartition(".")
            holder = getattr(changed, section) if section else changed
            for one in holder if isinstance(holder, list) else [holder]:
                setattr(one, name, type(one).model_fields[name].default if value is None else value)
                if value is None:
                    one.model_fields_set.discard(name)
        return changed

    def as_tree(self) -> dict[str, Any]:
        """For JSON. What was left out stays open, so that another machine can choose again."""
        tree = self.model_dump(mode="json")
        for key in OPTIONAL_KEYS:
            section, _, name = key.rpartition(".")
            if name in (holder := (tree[section] if section else tree) or {}):
                holder[name] = self.given(key)
        return tree

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for key in ("window", "crop"):
            if self.load_video_features and getattr(self.data, key) == "random":
                raise ValueError(
                    f"data.{key}=random cannot work with stored latents, which hold one fixed "
                    f"{key} a clip. Leave it out, or store only text: load_text_features=true "
                    "load_video_features=false"
                )
        for name, section in (("validation", self.validation), ("preview", self.preview)):
            if section and section.ema and not self.ema:
                raise ValueError(f"{name}.ema=true needs ema.decay")
        return self
