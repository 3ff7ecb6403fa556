"""The names that other programs give MiniMax H3's layers."""

from typing import ClassVar

from einops import rearrange
from torch import Tensor

from mm.families.state_dict import StateDictAdapter
from mm.weights.naming import Settings


class MiniMaxH3StateDict(StateDictAdapter):
    original_names: ClassVar = {
        r"^transformer_blocks": "blocks",
        r"refiner_blocks": "blocks",
        r"to_[qkv]$": "qkv_proj",
        r"to_out\.0$": "out_proj",
        r"norm_([qk])$": r"\1_norm",
        r"ff\.net\.0\.proj$": "mlp.fc1",
        r"ff\.net\.2$": "mlp.fc2",
        r"^proj_in$": "video_patch_proj",
        r"^audio_proj_in$": "audio_patch_proj",
        r"^context_embedder$": "condition_proj",
        r"^proj_out$": "final_layer.video_out",
        r"^audio_proj_out$": "final_layer.audio_out",
        r"^norm_out\.linear$": "final_layer.adaln_proj.linear",
        r"^norm_out\.norm$": "final_layer.norm",
        r"linear_1$": "proj_in",
        r"linear_2$": "proj_out",
    }
    swapped_halves: ClassVar = ("*.ff.net.0.proj",)
    alpha_in_metadata: ClassVar = True

    def read_lora_tensor(self, settings: Settings, key: str, tensor: Tensor) -> Tensor:
        """DiffSynth-Studio keeps each head's query, key and value together."""
        head_dim = settings["attention_head_dim"]
        fused_rows = 3 * settings["num_attention_heads"] * head_dim
        if not key.endswith("qkv_proj.lora_B.default.weight") or len(tensor) != fused_rows:
            return tensor
        return rearrange(tensor, "(h n d) r -> (n h d) r", n=3, d=head_dim)
