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
from pydantic_core import PydanticCustomError

from mm.common.errors import UserError, nearest, some
from mm.config.blocks import Blocks
from mm.config.conditions import ConditionsConfig
from mm.config.data import DataConfig
from mm.config.datasets import DataPath
from mm.config.keys import fixed, free, per_job, tunable
from mm.config.origins import Origins, flatten
from mm.config.registry import RECIPES, is_plugin
from mm.config.sampling import Loras, SamplingConfig
from mm.config.values import (
    MAX_BATCH,
    Amount,
    Beta,
    Caption,
    Count,
    Dtype,
    Frames,
    LocalPath,
    Number,
    PathOrHubId,
    Positive,
    Rate,
    Recompute,
    Seconds,
    Section,
    Side,
    StepCacheSetting,
    UpTo64,
    UpTo1000,
)

DEFAULT_RECIPE = next(iter(RECIPES))  # the one that the registry lists first


class Part(Section):
    """One of the model's parts. `model_id` selects a subclass, which adds its own settings."""

    model_id: str = Field(description="Which kind of part it is. Its weights usually tell.")


_AnyPart = SerializeAsAny[Part]


def _flag_or_count(value: Any) -> Any:
    """Left to pydantic, the text "1" would be true."""
    if value is None or str(value).lower() in ("true", "false"):
        return value
    if not str(value).isdecimal():
        raise ValueError("should be true, false or a number of blocks")
    return int(value)


_RunFolder = Annotated[LocalPath, Field(validate_default=True)]
_Epochs = Annotated[float, Field(gt=0, le=100_000), Number]
_Batch = Annotated[int, Field(gt=0, le=MAX_BATCH), Number]
_Schedule = Literal["constant", "cosine", "linear"]
_Optimizer = Literal["adamw", "adamw8bit", "muon"]
_Device = Literal["auto", "cpu", "cuda", "npu"]
_FlagOrCount = Annotated[bool | int | None, BeforeValidator(_flag_or_count)]


