"""What a family declares about itself, so that no other code has to know it by name."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import torch
from pydantic import PrivateAttr

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.runs import is_checkpoint, names_checkpoint, split_ema
from mm.common.text import read_json
from mm.conditioning.base import Conditioner
from mm.config.conditions import FRAME_KINDS
from mm.config.keys import free, tunable
from mm.config.values import Depth, Dtype, Quantize, Shape, Size
from mm.encoders.autoencoders.base import AutoencoderConfig
from mm.encoders.text.base import TextEncoderConfig
from mm.families.capabilities import PACKING_UNDECLARED, Limit
from mm.families.sparsity import SparseConfig
from mm.families.state_dict import StateDictAdapter
from mm.nn.features import VIDEO, Tensors
from mm.nn.predictor import Predictor, Transformer
from mm.weights.carried import warn_if_denser
from mm.weights.location import PIPELINE_INDEX, Location
from mm.weights.naming import Settings, Shapes
from mm.weights.parents import read_parent
from mm.weights.stored import open_stored

# From a file's path in a pipeline to its JSON, which is empty if it is not to be had.
ReadJson = Callable[[str], dict[str, Any]]


@dataclass(frozen=True)
class Family:
    """A model family's conventions, and its diffusers pipeline's defaults."""

    shape: Shape
    fps: float
    guidance: float
    text_encoders: Sequence[Mapping[str, Any]]  # the default settings of each
    diffusion: Mapping[str, Any]
    ae: str
    pipelines: Mapping[str, str] = field(default_factory=dict)  # diffusers' class for each task
    steps: int = 50
    component: str = "transformer"  # the predictor's name in its pipeline
    stills_only: bool = False
    splittable: bool = True  # it is a row of blocks, which can be planned, streamed and cut
    peft_keys: bool = False  # its authors' code reads only lora_A and lora_B, and no alpha
    frames_first: bool = False  # its pipeline draws noise as [T, C, H, W]
    samples_image_latents: bool = False  # its pipeline samples an image's posterior, not its mean
    # Regular expressions from our layer names to those of the authors' code, which ComfyUI and
    # kohya use. Layers that get one name are fused there, in the order that we define them.
    original_names: Mapping[str, str] = field(default_factory=dict)
    # From those names to others that adapter files use. Each applies on its own.
    other_spellings: Mapping[str, str] = field(default_factory=dict)
    swapped_halves: tuple[str, ...] = ()  # globs of our layers whose outputs are swapped there
    samples_video_latents: bool = False  # its video-to-video pipeline samples the posterior
    alpha_in_metadata: bool = False  # its adapter files may state one alpha there
    audio_ae: str = ""  # if it has sound
    image_encoder: str = "clip_vision"  # if its config has an `image_width`
    batched: bool = True  # whether samples with other captions can share a forward pass
    other_components: tuple[str, ...] = ()  # more folders of its pipeline, which an export copies


class Dimensions(NamedTuple):
    """The predictor's sizes, which a layout must divide."""

    blocks: int
    heads: int
    width: int
    ffn_width: int


class Expert(NamedTuple):
    """One set of predictor weights, for one range of noise. Most models have just one."""

    config: "PredictorConfig"
    suffix: str = ""  # of its folder in a pipeline, and of its names in a checkpoint
    noise: tuple[float, float] = (0.0, 1.0)
    chosen: bool = True  # whether it trains
    name: str = ""  # high or low, if there are two

    @property
    def part(self) -> str:
        """Its key among a model's parts."""
        return f"predictor{self.suffix}"

    @property
    def prefix(self) -> str:
        return f"{self.part}."

    def starting_from(self, checkpoint: str) -> "Expert":
        return self._replace(config=self.config.read_from(checkpoint, self.config.subfolder))


