"""A tiny job of every family and recipe, to run on one device and compare with the host."""

import json
from functools import cached_property

from PIL import Image

from mm.common.progress import silent
from mm.device import current
from mm.distributed.layout import Layout
from mm.distributed.mesh import Mesh
from mm.distributed.world import World
from mm.job import Job
from tests.support import (
    comfy_formats,
    families,
    loss_masks,
    ltx2_files,
    media,
    minimax_h3_files,
    models,
    pipelines,
    recipes,
    references,
    single_files,
    turbo,
)
from tests.support.models.ltx2 import save_upscaler
from tests.support.models.minimax_h3 import with_wide_adaln
from tests.support.pipelines import DMD2, DPO

CASES = {str(case): case for case in families.CASES}
CASES["ltx-0.9.5"] = families.Case("ltx-0.9.5", "t2v")
MODELS = [*CASES, "sd", "two-stage"]
OTHERS = ["lora", "online", "parked", "offloaded", "streamed", "distill", "vae", "own"]
OTHERS += ["dmd2", "dpo", "less-work", "turbo", "packed", "references", "pruned", "files-i2v"]
OTHERS += ["lokr", "dora"]
OTHERS += ["projected", "ltx2-files", "stages", "sources", "loss-mask", "assisted"]
OTHERS += ["preserve", "motion"]
# A student's loss comes from guidance. A tiny model barely heeds its text, which would leave that
# loss as small as bf16's rounding.
LOUD_TEXT = "text_encoder.scale=8"
# Every way to do less work, for the families that are written over diffusers' modules.
LESS_WORK = [
    *("predictor.sparsity=0.6", "predictor.sparse_tile=[1,2,2]", "train.token_routing=0.4"),
    *("train.feed_forward_chunks=2", *models.DEEPER),
]


