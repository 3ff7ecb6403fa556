"""The names that other programs give LTX-2's layers."""

from collections.abc import Mapping
from typing import ClassVar

from mm.common.errors import UserError
from mm.families.state_dict import StateDictAdapter
from mm.weights.naming import Settings

# An IC-LoRA states in its metadata how much smaller and slower its reference videos were.
_DOWNSCALE = "reference_downscale_factor"
_SLOWDOWN = "reference_temporal_scale_factor"


class Ltx2StateDict(StateDictAdapter):
    original_names: ClassVar = {
        r"^(audio_)?proj_in": r"\1patchify_proj",
        r"^(audio_)?time_embed": r"\1adaln_single",
        r"^(audio_)?prompt_adaln": r"\1prompt_adaln_single",
        r"^av_cross_attn_(\w+_scale_shift)": r"av_ca_\1_adaln_single",
        r"^av_cross_attn_\w+_(\w2\w_gate)": r"av_ca_\1_adaln_single",
        r"(\w+)_a2v_cross_attn_scale_shift_table$": r"scale_shift_table_a2v_ca_\1",
        r"norm_([qk])$": r"\1_norm",
    }
    peft_keys: ClassVar = True

    def lora_metadata(self, settings: Settings) -> dict[str, str]:
        downscale = settings["reference_downscale"]
        return {_DOWNSCALE: str(downscale)} if downscale > 1 else {}

    def check_lora(self, settings: Settings, name: str, metadata: Mapping[str, str]) -> None:
        if metadata.get(_SLOWDOWN, "1") != "1":
            raise UserError(f"{name} has {_SLOWDOWN}={metadata[_SLOWDOWN]}. Only 1 is supported.")
        downscale = metadata.get(_DOWNSCALE)
        if downscale and downscale != str(settings["reference_downscale"]):
            raise UserError(
                f"{name} has {_DOWNSCALE}={downscale}. "
                f"Set predictor.reference_downscale={downscale}."
            )