class TrainConfig(Section):
    """The settings for the device, speed and memory follow the machine when left out."""

    output_dir: _RunFolder = per_job("runs/default", "The run folder. A run that is in it resumes.")
    steps: Positive = free(1000, "Optimizer steps.")
    epochs: _Epochs | None = free(None, "Passes over the data, in place of `train.steps`.")
    global_batch_size: _Batch = tunable(4, "Samples in a step, over all ranks.")
    micro_batch_size: Positive = per_job(1, "Samples in a pass. Accumulation follows from it.")
    pack_tokens: Positive | None = per_job(None, "Pack this many tokens a pass, not micro-batches.")
    token_routing: Beta = tunable(0.0, "The share of tokens that bypass the middle blocks.")
    sparsity_warmup_steps: Count = tunable(0, "Steps over which sparsity rises evenly from 0.")
    seed: Annotated[int, Number] = tunable(0, "Seeds the data order, the noise and new weights.")
    lr: Amount = tunable(1e-4, "The learning rate. Fine-tuning all weights has a lower default.")
    warmup_steps: Count = tunable(0, "Steps over which the learning rate rises from 0.")
    schedule: _Schedule = tunable("constant", "How the learning rate decays to `train.min_lr`.")
    decay_steps: Positive | None = tunable(None, "The decay's length. Left out, `train.steps`.")
    min_lr: Amount = tunable(0.0, "The learning rate at the end of the decay.")
    optimizer: _Optimizer = fixed("adamw", "AdamW with 32-bit or 8-bit moments, or Muon.")
    betas: tuple[Beta, Beta] = tunable((0.9, 0.999), "The decay rates of AdamW's moments.")
    muon_momentum: Beta = tunable(0.95, "Muon's momentum.")
    eps: Rate = tunable(1e-8, "AdamW's epsilon.")
    weight_decay: Amount = tunable(0.01, "Decoupled weight decay.")
    max_grad_norm: Amount = tunable(1.0, "Gradients are clipped to this norm. 0 turns that off.")
    max_bad_steps: Positive = tunable(3, "This many bad steps in a row stop the run.")
    max_loss_growth: Amount = free(100.0, "A loss this many times the first is bad. 0 allows any.")
    device: _Device = per_job("auto", "`auto` takes Ascend, then CUDA, then the CPU.")
    precision: Dtype | None = tunable(None, "What the passes compute in.", by_device=True)
    compile: bool | None = per_job(None, "Compile each block.")
    memory_gb: Rate | None = per_job(None, "The device memory to fit into, in GiB.")
    recompute: Recompute | None = per_job(None, "How much of a block the backward pass runs again.")
    activation_budget_gb: Rate | None = per_job(None, "Choose recompute to fit this many GiB.")
    offload_activations: bool = per_job(False, "Keep the blocks' saved activations on the host.")
    stream_blocks: _FlagOrCount = per_job(None, "Frozen blocks on the host: `true`, or a count.")
    feed_forward_chunks: UpTo64 | None = per_job(None, "Run each feed-forward in this many chunks.")
    cuda_graph: bool = per_job(False, "Replay the passes as CUDA graphs, for small models.")
    tf32: bool | None = tunable(None, "On CUDA. Left out, on unless in fp32.", by_device=True)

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

    mode: Literal["fsdp2", "megatron"] | None = per_job(None, "Left out, `megatron` if pp > 1.")
    replicate: Positive = per_job(1, "Copies of the sharded model, such as one a machine.")
    pp: Positive = per_job(1, "Pipeline stages, with the 1F1B schedule.")
    vpp: Positive = per_job(1, "Stages on each pipeline rank, with the interleaved schedule.")
    tp: Positive = per_job(1, "Tensor-parallel ranks.")
    cp: Positive = per_job(1, "Context-parallel ranks. They also shard the weights.")
    layers_per_stage: list[Positive] | None = per_job(None, "Blocks in each of pp x vpp stages.")
    timeout_seconds: Annotated[Seconds, Field(gt=0)] = per_job(1800.0, "The longest wait.")

    @model_validator(mode="after")
    def _pipeline(self) -> Self:
        if self.pp > 1 and self.mode == "fsdp2":
            raise ValueError(f"parallel.pp={self.pp} needs parallel.mode=megatron, not fsdp2")
        if self.vpp > 1 and self.pp == 1:
            raise ValueError(f"parallel.vpp={self.vpp} needs parallel.pp of 2 or more")
        return self


def _names(value: Any) -> Any:
    return [name.strip() for name in value.split(",")] if isinstance(value, str) else value


def _lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


_Rank = Annotated[int, Field(gt=0, le=4096), Number]
_Names = Annotated[list[str], BeforeValidator(_names), Field(min_length=1)]


_LoraType = Annotated[Literal["lora", "lokr", "dora"], BeforeValidator(_lower_case)]
# LyCORIS and ai-toolkit write -1 for no choice.
_LokrFactor = Annotated[_Rank | None, BeforeValidator(lambda n: None if str(n) == "-1" else n)]
_LorasOrNull = Annotated[Loras, BeforeValidator(lambda value: [] if value is None else value)]


class LoraConfig(Section):
    """With `from_pretrained`, a type, size and targets that are left out come from that adapter."""

    type: _LoraType = fixed("lora", "The kind of adapter: `lora`, `lokr` or `dora`.")
    lokr_factor: _LokrFactor = fixed(
        None, "The side of a LoKr's first factor. Lower trains more. Left out, the fewest train."
    )
    rank: _Rank | None = fixed(None, "The adapters' rank. Left out, 16.")
    alpha: Rate | None = fixed(None, "The update is scaled by alpha / rank. Left out, the rank.")
    target_modules: _Names | None = fixed(
        None, "Endings of layers' names. Left out, the blocks' attention and feed-forward layers."
    )
    blocks: Blocks | None = fixed(
        None, "The blocks that get adapters, counted from 0, such as `10-39`. Left out, all."
    )
    dropout: Beta = tunable(0.0, "The share of each adapter's rank that a sample trains without.")
    from_pretrained: PathOrHubId | None = free(None, "A file, folder, hub id or run to start from.")
    training_adapters: _LorasOrNull = free(
        [], "Frozen adapters that are on only while training. On a resume, their files may move."
    )

    @property
    def sizes(self) -> tuple[int, float]:
        """Rank and alpha."""
        rank = self.rank or 16
        return rank, self.alpha or rank


