"""LTX-Video's checkpoints, which hold the transformer and the autoencoder."""

import json
import re
from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from mm.families.state_dict import StateDictAdapter, heads
from mm.weights.naming import FileSpec, Naming, Probe, Rules, Settings

_HEADS = {2048: 32, 4096: 32}  # by width
_CAUSAL = "causal_temporal_positioning"
_CAUSAL_STRIDE = 8


class LtxStateDict(StateDictAdapter):
    original_names: ClassVar = {
        r"^proj_in": "patchify_proj",
        r"^time_embed": "adaln_single",
        r"norm_([qk])$": r"\1_norm",
    }
    identifying_keys: ClassVar = ("time_embed.linear.weight", "proj_in.weight")

    def scheduler_settings(self, settings: Settings) -> Settings | None:
        return {} if settings["causal_stride"] else None

    def read_settings(self, file: Probe, known: Settings) -> dict[str, Any]:
        width, channels = file.shape("proj_in.weight")
        authors = file.file.json_metadata("config").get("transformer")
        version = {}
        if isinstance(authors, dict):
            stride = known.get("causal_stride") or _CAUSAL_STRIDE
            version = {"causal_stride": stride if authors.get(_CAUSAL) else None}
            known = authors if "num_attention_heads" in authors else known
        elif "causal_stride" not in known:
            raise file.ask("its version", "predictor.causal_stride: 8 from 0.9.5, and null before")
        return {
            **heads(file, width, _HEADS, known),
            **version,
            "num_layers": file.layers("transformer_blocks.{}.ff.net.2.weight"),
            "cross_attention_dim": width,
            "in_channels": channels,
            "out_channels": file.shape("proj_out.weight")[0],
            "caption_channels": file.shape("caption_projection.linear_1.weight")[1],
        }

    def metadata(self, settings: Settings) -> dict[str, str]:
        sizes = ("num_attention_heads", "attention_head_dim", "cross_attention_dim")
        stated = {key: settings[key] for key in sizes} | {_CAUSAL: bool(settings["causal_stride"])}
        return {"config": json.dumps({"transformer": stated})}


_VAE_0_9 = {"_class_name": "AutoencoderKLLTXVideo"}
_VAE_0_9_1 = {
    **_VAE_0_9,
    "decoder_block_out_channels": [256, 512, 1024],
    "decoder_layers_per_block": [5, 6, 7, 8],
    "decoder_spatio_temporal_scaling": [True] * 3,
    "decoder_inject_noise": [True, True, True, False],
    "upsample_residual": [True] * 3,
    "upsample_factor": [2] * 3,
    "timestep_conditioning": True,
}
_VAE_0_9_5 = {
    **_VAE_0_9_1,
    "block_out_channels": [128, 256, 512, 1024, 2048],
    "layers_per_block": [4, 6, 6, 2, 2],
    "down_block_types": ["LTXVideo095DownBlock3D"] * 4,
    "downsample_type": ["spatial", "temporal", "spatiotemporal", "spatiotemporal"],
    "spatio_temporal_scaling": [True] * 4,
    "decoder_layers_per_block": [5] * 4,
    "decoder_inject_noise": [False] * 4,
    "spatial_compression_ratio": 32,
    "temporal_compression_ratio": 8,
}
# Each side's block, and the piece of it that is a block of its own to the authors.
_STAGE = re.compile(
    r"^(en|de)coder\.(?:mid_block|\w+_blocks\.(\d+))(\.conv_in|\.conv_out|\.\w+samplers\.0)?"
)


def _turn(stage: re.Match[str]) -> tuple[float, int]:
    """When a stage runs. The middle block ends the encoder, and starts the decoder."""
    side, level, piece = stage.groups()
    middle = float("inf") if side == "en" else -1
    pieces = [".conv_in", ".upsamplers.0", None, ".downsamplers.0", ".conv_out"]
    return int(level) if level else middle, pieces.index(piece)


class LtxVaeFile(FileSpec):
    identifying_keys: ClassVar = ("latents_std", "decoder.conv_in.conv.weight")
    unused: ClassVar = ("per_channel_statistics.",)
    sizes: ClassVar = [_VAE_0_9, _VAE_0_9_1, _VAE_0_9_5]

    def namings(self, settings: Settings, names: Collection[str]) -> Sequence[Naming]:
        stages = {(stage[1], _turn(stage)) for stage in map(_STAGE.match, names) if stage}

        def numbered(stage: re.Match[str]) -> str:
            index = sum(side == stage[1] and turn < _turn(stage) for side, turn in stages)
            return f"{stage[1]}coder.{'down' if stage[1] == 'en' else 'up'}_blocks.{index}"

        rules: Rules = {
            _STAGE.pattern: numbered,
            r"resnets": "res_blocks",
            r"conv_shortcut\.conv": "conv_shortcut",
            r"norm3": "norm3.norm",
            r"^decoder\.(time_embedder|scale_shift_table)": r"decoder.last_\1",
            r"^latents_(mean|std)": r"per_channel_statistics.\1-of-means",
        }
        return [Naming(rules)]