class PredictorConfig(SparseConfig, ABC):
    """A predictor's settings, under the names that they have in the diffusers config."""

    family: ClassVar[Family]
    limits: ClassVar[tuple[Limit, ...]] = (PACKING_UNDECLARED,)
    file_spec: ClassVar[StateDictAdapter] = StateDictAdapter()
    fixed: ClassVar[Mapping[str, Any]] = {}  # published settings with one supported value
    non_diffusers_keys: ClassVar[frozenset[str]] = (
        frozenset()
    )  # settings that diffusers' model does not have

    dtype: Dtype | None = free(None, "The precision that it is held in for sampling.")
    quantize: Quantize | None = tunable(None, "The format of the matrices that do not train.")
    _absence: str = PrivateAttr("")

    @classmethod
    def read_published(cls, published: dict[str, Any]) -> dict[str, Any]:
        for key, supported in cls.fixed.items():
            if published.get(key, supported) != supported:
                raise UserError(
                    f"predictor: a {cls.published_as[0]} with {key}={published[key]} is not "
                    f"supported, only one with {supported}."
                )
        settings = {key: published[key] for key in cls._architecture() if key in published}
        if "in_channels" in settings and "out_channels" in cls.model_fields:
            settings["out_channels"] = settings.get("out_channels") or settings["in_channels"]
        return settings

    @classmethod
    def read_pipeline(cls, read: ReadJson) -> dict[str, Any]:
        """The settings that follow from the pipeline's other files."""
        return {}

    def check_pipeline(self, index: dict[str, Any]) -> None:
        """Refuse settings that the pipeline cannot serve. `index` is empty if it is unavailable."""

    def check_training(self) -> None:
        """Warn of weights that training would harm, or refuse them."""

    @property
    def absence(self) -> str:
        """What to tell whoever needs this expert's weights, if none were given."""
        return self._absence

    def read_from(self, source: str | None, subfolder: str | None, absence: str = "") -> Self:
        copy = self.model_copy(update={"from_pretrained": source, "subfolder": subfolder})
        copy._absence = absence
        return copy

    def file_settings(self) -> Settings:
        return self.to_published()

    def tensor_shapes(self) -> Shapes:
        return {name: tuple(weight.shape) for name, weight in self.build().named_parameters()}

    def fetch(self, key: str) -> list[Path]:
        if self.absence:
            raise UserError(self.absence)
        if self.from_pretrained and self.subfolder == self.family.component:
            index = Location(self.from_pretrained).file(PIPELINE_INDEX)
            self.check_pipeline(read_json(index) if index else {})
        paths = super().fetch(key)
        if self.is_single_file:
            warn_if_denser(self.location, open_stored(paths).metadata, self.sparsity)
        return paths

    def is_cached(self) -> bool:
        if names_checkpoint(self.from_pretrained):
            return is_checkpoint(split_ema(self.from_pretrained)[0])
        return not self.absence and super().is_cached()

    def weights_digest(self) -> str:
        if self.from_pretrained and names_checkpoint(self.from_pretrained):
            return digest_of(
                read_parent(self.from_pretrained).files, split_ema(self.from_pretrained)[1]
            )
        return super().weights_digest()

    @classmethod
    def _architecture(cls) -> set[str]:
        return set(cls.model_fields) - set(PredictorConfig.model_fields) - cls.non_diffusers_keys

    def to_published(self) -> dict[str, Any]:
        settings = self.model_dump(mode="json", include=self._architecture())
        return {"_class_name": (*self.published_as, self.model_id)[0], **self.fixed, **settings}

    def to_dict(self) -> dict[str, Any]:
        """Older versions of peft call this on a model's `config`."""
        return self.model_dump()

    def to_pipeline(self, frame_conditioned: bool) -> dict[str, Any]:
        """What an exported model_index.json needs beyond its parts."""
        return {}

    def experts(self) -> list[Expert]:
        """The model's sets of weights, from the most noise to the least."""
        return [Expert(self)]

    def choose_expert(self, name: str) -> None:
        """Train only that one, of a model with two."""
        raise NotImplementedError

    def conditioners(self) -> list[Conditioner]:
        """The conditioners that these weights always need."""
        return []

    @property
    def knows_clean_frames(self) -> bool:
        """Whether the published weights can go on from a clean first latent frame."""
        return False

    @property
    def clean_kinds(self) -> tuple[str, ...]:
        """The conditions that it can learn to take as latents at timestep zero."""
        able = "i2v" in self.family.pipelines or self.knows_clean_frames
        return FRAME_KINDS if able and self.patch[0] == 1 else ()

    @property
    def published_clean_kinds(self) -> tuple[str, ...]:
        """Those of them that the published weights follow."""
        return ("first_frame",) if self.knows_clean_frames else ()

    @property
    def layouts(self) -> tuple[str, ...]:
        """Which of pipeline, tensor and context parallelism it supports."""
        return ("pp", "tp", "cp") if self.family.splittable else ()

    @property
    def held_states(self) -> int:
        """How many blocks' outputs wait for later blocks in a pass without gradients."""
        return 0

    def prepare_frame(self, frame: torch.Tensor) -> torch.Tensor:
        """What its pipeline does to a given first or last frame, [3, 1, H, W] on the host."""
        return frame

    def draw_noise(
        self, shapes: Mapping[str, Sequence[int]], conditions: Tensors, generator: torch.Generator
    ) -> Tensors:
        """What sampling starts from, by name and on the host, as its pipeline draws it."""
        if self.family.frames_first:
            channels, frames, *area = shapes[VIDEO]
            noise = torch.randn((frames, channels, *area), generator=generator)
            return {VIDEO: noise.transpose(0, 1)}
        return {name: torch.randn(*shape, generator=generator) for name, shape in shapes.items()}

    @property
    def image_width(self) -> int | None:
        """The width of the image encoder's states, if the predictor takes any."""
        return None

    @property
    def embeds_guidance(self) -> bool:
        return False

    def cfg_scale(self, guidance: float) -> float:
        """How far sampling moves from the negative prompt, when that guidance is asked for."""
        return 1.0 if self.embeds_guidance else guidance

    def usual_clip(self, spatial_factor: int) -> tuple[Shape, float]:
        return self.family.shape, self.family.fps

    def diffusion_defaults(self, stated: Collection[str]) -> Mapping[str, Any]:
        """`stated` are the config keys that the user set."""
        return self.family.diffusion

    def scheduler_settings(self) -> Mapping[str, Any] | None:
        return self.file_spec.scheduler_settings(dict(self))

    def text_defaults(self) -> Sequence[Mapping[str, Any]]:
        return self.family.text_encoders

    def check_encoders(
        self, ae: AutoencoderConfig, text_encoders: Sequence[TextEncoderConfig]
    ) -> None:
        """Refuses encoders whose outputs do not fit these settings."""
        for name, needed in self.channels_needed(ae.latent_channels).items():
            if (taken := getattr(self, name)) != needed:
                raise UserError(
                    f"predictor.{name}={taken} should be {needed}: the autoencoder's latents have "
                    f"{ae.latent_channels} channels."
                )
        widths = [encoder.width for encoder in text_encoders]
        for name, width in self.text_widths_needed(widths).items():
            if width not in (None, taken := getattr(self, name)):
                raise UserError(f"predictor.{name}={taken}, but the text states are {width} wide.")
        self.check_autoencoder(ae.latent_channels, ae.spatial_factor)

    def check_parts(self, *_: Any) -> None:
        pass

    check_text_encoders = check_parts

    def check_autoencoder(self, latent_channels: int, spatial_factor: int) -> None:
        """Refuse what else does not fit it."""

    def check_shape(self, shape: Shape, spatial_factor: int, names: Sequence[str]) -> None:
        """Refuse a clip size that these weights cannot take."""

    def channels_needed(self, latent_channels: int) -> dict[str, int]:
        return dict.fromkeys(("in_channels", "out_channels"), latent_channels)

    @abstractmethod
    def text_widths_needed(self, widths: Sequence[int | None]) -> dict[str, int | None]:
        """Which of our settings must equal which text encoder's width."""

    def one_each(self, widths: Sequence[int | None], *names: str) -> dict[str, int | None]:
        if len(widths) != len(names):
            raise UserError(f"text_encoder: {self.model_id} takes {len(names)}, not {len(widths)}.")
        return dict(zip(names, widths, strict=True))

    @property
    @abstractmethod
    def patch(self) -> Shape:
        """Latent frames, rows and columns in one token."""

    @property
    @abstractmethod
    def dimensions(self) -> Dimensions: ...

    def flops(self, tokens: int, text_tokens: int) -> int:
        raise NotImplementedError

    def audio_flops(self, shape: Sequence[int], tokens: int, text_tokens: int) -> int:
        """What sound adds to that, if its latents have this shape."""
        return 0

    @abstractmethod
    def create(self) -> Predictor: ...

    def build(self) -> Predictor:
        """On the meta device: no memory is used until a layout has taken its share."""
        with torch.device("meta"):
            predictor = self.create()
        if buffers := [name for name, _ in predictor.named_buffers()]:  # nothing would fill them
            raise UserError(f"{self.model_id} has the buffer {buffers[0]}. Compute it in forward.")
        if isinstance(predictor, Transformer):
            predictor.sparsity = self.sparse
        return predictor


class TransformerConfig(PredictorConfig, ABC):
    """Each family gives these fields its own defaults."""

    num_layers: Depth
    num_attention_heads: Size
    attention_head_dim: Size

    @property
    def width(self) -> int:
        return self.num_attention_heads * self.attention_head_dim

    @property
    def dimensions(self) -> Dimensions:
        return Dimensions(self.num_layers, self.num_attention_heads, self.width, 4 * self.width)