class PreserveConfig(Section):
    """Holds a LoRA to its base where the trigger is absent."""

    weight: Amount | None = tunable(
        None, "The weight of that loss. 0 is off. Left out, 1 with a class word and otherwise 0."
    )
    class_word: Caption | None = tunable(
        None, "The word in the trigger's place, such as `dog`. Left out, the trigger is taken out."
    )
    every: UpTo64 = tunable(
        4, "One step in this many has that loss, at this many times its weight."
    )
    clips: Annotated[int, Field(ge=0, le=64), Number] = tunable(
        4, "If most samples are stills, the clips that the base generates to keep the motion."
    )
    clip_shape: tuple[Frames, Side, Side] | None = tunable(
        None, "Their `[frames, height, width]`. Left out, up to 2 seconds of about 480 x 832."
    )


def _flag_as_count(value: Any) -> Any:
    return {"true": 1, "false": 0}.get(str(value).lower(), value)


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _recipe(name: str) -> str:
    if name not in RECIPES:
        raise PydanticCustomError("literal_error", f"should be {RECIPES.choices}")
    return name


class CheckpointConfig(Section):
    every: Count = free(500, "Steps between checkpoints. 0 saves the last step alone.")
    keep: Count = free(3, "How many of the latest stay. 0 keeps all, and is a LoRA's default.")
    keep_best: Annotated[Count, BeforeValidator(_flag_as_count)] = free(
        0, "Also keep this many checkpoints with the lowest `val_loss`."
    )
    background: bool | None = per_job(None, "Save while training goes on. Left out, on if it fits.")


class EmaConfig(Section):
    decay: Beta = tunable(0.999, "How much a step counts in the average, relative to the next.")


class ValidationConfig(Section):
    path: DataPath | None = free(None, "Held-out clips. Left out, the data's `held_out` rows.")
    every: Positive = free(500, "Steps between validations. The last step is validated too.")
    max_clips: Positive = free(64, "The most clips that validate. The choice is fixed.")
    draws: UpTo1000 = free(2, "Fixed draws of noise and timestep for each clip.")
    ema: bool = free(False, "Validate the averaged weights.")


class PreviewConfig(Section):
    """Sampling settings that are left out are those of `mm sample`."""

    every: Positive = free(500, "Steps between previews.")
    prompts: Annotated[list[str], BeforeValidator(_as_list), Field(max_length=64)] = free(
        [], "Prompts to sample. Each is encoded once."
    )
    batch: Annotated[int, Field(ge=0, le=64), Number] = free(
        2, "Samples of the step's own batch, each beside its ground truth."
    )
    steps: UpTo1000 | None = free(None, "Denoising steps.")
    guidance: Amount | None = free(None, "The scale of classifier-free guidance.")
    negative_prompt: str | None = free(None, "The prompt that guidance steers away from.")
    step_cache: StepCacheSetting = free(1.0, "As `--step-cache` of `mm sample`. 1 turns it off.")
    seed: Annotated[int, Field(ge=0, lt=1 << 62), Number] = free(0, "Prompt i uses this plus i.")
    ema: bool = free(False, "Sample the averaged weights.")


class LoggingConfig(Section):
    tensorboard: bool = free(True, "Write metrics and previews to `tensorboard/` in the run.")
    profile_step: Positive | None = free(None, "Write that step's profiler trace to `profile/`.")
    wandb_project: str | None = free(None, "Also log to this wandb project.")
    mirror: str | None = free(None, "An fsspec URL to which the run folder is copied.")
    mirror_wait_seconds: Seconds = free(600.0, "How long the job waits for the mirror at its end.")


# Their defaults are plain values, but mm may choose others where they are left out or null.
OPTIONAL_KEYS = (
    *("load_video_features", "load_text_features", "encoder_offload_interval"),
    *("train.offload_activations", "ae.tiling"),
)