class Jobs:
    def __init__(self, saved, clips, held_out, root):
        self.saved, self.clips, self.held_out, self.root = saved, clips, held_out, root
        Image.fromarray(media.scene(1, 32, 32)).save(root / "first.png")
        self.pairs = media.write_pairs(root / "pairs.csv", clips)

    @cached_property
    def _packed_files(self):
        """Overrides for Wan's parts as files that mix ComfyUI's formats by layer."""
        return comfy_formats.every_part(self.saved("wan"), self.root)[0]

    @cached_property
    def _references(self):
        return references.write_dataset(self.root / "references")

    @cached_property
    def _masked(self):
        return loss_masks.write_dataset(self.root / "masked")

    @cached_property
    def _stills(self):
        (folder := self.root / "stills").mkdir(exist_ok=True)
        media.write_stills(folder, 4)
        return folder

    @cached_property
    def _pruned_file(self):
        return minimax_h3_files.pruned_int8(self.saved("minimax_h3"), self.root)

    @cached_property
    def _wide_adaln(self):
        return with_wide_adaln(self.saved("minimax_h3"), self.root / "wide-adaln")

    @cached_property
    def _image_to_video_files(self):
        """Overrides for the parts of Wan I2V as files, with its image encoder."""
        return single_files.parts("wan-i2v", self.saved("wan-i2v"), self.root / "files")

    @cached_property
    def _ltx2_files(self):
        return ltx2_files.packed(self.saved("ltx2.3"), self.root / "ltx2")

    @cached_property
    def _upscaler(self):
        return save_upscaler(self.root / "upscaler.safetensors")

    def settings(self, name):
        small = [*pipelines.SMALL_JOB, f"data.path={self.clips}", "data.workers=0", "train.steps=2"]
        small += ["train.micro_batch_size=2", "checkpoint.every=1"]
        watched = [f"validation.path={self.held_out}", "validation.max_clips=1"]
        watched += ["validation.draws=1", "ema.decay=0.5"]
        watched += ["preview.batch=1", "preview.steps=1", "preview.ema=true"]
        if name in CASES:
            return [*small, *CASES[name].settings(self.saved(CASES[name].model))]
        if name == "sd":
            return [*small, f"from_pretrained={self.saved('sd')}", "data.frames=1"]
        if name == "vae":
            return [*small, *watched, *pipelines.VAE_JOB, *pipelines.TINY_VAE, "vae.gan_start=2"]
        if name == "own":
            return recipes.job(self.root)
        if name == "references":
            job = references.MODEL.job(self.saved("minimax_h3"), self._references)
            return [*job, "lora.rank=2", "train.steps=2", "preview.prompts=a", "preview.steps=1"]
        if name == "pruned":
            job = models.every()["minimax_h3"].job(self.saved("minimax_h3"), self.clips)
            job.append(f"predictor.from_pretrained={self._pruned_file}")
            job += ["data.frames=5", "data.fps=8", "train.steps=2", "train.stream_blocks=1"]
            return [*job, "lora.rank=2", "preview.prompts=a", "preview.steps=1"]
        if name == "projected":
            job = models.every()["minimax_h3"].job(self._wide_adaln, self.clips)
            job += ["data.frames=5", "data.fps=8", "train.steps=2", "train.stream_blocks=1"]
            return [*job, "lora.rank=2", "preview.prompts=a", "preview.steps=1"]
        if name == "ltx2-files":
            job = models.every()["ltx2.3"].job(self.saved("ltx2.3"), self.clips)
            job += [*self._ltx2_files, "text_encoder.max_length=16", "data.frames=5"]
            return [*job, "train.steps=2", "lora.rank=2", "preview.prompts=a", "preview.steps=1"]
        if name == "loss-mask":
            masked = [f"data.path={self._masked}", f"validation.path={self._masked}"]
            return [*self.settings("wan-t2v"), *watched, *masked, "data.on_overlap=keep"]
        if name == "preserve":
            held = ["lora.rank=2", "data.trigger=zxq", "preserve.weight=100", "preserve.every=1"]
            lean = ["predictor.quantize=int8", "train.stream_blocks=2", "train.recompute=full"]
            return [*self.settings("loss-mask"), *held, *lean]
        if name == "motion":
            held = ["lora.rank=2", "data.trigger=zxq", "preserve.weight=1", "preserve.clips=2"]
            held += [f"data.path={self._stills}", "diffusion.sample_steps=2", "preserve.every=1"]
            lean = ["predictor.quantize=int8", "train.stream_blocks=2", "train.recompute=full"]
            return [*self.settings("wan-t2v"), *held, *lean]
        if name == "files-i2v":
            return [*self.settings("wan-i2v"), *self._image_to_video_files]
        if name == "two-stage":
            job = models.every()["ltx2.3"].job(self.saved("ltx2.3"), self.clips)
            job += ["data.frames=5", "train.steps=2", "text_encoder.max_length=16", "lora.rank=2"]
            job += ["preview.prompts=a", "preview.batch=0", "conditions.first_frame=1"]
            job += ["diffusion.sample_sigmas=[1,0.7,0]", "diffusion.sampler=euler_ancestral"]
            job += ["sampling.refine_sampler=res_multistep"]
            return [*job, f"sampling.upscaler={self._upscaler}"]
        if name in ("lokr", "dora"):
            lean = ["predictor.quantize=int8", "train.stream_blocks=1", "train.recompute=selective"]
            return [*self.settings("wan-t2v"), *watched, *lean, f"lora.type={name}"]
        if name == "packed":
            lean = ["train.stream_blocks=1", "train.recompute=selective"]
            return [*self.settings("lora"), *self._packed_files, *lean]
        if name == "assisted":
            path = turbo.write(self.saved("wan"), self.root / "assistant.safetensors")
            lean = ["predictor.quantize=int8", "train.stream_blocks=2", "train.recompute=full"]
            options = [f"lora.training_adapters={path}:-0.5", "lora.blocks=1", "lora.dropout=0.3"]
            return [*self.settings("lora"), *lean, *options]
        if name == "turbo":
            path = turbo.write(self.saved("wan"), self.root / "turbo.safetensors", text=True)
            lean = ["predictor.quantize=int8", "train.stream_blocks=1"]
            return [*self.settings("lora"), *lean, f"sampling.loras={path}:0.5"]
        more = {
            "lora": [
                *("lora.rank=2", "preview.prompts=a", "encode_once=true"),
                *("preview.steps=4", "preview.step_cache=0.99"),
            ],
            "online": ["data.crop=random", "data.window=random", "train.steps=4"],
            "stages": ["data.stages=[{until: 1, frames: 1, scale: 0.5}]"],
            "sources": [
                f"data.path=[{self.clips}, {self.clips}]",
                *("data.path.0.repeats=2", "data.path.0.loss_weight=0.5", "data.path.1.frames=1"),
                *("data.path.1.height=64", "data.path.1.width=64", "train.global_batch_size=10"),
            ],
            "parked": ["encoder_offload_interval=2"],
            "offloaded": ["train.offload_activations=true", "train.recompute=full"],
            "streamed": [
                *("lora.rank=2", "predictor.quantize=fp8", "train.stream_blocks=2"),
                *("train.feed_forward_chunks=2", "train.optimizer=adamw8bit"),
            ],
            "less-work": [
                *(
                    "predictor.sparsity=0.5",
                    "predictor.sparse_tile=[1,2,2]",
                    "train.optimizer=muon",
                ),
                *("train.token_routing=0.4", "train.pack_tokens=64", "predictor.num_layers=3"),
                *("predictor.from_pretrained=null", "data.buckets=[[5,48,48],[9,32,48]]"),
            ],
            "distill": ["recipe=distill", "distill.steps=2", "distill.teacher_steps=2", LOUD_TEXT],
            "dmd2": [
                *DMD2,
                LOUD_TEXT,
                "lora.rank=2",
                "train.stream_blocks=2",
                "train.recompute=full",
            ],
            "dpo": [
                *DPO,
                f"data.path={self.pairs}",
                f"validation.path={self.pairs}",
                "data.on_overlap=keep",
            ],
        }
        model = {"parked": "wan-i2v", "streamed": "a14b-t2v"}.get(name, "wan-t2v")
        return [*self.settings(model), *watched, *more[name]]

    def train(self, name, place, *more):
        return [
            "train",
            *self.settings(name),
            *more,
            f"train.output_dir={self.root / place / name}",
        ]

    def sample(self, name, place, *more):
        """From the run that trained in `card`."""
        words = ["sample", self.root / "card" / name, "--prompt", "a cat", "--steps", 2]
        words += ["--frames", 1 if name == "sd" else 5, "--height", 32, "--width", 32]
        words += ["--image", self.root / "first.png"] * name.endswith("i2v")
        return [*map(str, (*words, *more, "--output", self.root / place / f"{name}.npy"))]

    def evaluate_as_used(self, features, output):
        """The LoRA that trained in `card`, merged with a turbo adapter into every format."""
        fast = turbo.write(self.saved("wan"), self.root / "fast.safetensors")
        config = {"sampling.loras": [str(fast)], "train.stream_blocks": 1}
        config |= dict(override.split("=", 1) for override in self._packed_files[:1])
        (self.root / "used.json").write_text(json.dumps(config))
        words = ["eval", self.root / "card/lora", "--config", self.root / "used.json", "--steps", 1]
        words += ["--samples", 1, "--max-prompts", 1, "--train-clips", 0, "--features", features]
        return [*map(str, (*words, "--output", output))]


def alone(config, recompute=()):
    """The job of one process, for building a network without the trainer."""
    config = config.for_device(current())
    return Job(config, World(), Mesh(Layout(), 60), silent, {}, 0, recompute)
