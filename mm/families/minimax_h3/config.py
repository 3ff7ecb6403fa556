"""MiniMax H3's settings and its authors' defaults."""

import logging
import re
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from mm.common.errors import UserError
from mm.common.paths import user_path
from mm.conditioning.base import Conditioner
from mm.config.keys import fixed, free
from mm.config.values import Count, Depth, PathOrHubId, Shape, Size
from mm.families.base import Dimensions, Family
from mm.families.capabilities import BLOCK_ARGUMENTS, ONE_SAMPLE_A_PASS, SOUND
from mm.families.diffusers_config import DiffusersConfig
from mm.families.minimax_h3.conditioners import Keyframes
from mm.families.minimax_h3.files import MODEL_IN_METADATA, SPARSE_GATES, MiniMaxH3StateDict
from mm.families.minimax_h3.forms import MiniMaxH3Forms
from mm.families.minimax_h3.predictor import MiniMaxH3
from mm.families.minimax_h3.pruned import PrunedMiniMaxH3
from mm.families.minimax_h3.qkv_order import QkvOrder, qkv_order
from mm.weights.naming import Settings
from mm.weights.stored import StoredFile, open_stored

log = logging.getLogger(__name__)

_PIPELINE = "MiniMaxH3ModularPipeline"
_MODEL_IDS = {"transformer": "minimax_h3", "transformer_ref": "minimax_h3_ref"}  # by folder
# How files and the authors' folders name the two models.
_NAMES = {"minimax_h3": "fl2v|t2v|i2v", "minimax_h3_ref": "ref2v|omniref|(?<![a-z])r2v"}


