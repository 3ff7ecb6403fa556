"""Stable Diffusion's checkpoints, under the names of the latent-diffusion code."""

import re
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from mm.families.state_dict import StateDictAdapter
from mm.weights.naming import FileSpec, Naming, Probe, Rules, Settings

_TEXT_WIDTH = 768  # of version 1


class UNetStateDict(StateDictAdapter):
    kohya_keys: ClassVar = True
    identifying_keys: ClassVar = ("mid_block.resnets.0.time_emb_proj.weight",)

    def namings(self, settings: Settings, names: Collection[str]) -> Sequence[Naming]:
        stride = settings.get("layers_per_block", 2) + 1

        def block(match: re.Match[str]) -> str:
            way, level, kind, index = match[1], int(match[2]), match[3], int(match[4])
            if kind == "downsamplers":
                return f"input_blocks.{(level + 1) * stride}.0"
            if kind == "upsamplers":
                attends = any(name.startswith(f"up_blocks.{level}.attentions") for name in names)
                return f"output_blocks.{(level + 1) * stride - 1}.{2 if attends else 1}"
            side, first = ("input", 1) if way == "down" else ("output", 0)
            return f"{side}_blocks.{first + level * stride + index}.{int(kind == 'attentions')}"

        rules: Rules = {
            r"(resnets\.\d+)\.norm1$": r"\1.in_layers.0",
            r"(resnets\.\d+)\.norm2$": r"\1.out_layers.0",
            r"conv1$": "in_layers.2",
            r"conv2$": "out_layers.3",
            r"time_emb_proj": "emb_layers.1",
            r"conv_shortcut": "skip_connection",
            r"(downsamplers\.0)\.conv": r"\1.op",
            r"^(up|down)_blocks\.(\d+)\.(\w+)\.(\d+)": block,
            r"^mid_block\.resnets\.0": "middle_block.0",
            r"^mid_block\.attentions\.0": "middle_block.1",
            r"^mid_block\.resnets\.1": "middle_block.2",
            r"^time_embedding\.linear_1": "time_embed.0",
            r"^time_embedding\.linear_2": "time_embed.2",
            r"^conv_in": "input_blocks.0.0",
            r"^conv_norm_out": "out.0",
            r"^conv_out": "out.2",
        }
        return [Naming(rules)]

    def read_settings(self, file: Probe, known: Settings) -> dict[str, Any]:
        width = file.shape("mid_block.attentions.0.transformer_blocks.0.attn2.to_k.weight")[1]
        if width != _TEXT_WIDTH and "attention_head_dim" not in known:
            keys = ("predictor.attention_head_dim", "diffusion.prediction_type")
            raise file.ask("the heads and target of a UNet other than version 1's", *keys)
        return {"cross_attention_dim": width, "in_channels": file.shape("conv_in.weight", 4)[1]}


class KlVaeFile(FileSpec):
    identifying_keys: ClassVar[tuple[str, ...]] = (
        "encoder.mid_block.attentions.0.group_norm.weight",
        "decoder.conv_in.weight",
    )
    unused: ClassVar = ("model_ema.", "loss.")
    sizes: ClassVar[Sequence[Settings]] = [
        {
            "_class_name": "AutoencoderKL",
            "block_out_channels": [128, 256, 512, 512],
            "down_block_types": ["DownEncoderBlock2D"] * 4,
            "up_block_types": ["UpDecoderBlock2D"] * 4,
            "layers_per_block": 2,
            "sample_size": 512,
            "scaling_factor": 0.18215,
        }
    ]

    def namings(self, settings: Settings, names: Collection[str]) -> Sequence[Naming]:
        last = len(settings.get("block_out_channels", ())) - 1
        rules: Rules = {
            r"down_blocks": "down",
            r"up_blocks\.(\d+)": lambda match: f"up.{last - int(match[1])}",
            r"mid_block\.resnets\.(\d)": lambda match: f"mid.block_{int(match[1]) + 1}",
            r"mid_block\.attentions\.0": "mid.attn_1",
            r"resnets": "block",
            r"samplers\.0": "sample",
            r"group_norm": "norm",
            r"to_out\.0": "proj_out",
            r"to_([qkv])": r"\1",
            r"conv_shortcut": "nin_shortcut",
            r"conv_norm_out": "norm_out",
        }
        early_diffusers = {"to_q": "query", "to_k": "key", "to_v": "value", "to_out.0": "proj_attn"}
        return [Naming(rules), Naming(early_diffusers)]
