"""CogVideoX's single files. Its authors publish none, so these are repacked diffusers weights."""

import math
from typing import Any, ClassVar

from mm.families.state_dict import StateDictAdapter
from mm.weights.naming import FileSpec, Probe, Settings


class CogVideoXStateDict(StateDictAdapter):
    original_names: ClassVar = {  # ComfyUI's own
        r"^transformer_blocks": "blocks",
        r"attn1\.to_out\.0$": "attn_out",
        r"attn1\.(to_)?": "",
        r"ff\.net\.0\.proj$": "ff_proj",
        r"ff\.net\.2$": "ff_out",
        r"^(time|ofs)_embedding\.": r"\1_embedding_",
    }
    identifying_keys: ClassVar = ("patch_embed.text_proj.weight",)

    def read_settings(self, file: Probe, known: Settings) -> dict[str, Any]:
        if "use_rotary_positional_embeddings" not in known and "num_layers" not in known:
            raise file.ask("its positions", "predictor.use_rotary_positional_embeddings")
        width, text = file.shape("patch_embed.text_proj.weight")
        (head,) = file.shape("transformer_blocks.0.attn1.norm_q.weight", 1)
        patch = math.prod(file.find("patch_embed.proj.weight") or ()) // width
        takes_frame = patch == 2 * file.shape("proj_out.weight")[0]
        channels = str(known.get("out_channels"))
        outputs = int(channels) if channels.isdecimal() else 16
        ofs = file.find("ofs_embedding.linear_1.weight")
        return {
            "in_channels": 2 * outputs if takes_frame else outputs,
            "use_learned_positional_embeddings": bool(file.find("patch_embed.pos_embedding")),
            "ofs_embed_dim": ofs[0] if ofs else None,
            "num_layers": file.layers("transformer_blocks.{}.ff.net.2.weight"),
            "num_attention_heads": width // head,
            "attention_head_dim": head,
            "text_embed_dim": text,
        }


class CogVideoXVaeFile(FileSpec):
    """Its versions have the same shapes and other scales, so the config is the pipeline's."""

    identifying_keys: ClassVar = ("decoder.norm_out.conv_y.conv.weight",)