class RawConfig(Section):
    """The keys that need no model code. `Config` adds the recipes' sections and the real parts."""

    recipe: Annotated[str, AfterValidator(_recipe)] = fixed(
        DEFAULT_RECIPE, "What trains: a built-in recipe's name, or `package.module:Class`."
    )
    task: Literal["t2v", "i2v"] | None = fixed(None, "Left out, what the weights are for.")
    from_pretrained: PathOrHubId | None = free(None, "A diffusers pipeline, a hub id or a run.")
    missing_files: list[str] = per_job(
        [], "From `mm import`: `KEY=PATH` items, each of which applies once its file exists."
    )
    ae: _AnyPart | None = free(None, "The frozen autoencoder of pictures and videos.")
    audio_ae: _AnyPart | None = free(None, "The frozen autoencoder of sound.")
    text_encoder: list[_AnyPart] = free([], "The frozen text encoders, as one section or a list.")
    image_encoder: _AnyPart | None = free(None, "The frozen encoder of a given picture.")
    predictor: _AnyPart | None = free(None, "The network that denoises.")
    diffusion: _AnyPart | None = free(None, "The objective and its sampler.", pinned=True)
    conditioner: list[_AnyPart] = free([], "Plug-ins that add conditions, each with a `model_id`.")
    conditions: ConditionsConfig | None = free(None, "How often each condition is given.")
    lora: LoraConfig | None = free(None, "Train adapters, and freeze the rest.")
    preserve: PreserveConfig = Field(default_factory=PreserveConfig)
    options: dict[str, Any] = fixed({}, "The settings of a plug-in recipe or of your own module.")
    load_video_features: bool = free(False, "Read latents from the feature store.")
    load_text_features: bool = free(False, "Read text states from the feature store.")
    encode_once: bool | None = per_job(None, "Fill a feature store, then drop the encoders.")
    stream_text_encoders: bool | None = per_job(
        None, "Keep text encoders on the host, and copy a layer at a time."
    )
    enable_encoder_dp: bool = per_job(False, "Share the encoding among the ranks of one model.")
    encoder_offload_interval: Positive = per_job(1, "Encode this many steps ahead, then offload.")
    data: DataConfig = Field(default_factory=DataConfig)
    train: TrainConfig = Field(default_factory=TrainConfig)
    parallel: ParallelConfig = Field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = Field(default_factory=CheckpointConfig)
    ema: EmaConfig | None = free(None, "Keep a moving average of the weights.")
    validation: ValidationConfig | None = free(None, "Measure the loss on held-out clips.")
    preview: PreviewConfig | None = free(None, "Sample while training.")
    sampling: SamplingConfig = Field(default_factory=SamplingConfig)
    logging: LoggingConfig = Field(default_factory=LoggingConfig)
    _origins: Origins = PrivateAttr(default_factory=Origins)

    @property
    def is_diffusion(self) -> bool:
        """Whether it trains a diffusion model. A plug-in does if the config gives it one."""
        if is_plugin(self.recipe):
            return bool(self.from_pretrained or self.predictor)
        return "predictor" in RECIPES[self.recipe].sections

    @property
    def held_out(self) -> DataConfig | None:
        """The validation clips, read with nothing left to chance."""
        return self.data.for_validation(self.validation.path) if self.validation else None

    def require_files(self) -> None:
        """Until they are there, the preset's parts stand in, and those may be other weights."""
        if paths := list(dict.fromkeys(item.partition("=")[2] for item in self.missing_files)):
            raise UserError(
                f"These files are missing: {some(paths, 8)}. Put them there, or set "
                "missing_files=[] to download the preset's own weights in their place."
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
            for item in holder if isinstance(holder, list) else [holder]:
                if value is None:
                    setattr(item, name, type(item).model_fields[name].default)
                    item.model_fields_set.discard(name)
                else:
                    setattr(item, name, value)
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
        if self.load_video_features and (key := self.data.random_framing_key):
            raise ValueError(
                f"{key}=random cannot work with stored latents, which hold one fixed "
                f"{key.rpartition('.')[2]} a clip. Leave it out, or store only text: "
                "load_text_features=true load_video_features=false"
            )
        for name, section in (("validation", self.validation), ("preview", self.preview)):
            if section and section.ema and not self.ema:
                raise ValueError(f"{name}.ema=true needs ema.decay")
        return self
