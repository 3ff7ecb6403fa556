"""The models and inputs that every contender of step.py and counts.py starts from."""

import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
import torch.nn.functional as F
from accelerate import init_empty_weights
from safetensors.torch import save_file
from torch import Tensor

import mm
from mm import device
from mm.config.values import Shape
from mm.families.flops import Flops
from mm.families.spec import ModelSpec
from mm.loading.config import Config
from mm.nn.features import AUDIO, Features, Latents
from mm.nn.lora import targets
from mm.recipes.noising import add_noise


class Size(NamedTuple):
    """What is None is the preset's."""

    width: int | None
    blocks: int | None
    grid: Shape | None  # the video's tokens


CASES = {
    "full": ["train.recompute=none"],
    "recompute": ["train.recompute=selective"],
    "lora": ["train.recompute=selective", "lora.rank=16"],
    "lora-lean": ["train.recompute=full", "lora.rank=16"],
    "denoise": ["diffusion.sampler=euler"],
}
SIZES = {
    "tiny": Size(128, 2, (2, 2, 2)),
    "1280": Size(384, 4, (5, 16, 16)),
    "4608": Size(384, 4, (8, 24, 24)),
    "13312": Size(384, 4, (13, 32, 32)),
    "32760": Size(384, 4, (21, 30, 52)),
    "512-1280": Size(512, 4, (5, 16, 16)),
    "wide-1280": Size(None, 2, (5, 16, 16)),
    "wide-7168": Size(None, 2, (7, 32, 32)),
    "wide-13312": Size(None, 2, (13, 32, 32)),
    "wide-32760": Size(None, 2, (21, 30, 52)),
    "1.3b": Size(None, None, (21, 30, 52)),
    "1.3b-1280": Size(None, None, (5, 16, 16)),
    "real": Size(None, None, None),
    "real-6160": Size(None, None, (7, 22, 40)),  # LTX-2's 49 x 704 x 1280
}
FAMILIES = {
    "wan": ["wan2.1-t2v-1.3b"],
    "cogvideox": ["cogvideox-5b"],
    "hunyuan": ["hunyuan-video"],
    "ltx": ["ltx-video"],
    "ltx2": ["ltx-2.3", "conditions.first_frame=1"],
    "h3": ["minimax-h3"],
    "hunyuan15": ["hunyuan-video-1.5"],
    "vace": ["wan2.1-vace-1.3b"],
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
_QUOTE_TOKENS = 8  # of HunyuanVideo 1.5's second text encoder
# These have no padding on either side, so their FLOPs must not count the longest caption.
_UNPADDED = {
    "h3": [f"text_encoder.max_length={CAPTION_TOKENS}"],
    "hunyuan15": [
        f"text_encoder.0.max_length={CAPTION_TOKENS}",
        f"text_encoder.1.max_length={_QUOTE_TOKENS}",
    ],
}
_H3_GRIDS = {(5, 16, 16): (2, 20, 32)}  # Its autoencoder makes 2, 7, 12... latent frames.
_POOL = 1_000_003  # The weights repeat this many random numbers. It is a prime.


class Trial(NamedTuple):
    family: str
    size: str
    case: str

    @property
    def steps(self) -> int:
        """Of denoising. So few understate what is computed once a prompt."""
        return 2 if self.size in ("tiny", "1.3b") else 4

    def architecture(self, blocks: int | None = None) -> dict[str, Any]:
        """The predictor's settings. `blocks` replaces the size's own number."""
        width = SIZES[self.size].width
        blocks = blocks or SIZES[self.size].blocks
        return (self._of_width(width) if width else {}) | (self._of_depth(blocks) if blocks else {})

    def _of_width(self, width: int) -> dict[str, Any]:
        """The heads keep their real width, and the other sizes their proportions."""
        heads = width // (64 if self.family in ("cogvideox", "ltx") else 128)
        by_family = {
            "wan": {"ffn_dim": 2240 * width // 384},
            "vace": {"ffn_dim": 2240 * width // 384},
            "ltx": {"cross_attention_dim": width},
            "ltx2": {
                "cross_attention_dim": width,
                "audio_num_attention_heads": heads,
                "audio_cross_attention_dim": width // 2,
            },
            "h3": {
                "hidden_size": width,
                "ffn_dim": width // 3 * 8,
                "time_embed_dim": width // 2,
                "settings": {"time_embed_hidden_dim": width},
            },
        }
        return {"num_attention_heads": heads} | by_family.get(self.family, {})

    def _of_depth(self, blocks: int) -> dict[str, Any]:
        by_family = {
            "hunyuan": {"num_layers": blocks // 2, "num_single_layers": blocks // 2},
            "h3": {"num_refiner_layers": min(2, blocks // 4)},
            "hunyuan15": {"num_refiner_layers": 1},
            "vace": {"vace_layers": list(range(0, blocks, 2))},
        }
        return {"num_layers": blocks} | by_family.get(self.family, {})

    def flops(self, folder: Path, contender: str) -> float:
        """Of one step: the published model's, less what that contender skips."""
        stored = json.loads((folder / "trial.json").read_text())["config"]
        config = mm.load_config(stored, SKIPPING.get(contender, []))
        if self.case == "denoise":
            return Flops(config.spec)(config.data.shapes[0]) * 2 * self.steps
        passes = 2 if config.lora else 3
        return Flops(config.spec, config.train.token_routing)(config.data.shapes[0]) * passes

    def write(
        self, folder: Path, overrides: list[str], blocks: int | None = None, hollow: bool = False
    ) -> None:
        """A `hollow` trial has no file of weights, and each contender draws its own."""
        sources = [
            *FAMILIES[self.family],
            {"predictor": self.architecture(blocks)},
            *AS_DIFFUSERS.get(self.family, ()),
            *_UNPADDED.get(self.family, ()),
            *CASES[self.case],
            *overrides,
        ]
        config, here = mm.load_config(sources), device.current()
        precision = here.with_defaults(config.train).precision or "fp32"
        shape = self._shape(config)
        folder.mkdir(exist_ok=True)
        if not (hollow or (folder / "model").exists()):
            _write_model(config.spec, folder / "model", device.DTYPES[precision])
        local = {
            "predictor.from_pretrained": None if hollow else f"{folder}/model",
            "diffusion.from_pretrained": None,
            "data": dict(zip(("frames", "height", "width"), shape, strict=True)),
            "train.global_batch_size": 1,
        }
        config = mm.load_config(sources, local)
        spec = config.spec
        save_file(self._inputs(config, shape), folder / "inputs.safetensors")
        settings = self._asdict() | {
            "config": config.model_dump(mode="json"),
            "published": spec.predictor.to_published(),
            "hollow": hollow,
            "device": here.type,
            "precision": precision,
            "kind": spec.predictor.published_as[0],
            "lora": config.lora and config.lora.sizes,
            "shape": shape,
            "fps": config.data.rate,
            "query": spec.attention_shape(shape, 1),
            "text_rows": spec.text_encoders[0].max_length,
            "stored": list(spec.stored_shapes(shape)),
            "recomputed_blocks": spec.predictor.dimensions.blocks - 1,
            "audio_weight": spec.diffusion.stream_weight(AUDIO),
            "lora_targets": targets(spec.predictor.build(), None),
            "original_names": getattr(spec.predictor.file_spec, "original_names", None),
            "steps": self.steps,
            "guidance": GUIDANCE,
            "lr": LR,
        }
        (folder / "trial.json").write_text(json.dumps(settings))

    def _shape(self, config: Config) -> Shape:
        """The clip's frames, height and width."""
        spec, grid = config.spec, SIZES[self.size].grid
        if grid is None:
            return config.data.shapes[0]
        t, h, w = _H3_GRIDS.get(grid, grid) if self.family == "h3" else grid
        side = spec.ae.spatial_factor * spec.predictor.patch[1]
        return spec.ae.fitting_frames(1 + (t - 1) * spec.ae.temporal_factor), h * side, w * side

    def _inputs(self, config: Config, shape: Shape) -> dict[str, Tensor]:
        """A sample as mm's encoders would give it, and for the peers the same with its noise."""
        spec, generator = config.spec, torch.Generator().manual_seed(1)
        first, *others = spec.text_widths
        # CogVideoX attends to its padding, and LTX-2 puts learned states in its place.
        padded = self.family in ("cogvideox", "ltx2")
        sizes = {
            "text": (spec.text_encoders[0].max_length if padded else CAPTION_TOKENS, first),
            "negative": (CAPTION_TOKENS, first),
            "clean": spec.latent_shape(shape),
            **spec.stored_shapes(shape),
        }
        if others:
            sizes["second_text"] = (_QUOTE_TOKENS if self.family == "hunyuan15" else 1, others[0])
        tensors = {name: torch.randn(size, generator=generator) for name, size in sizes.items()}
        if self.family == "h3":  # A last channel marks the rows that show a picture.
            tensors["text"] = F.pad(tensors["text"], (0, 1))
        sample = features(tensors, list(spec.stored_shapes(shape)))
        batch = add_noise([sample.each(device.current().upload)], config, spec, (0, 1))
        tensors |= {
            "noisy": batch.inputs.latents,
            "target": batch.target.values,
            "timestep": batch.inputs.timesteps,
        }
        if sound := batch.inputs.streams.get(AUDIO):
            tensors["noisy_audio"], tensors["audio_timestep"] = sound
            tensors["audio_target"] = batch.stream_values[AUDIO]
        if self.family == "wan":
            sampler = spec.diffusion.start_sampling(self.steps, 1, generator)
            tensors["levels"] = sampler.timesteps / 1000
        return {name: tensor.contiguous() for name, tensor in tensors.items()}


def features(tensors: dict[str, Tensor], stored: list[str]) -> Features:
    """A trial's sample. `stored` names its sound and its conditions."""
    latents = Latents({name: tensors[name] for name in stored}, mean=tensors["clean"])
    text = tuple(tensors[name] for name in ("text", "second_text") if name in tensors)
    return Features(latents, text, seed=0)


def _write_model(spec: ModelSpec, folder: Path, dtype: torch.dtype) -> None:
    """diffusers' model with random weights. Drawing each of them would take minutes."""
    with init_empty_weights(include_buffers=False):
        kind = getattr(diffusers, spec.predictor.published_as[0])
        model = kind.from_config(spec.predictor.to_published())
    pool = torch.rand(_POOL, generator=torch.Generator().manual_seed(0)) * 2 - 1
    weights = {}
    for index, (name, weight) in enumerate(model.named_parameters()):
        values = pool.roll(7919 * index)[: weight.numel()]
        if weight.ndim == 1 and name.endswith(".weight"):  # a norm's gain
            values = 1 + values / 10
        else:
            values = values / math.sqrt(weight[0].numel() if weight.ndim > 1 else len(weight))
        repeated = values.to(dtype).repeat(math.ceil(weight.numel() / _POOL))
        weights[name] = repeated.resize_(weight.shape)
    model.load_state_dict(weights, strict=False, assign=True)
    model.save_pretrained(folder)