class MiniMaxH3Config(DiffusersConfig):
    """The weights for text and keyframes."""

    published_as: ClassVar = ("MiniMaxH3Transformer3DModel",)
    limits: ClassVar = (BLOCK_ARGUMENTS, SOUND, ONE_SAMPLE_A_PASS)
    file_spec: ClassVar = MiniMaxH3StateDict()
    non_diffusers_keys: ClassVar = DiffusersConfig.non_diffusers_keys | {
        "time_table_rows",
        "qkv_order",
        "other_form",
        "project_adaln",
    }
    family: ClassVar = Family(
        shape=(124, 768, 1344),
        fps=24,
        guidance=1.0,
        text_encoders=[{"model_id": "qwen3_vl"}],
        diffusion={"model_id": "minimax_h3_flow", "distilled_guidance": 4.0},
        ae="minimax_h3_vae",
        audio_ae="minimax_h3_audio_vae",
        pipelines=dict.fromkeys(("t2v", "i2v"), _PIPELINE),
        other_components=("processor",),
    )

    num_layers: Depth = 50
    num_refiner_layers: Count = 2
    num_attention_heads: Size = 56
    attention_head_dim: Size = 128
    hidden_size: Size = 5376
    ffn_dim: Size = 14336
    in_channels: Size = 24
    audio_in_channels: Size = 32
    patch_size: tuple[Size, Size, Size] = (1, 2, 2)
    text_dim: Size = 5120
    time_embed_dim: Size = 2688
    time_table_rows: Annotated[Size, Field(ge=2)] | None = fixed(
        None, "A pruned model's rows of `adaln_t_table`, which is `time_embed_dim` wide."
    )
    qkv_order: QkvOrder | None = free(
        None, "A single file's fused rows: ComfyUI's `stacked`, or the authors' `interleaved`."
    )
    other_form: PathOrHubId | None = free(
        None, "The full model beside a pruned one or the reverse, to fit a LoRA's AdaLN part."
    )
    project_adaln: bool = free(
        True, "Hold frozen AdaLN weights on a basis of the time embedding, where that is exact."
    )

    @field_validator("other_form")
    @classmethod
    def _absolute(cls, name: str | None) -> str | None:
        """So that a run finds it from any folder."""
        if name and (path := user_path(name, "predictor.other_form")).exists():
            return path.absolute().as_posix()
        return name

    @model_validator(mode="after")
    def _usable(self) -> Self:
        if self.patch_size[0] != 1:
            raise ValueError("predictor.patch_size must start with 1 for MiniMax H3")
        for folder, model_id in _MODEL_IDS.items():
            is_other = self.subfolder == folder and folder != self.family.component
            if is_other and not self.is_single_file:  # the authors call both folders transformer
                raise ValueError(f"{folder} needs predictor.model_id={model_id}")
        return self

    def create(self) -> MiniMaxH3:
        kind = PrunedMiniMaxH3 if self.time_table_rows else MiniMaxH3
        return kind(self, self.diffusers_model())

    def forms(self) -> MiniMaxH3Forms:
        projects = self.project_adaln and not self.time_table_rows
        return MiniMaxH3Forms(self.file_spec, self.other_form, self.family.component, projects)

    def file_settings(self) -> Settings:
        settings = self.to_published() | {"time_table_rows": self.time_table_rows}
        if not (self.location and self.is_single_file):
            return settings
        probe = self.file_spec.probe(open_stored(self.location.weight_files()))
        usual: QkvOrder = "stacked" if self.location.is_file else "interleaved"
        order = probe and qkv_order(probe, self.qkv_order, usual)
        return settings | {"interleaved": order == "interleaved"}

    def fetch(self, key: str) -> list[Path]:
        paths = super().fetch(key)
        if self.is_single_file:
            self._check_model(open_stored(paths))
            _warn_of_sparse_gates(open_stored(paths))
        return paths

    def _check_model(self, file: StoredFile) -> None:
        """The two models have the same shapes, so only a name shows that one is the other."""
        assert self.location
        path = Path(str(self.location))
        name = path.name if self.location.is_file else f"{path.parent.name}/{path.name}"
        named = [key for key, pattern in _NAMES.items() if re.search(pattern, name.lower())]
        remedy = " If the name is wrong, rename it."
        if (noted := file.metadata.get(MODEL_IN_METADATA)) in tuple(_NAMES):
            named = [noted]
            remedy = ""
        if named and _MODEL_IDS[self.family.component] not in named:
            raise UserError(
                f"{self.location} is named as {named[0]}, and is given as {self.model_id}. Start "
                f"from the preset {named[0].replace('_', '-')}, or set "
                f"predictor.model_id={named[0]}.{remedy}"
            )

    def conditioners(self) -> list[Conditioner]:
        return [Keyframes()]

    def diffusion_defaults(self, stated: Collection[str]) -> Mapping[str, Any]:
        """The videos' shift would keep a still at noise levels that hide its details."""
        if "diffusion.shift" in stated:
            return self.family.diffusion
        return {**self.family.diffusion, "image_shift": 1.0}

    def check_pipeline(self, index: dict[str, Any]) -> None:
        name = index.get("_class_name", _PIPELINE)
        if name not in (_PIPELINE, "ModularPipeline") and not self.is_single_file:
            raise UserError(f"{self.from_pretrained} is a {name}. mm only has {_PIPELINE}.")

    def check_diffusers(self) -> None:
        if self.time_table_rows:
            raise UserError(
                "diffusers has no pruned MiniMax H3. Export it with --format comfyui, which mm "
                "reads too."
            )

    def to_pipeline(self, frame_conditioned: bool) -> dict[str, Any]:
        return {"_blocks_class_name": "MiniMaxH3Blocks"}

    def channels_needed(self, latent_channels: int) -> dict[str, int]:
        return {"in_channels": latent_channels}

    def text_widths_needed(self, widths: Sequence[int | None]) -> dict[str, int | None]:
        return self.one_each(widths, "text_dim")

    @property
    def patch(self) -> Shape:
        return self.patch_size

    @property
    def dimensions(self) -> Dimensions:
        blocks = self.num_layers + self.num_refiner_layers
        return super().dimensions._replace(blocks=blocks, ffn_width=self.ffn_dim)


@cache  # so that it is said once
def _warn_of_sparse_gates(file: StoredFile) -> None:
    if any(SPARSE_GATES in name for name in file.names):
        log.warning(
            f"{file.path} has gates for FastH3's sparse attention. They are not used: mm attends "
            "densely, as ComfyUI does without its node for sparse attention."
        )
