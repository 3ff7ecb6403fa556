"""HunyuanVideo's single files, with those of its Llama."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from mm.families.files.predictor import PredictorFile
from mm.families.files.stable_diffusion import KlVaeFile
from mm.parts.naming import FileSpec, Naming, Probe, Settings

# Each goes on from the names that its adapters have.
_AUTHORS = {
    r"self_attn\.": "self_attn_",
    r"c_embedder\.in_layer": "c_embedder.linear_1",
    r"c_embedder\.out_layer": "c_embedder.linear_2",
    r"(?<!vector_in)\.in_layer": ".mlp.0",
    r"(?<!vector_in)\.out_layer": ".mlp.2",
}
_COMFYUI = {
    r"_attn_": "_attn.",
    r"\.q_norm": ".norm.query_norm",
    r"\.k_norm": ".norm.key_norm",
    r"(mod|modulation)\.linear": r"\1.lin",
    r"mlp\.fc1": "mlp.0",
    r"mlp\.fc2": "mlp.2",
}
_EARLY_COMFYUI = _COMFYUI | {r"(query|key)_norm\.weight": r"\1_norm.scale"}


class HunyuanFile(PredictorFile):
    telltales: ClassVar = ("context_embedder.proj_in.weight",)

    def namings(self, settings: Settings, names: Collection[str]) -> Sequence[Naming]:
        (usual,) = super().namings(settings, names)
        return [usual._replace(then=rules) for rules in (_AUTHORS, _COMFYUI, _EARLY_COMFYUI)]

    def read_settings(self, file: Probe, known: Settings) -> dict[str, Any]:
        if "model_id" not in known:
            what = "HunyuanVideo from its image-to-video model, which is not supported"
            raise file.ask(what, "predictor.model_id=hunyuan_video")
        width, channels, frames, side, _ = file.shape("x_embedder.proj.weight", 5)
        (head,) = file.shape("transformer_blocks.0.attn.norm_q.weight", 1)
        refiner = "context_embedder.token_refiner.refiner_blocks.{}.norm1.weight"
        return {
            "num_layers": file.layers("transformer_blocks.{}.ff.net.2.weight"),
            "num_single_layers": file.layers("single_transformer_blocks.{}.proj_out.weight"),
            "num_refiner_layers": file.layers(refiner),
            "num_attention_heads": width // head,
            "attention_head_dim": head,
            "mlp_ratio": file.shape("transformer_blocks.0.ff.net.2.weight")[1] / width,
            "in_channels": channels,
            "out_channels": file.shape("proj_out.weight")[0] // (frames * side * side),
            "patch_size": side,
            "patch_size_t": frames,
            "text_embed_dim": file.shape("context_embedder.proj_in.weight")[1],
            "pooled_projection_dim": file.shape("time_text_embed.text_embedder.linear_1.weight")[1],
            "guidance_embeds": bool(file.find("time_text_embed.guidance_embedder.linear_1.weight")),
        }


class HunyuanVaeFile(KlVaeFile):
    """The authors' names are diffusers', and ComfyUI's are Stable Diffusion's."""

    telltales: ClassVar = (KlVaeFile.telltales[0], "decoder.conv_in.conv.weight")
    sizes: ClassVar = [
        {
            "_class_name": "AutoencoderKLHunyuanVideo",
            "block_out_channels": [128, 256, 512, 512],
            "scaling_factor": 0.476986,
        }
    ]


_LLAMA_CPP = {
    r"^embed_tokens": "token_embd",
    r"^norm": "output_norm",
    r"^layers": "blk",
    r"self_attn\.o_proj": "attn_output",
    r"self_attn\.(\w)_proj": r"attn_\1",
    r"mlp\.(\w+)_proj": r"ffn_\1",
    r"input_layernorm": "attn_norm",
    r"post_attention_layernorm": "ffn_norm",
}


class LlamaFile(FileSpec):
    telltales: ClassVar = ("layers.0.mlp.gate_proj.weight",)
    unused: ClassVar = ("lm_head.", "output.weight", "rotary_emb.")
    sizes: ClassVar = [
        {
            "model_type": "llama",
            "vocab_size": 128320,
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_hidden_layers": 32,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
            "max_position_embeddings": 8192,
            "rms_norm_eps": 1e-5,
            "rope_theta": 500_000.0,
        }
    ]

    def namings(self, settings: Settings, names: Collection[str]) -> Sequence[Naming]:
        def interleaved(name: str, rows: int) -> Tensor | None:
            """llama.cpp rotates neighbouring rows, where transformers pairs a head's halves."""
            if not name.endswith(("q_proj.weight", "k_proj.weight")):
                return None
            pairs = settings["hidden_size"] // settings["num_attention_heads"] // 2
            return torch.arange(rows).view(-1, pairs, 2).transpose(1, 2).flatten()

        return [Naming(_LLAMA_CPP, row_order=interleaved)]
