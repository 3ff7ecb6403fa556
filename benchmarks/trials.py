"""The models and inputs that every contender of step.py starts from."""

import json
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from safetensors.torch import save_file

import mm
from mm import device
from mm.families.flops import Flops
from mm.nn.lora import targets

CASES = {
    "full": ["train.recompute=none"],
    "recompute": ["train.recompute=selective"],
    "lora": ["train.recompute=selective", "lora.rank=16"],
    "lora-lean": ["train.recompute=full", "lora.rank=16"],
    "denoise": ["diffusion.sampler=euler"],
}
SIZES = {
    "tiny": (2, 2, 2),
    "1280": (5, 16, 16),
    "4608": (8, 24, 24),
    "13312": (13, 32, 32),
    "32760": (21, 30, 52),
    "wide-13312": (13, 32, 32),
    "wide-32760": (21, 30, 52),
    "1.3b": (21, 30, 52),
    "1.3b-1280": (5, 16, 16),
}  # tokens. The wide ones are two blocks of the real width, and the last two the real model.
FAMILIES = {
    "wan": "wan2.1-t2v-1.3b",
    "cogvideox": "cogvideox-5b",
    "hunyuan": "hunyuan-video",
    "ltx": "ltx-video",
}
# The peers run at diffusers' defaults, where a preset has its authors'.
AS_DIFFUSERS = {
    "wan": ["diffusion.sample_shift=null"],
    "cogvideox": ["diffusion.sampler=null", "diffusion.dynamic_guidance=false"],
    "ltx": ["text_encoder.max_length=128"],
}
# Contenders of ours that do less work, and so give another loss.
SKIPPING = {
    "mm-sparse": ["predictor.sparsity=0.875"],
    "mm-routed": ["predictor.sparsity=0.875", "train.token_routing=0.5"],
    "mm-fast": ["fast", "predictor.sparsity=0.875"],
}
SKIPPING |= {f"{name}-eager": settings for name, settings in SKIPPING.items()}
CAPTION_TOKENS, GUIDANCE, LR = 60, 5.0, 1e-5


class Trial(NamedTuple):
    family: str
    size: str
    case: str

    @property
    def steps(self) -> int:
        """Of denoising. So few understate what is computed once a prompt."""
        return 2 if self.size in ("tiny", "1.3b") else 4

    def architecture(self) -> dict[str, Any]:
        if self.size.startswith("wide"):
            return {"num_layers": 2}
        layers, width = (2, 128) if self.size == "tiny" else (4, 384)
        heads = width // (128 if self.family in ("wan", "hunyuan") else 64)  # their real widths
        own = {
            "wan": {"ffn_dim": 2240 * width // 384},
            "hunyuan": {"num_layers": layers // 2, "num_single_layers": layers // 2},
            "ltx": {"cross_attention_dim": width},
        }
        small = {"num_layers": layers, "num_attention_heads": heads}
        return {} if self.size.startswith("1.3b") else small | own.get(self.family, {})

    def flops(self, folder: Path, contender: str) -> float:
        """Of one step: the published model's, less what that contender skips."""
        stored = json.loads((folder / "trial.json").read_text())["config"]
        config = mm.load_config(stored, SKIPPING.get(contender, []))
        if self.case == "denoise":
            return Flops(config.spec)(config.data.shapes[0]) * 2 * self.steps
        passes = 2 if config.lora else 3
        return Flops(config.spec, config.train.token_routing)(config.data.shapes[0]) * passes

    def write(self, folder: Path, overrides: list[str]) -> None:
        sources = [
            FAMILIES[self.family],
            {"predictor": self.architecture()},
            *AS_DIFFUSERS.get(self.family, ()),
            *CASES[self.case],
            *overrides,
        ]
        spec = mm.load_config(sources).spec
        (t, h, w), side = SIZES[self.size], spec.ae.spatial_factor * spec.predictor.patch[1]
        shape = (1 + (t - 1) * spec.ae.temporal_factor, h * side, w * side)
        torch.manual_seed(0)
        kind = spec.predictor.published_as[0]
        if not (folder / "model").exists():
            with device.current().torch_device:
                model = getattr(diffusers, kind).from_config(spec.predictor.to_published())
            model.save_pretrained(folder / "model")
        local = {
            "predictor.from_pretrained": f"{folder}/model",
            "diffusion.from_pretrained": None,
            "data": dict(zip(("frames", "height", "width"), shape, strict=True)),
            "train.global_batch_size": 1,
        }
        config = mm.load_config(sources, local)
        spec, here = config.spec, device.current()
        rows, generator = spec.text_encoders[0].max_length, torch.Generator().manual_seed(1)
        caption = (
            rows if self.family == "cogvideox" else CAPTION_TOKENS
        )  # its padding is not masked
        sizes = {"text": (caption, 4096), "negative": (CAPTION_TOKENS, 4096), "pooled": (1, 768)}
        sizes["clean"] = (spec.ae.latent_channels, *spec.ae.latent_shape(shape))
        tensors = {name: torch.randn(size, generator=generator) for name, size in sizes.items()}
        noised = spec.diffusion.noise(
            here.upload(tensors["clean"]), torch.Generator().manual_seed(0)
        )
        tensors |= {
            "noisy": noised.latents[None],
            "target": noised.target[None],
            "timestep": torch.tensor([float(noised.timestep)]),
            "levels": spec.diffusion.start_sampling(self.steps, 1, generator).timesteps / 1000,
        }
        save_file(tensors, folder / "inputs.safetensors")
        settings = self._asdict() | {
            "config": config.model_dump(mode="json"),
            "device": here.type,
            "precision": here.with_defaults(config.train).precision,
            "kind": kind,
            "lora": bool(config.lora),
            "shape": shape,
            "query": spec.attention_shape(shape, 1),
            "text_rows": rows,
            "lora_targets": targets(spec.predictor.build(), None),
            "original_names": spec.predictor.file_spec.original_names,
            "steps": self.steps,
            "guidance": GUIDANCE,
            "lr": LR,
        }
        (folder / "trial.json").write_text(json.dumps(settings))
