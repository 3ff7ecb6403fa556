"""Published architectures with random weights, as diffusers folders."""

import string
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

import mm
from mm import device

# The text encoder of Wan, and a stand-in for dry runs.
UMT5_XXL = {"vocab_size": 256384, "d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
UMT5_TINY = {"vocab_size": 64, "d_model": 32, "d_ff": 32, "num_layers": 1, "num_heads": 1}


def write_wan(
    folder: Path, overrides: list[str], text: dict[str, Any], vae: dict[str, Any]
) -> None:
    """The 1.3B preset's pipeline, with each part in the dtype that it is published or used in."""
    predictor = mm.load_config("wan2.1-t2v-1.3b", overrides).predictor
    pieces = [(piece, -1.0) for piece in ("<pad>", "</s>", "<unk>", "▁", *string.ascii_letters)]
    torch.manual_seed(0)
    with device.current().torch_device:  # an accelerator draws billions of numbers at once
        encoder = transformers.AutoModelForTextEncoding.from_config(
            transformers.UMT5Config(**text), dtype=torch.bfloat16
        )
        transformer = diffusers.WanTransformer3DModel.from_config(predictor.to_published())
        autoencoder = diffusers.AutoencoderKLWan(**vae)
    scheduler = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    tokenizer = transformers.T5Tokenizer(vocab=pieces, extra_ids=0)
    pipeline = diffusers.WanPipeline(tokenizer, encoder, autoencoder, scheduler, transformer)
    pipeline.save_pretrained(folder, max_shard_size="2GB")
