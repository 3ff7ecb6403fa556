"""The plug-in recipes of time_to_quality.py."""

import time
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from mm.common.memo import digest_of
from mm.encoders.vision import VisionModel
from mm.media.base import Framing
from mm.media.clips import read_frames
from mm.plugins import Features, NoisedBatch, SoraRecipe
from mm.recipes.base import StepResult

_DINO, _DINO_WIDTH = "facebook/dinov2-small", 384
_ALIGNMENT_WEIGHT = 0.5  # as in the paper


class Timed(SoraRecipe):
    """Logs each step's CPU time, which another program on the machine changes little."""

    def train_step(self, step: int, lr: float) -> StepResult:
        start = time.process_time()
        result = super().train_step(step, lr)
        seconds = time.process_time() - start
        return result._replace(metrics={**result.metrics, "cpu_seconds": seconds})


class Repa(Timed):
    """Aligns the first block's states with DINOv2's patches of the clean frames (arXiv 2410.06940).

    The patches are made once and stored, so their cost is not in a step's time. The held-out loss
    is that of denoising alone.
    """

    hidden_blocks = (0,)

    def setup(self) -> None:
        width = self.spec.predictor.width
        sizes = [(width, 2 * width), (2 * width, 2 * width), (2 * width, _DINO_WIDTH)]
        self.projector = self.add_module("projector", lambda: _perceptron(sizes))
        path = Path(self.config.data.cache_dir).with_name("dinov2.safetensors")
        if not path.exists():
            save_file(self._encode_patches(), path)
        self.patches = load_file(path)

    def add_noise(self, samples: list[Features]) -> NoisedBatch:
        batch = super().add_noise(samples)
        names = [_name(sample.video["mean"]) for sample in samples]
        if not all(name in self.patches for name in names):  # These are held out.
            return batch
        return batch._replace(extras={"patches": torch.stack([self.patches[n] for n in names])})

    def loss(self, prediction: Tensor, batch: NoisedBatch) -> Tensor:
        loss = super().loss(prediction, batch)
        if not torch.is_grad_enabled():
            return loss
        projected = self.projector(batch.hidden_states[0])
        similarity = F.cosine_similarity(projected, batch.extras["patches"], dim=-1).mean(1)
        return loss + _ALIGNMENT_WEIGHT * (1 - similarity) * batch.target.weight

    @torch.no_grad()
    def _encode_patches(self) -> dict[str, Tensor]:
        """[tokens, 384] for each clip. At 224 pixels, DINOv2 has the latents' 16 x 16 grid."""
        dino = VisionModel(_DINO, "recipe")
        dataset = self.feed.data.train
        patches = {}
        for clip in range(len(dataset)):
            framing = Framing(dataset.shape(clip)[0], 224, 224, self.config.data.rate)
            frames = torch.tensor(read_frames(dataset[clip].media, framing)).permute(0, 3, 1, 2)
            states = dino.model(dino.normalise(frames / 255)).last_hidden_state
            latents = self.feed.reader.store.read_video(clip)["mean"]
            patches[_name(latents)] = states[:, 1:].flatten(0, 1).contiguous()
        return patches


def _name(latents: Tensor) -> str:
    """A recipe is not told which clip a sample is, so its latents name it."""
    return digest_of(latents[:, 0, 0].tolist())


def _perceptron(sizes: list[tuple[int, int]]) -> nn.Module:
    layers = [layer for size in sizes for layer in (nn.Linear(*size), nn.SiLU())]
    return nn.Sequential(*layers[:-1])
