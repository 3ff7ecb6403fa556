"""LTX-Video as a family: its defaults, which differ between its versions."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar

from mm.conditioning.base import Conditioner
from mm.conditioning.clean_frames import CleanFrames
from mm.families.family import Family
from mm.families.ltx.files import LtxStateDict
from mm.families.ltx.predictor import Ltx, LtxSettings
from mm.families.ltx.vae import LtxVaeConfig
from mm.families.predictor_weights import ReadJson
from mm.nn.transformer import Transformer
from mm.weights.location import PIPELINE_INDEX

_LATER_PIPELINE = "LTXConditionPipeline"  # diffusers' class for version 0.9.5 and later


class LtxConfig(LtxSettings):
    """The defaults are the 2B model."""

    published_as: ClassVar = ("LTXVideoTransformer3DModel",)
    fixed: ClassVar = {
        "patch_size": 1,
        "patch_size_t": 1,
        "activation_fn": "gelu-approximate",
        "norm_elementwise_affine": False,
        "attention_bias": True,
        "attention_out_bias": True,
    }
    non_diffusers_keys: ClassVar = frozenset({"causal_stride"})
    limits: ClassVar = ()
    family: ClassVar = Family(
        pipelines={"t2v": "LTXPipeline", "i2v": "LTXImageToVideoPipeline"},
        shape=(161, 512, 704),
        fps=25,
        guidance=3.0,
        ae="ltx_vae",
        text_encoders=[{"model_id": "t5", "max_length": 128, "padding": "encoded"}],
        diffusion={"model_id": "flow_matching", "even_sigmas": True, "timesteps": "logit_normal"},
    )
    file_spec: ClassVar = LtxStateDict()

    @classmethod
    def read_pipeline(cls, read: ReadJson) -> dict[str, Any]:
        """No file states the version, but 0.9.5 is the first without a shift in its scheduler."""
        vae = read("vae/config.json")
        scheduler = read("scheduler/scheduler_config.json")
        if scheduler.get("use_dynamic_shifting"):
            return {"causal_stride": None}
        named = read(PIPELINE_INDEX).get("_class_name") == _LATER_PIPELINE
        if (
            scheduler
            and scheduler.get("shift", 1) == 1
            and (named or vae.get("timestep_conditioning"))
        ):
            return {"causal_stride": LtxVaeConfig.read_published(vae)["temporal_factor"]}
        return {}

    def to_pipeline(self, frame_conditioned: bool) -> dict[str, Any]:
        return {"_class_name": _LATER_PIPELINE} if self.causal_stride else {}

    def diffusion_defaults(self, stated: Collection[str]) -> Mapping[str, Any]:
        user_levels = "diffusion.logit_mean" in stated or "diffusion.shift" in stated
        return {
            **self.family.diffusion,
            "timesteps": "logit_normal" if user_levels else "shifted_logit_normal",
            "linear_quadratic": bool(self.causal_stride),
            "decode_timestep": 0.05,
            "decode_noise_scale": 0.025,
        }

    def text_defaults(self) -> Sequence[Mapping[str, Any]]:
        later = [{"model_id": "t5", "max_length": 256}]  # which masks its padding
        return later if self.causal_stride else self.family.text_encoders

    def conditioners(self) -> list[Conditioner]:
        return [CleanFrames(published=("first_frame",), draws_latents=True)]

    def text_widths_needed(self, widths: Sequence[int | None]) -> dict[str, int | None]:
        return self.one_each(widths, "caption_channels")

    def create(self) -> Transformer:
        return Ltx(self)
