"""What is measured on one clip: a vision model's features, and changes of its pixels."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mm.common.errors import UserError, first_line
from mm.common.memo import digest_of
from mm.device import current
from mm.encoders.vision import VisionModel
from mm.evaluation.likeness import PIXELS, patch_colours

VERSION = 2  # raise it when the same clip starts to give other values
_FRAMES = 8  # that an image model sees, spread over the clip
_CELLS = 4  # along each side of a frame, in which motion is followed
_SMALL = 112  # DINOv2 takes any size, and a clip this small has nothing to show at a larger one
_THUMBNAIL = 16  # pixels along each side
_TOKENIZER_FILES = ("*.json", "*.txt", "*.model")


def _pictures(clip: np.ndarray, count: int, side: int) -> Tensor:
    """From [T, H, W, 3] bytes to [count, 3, side, side] in 0..1. Nothing is cropped away."""
    chosen = clip[np.linspace(0, len(clip) - 1, count).round().astype(int)]
    pictures = torch.from_numpy(chosen).permute(0, 3, 1, 2) / 255
    return current().upload(F.interpolate(pictures, (side, side), mode="bilinear", antialias=True))


class FeatureModel(VisionModel):
    """An image model, or a video model whose tokens are tubelets, as VideoMAE's are."""

    def __init__(self, name: str) -> None:
        super().__init__(name, "--features")
        self.model = getattr(self.model, "vision_model", self.model)
        self.identity = digest_of(VERSION, self.location.digest())
        if not self.model.main_input_name.startswith("pixel_values"):
            raise UserError(f"--features: {self.location} does not take pictures.")

    @torch.no_grad()
    def forward(self, clip: np.ndarray) -> dict[str, Tensor]:
        """`looks` and `movement` are vectors, and a still has only the first.

        `patches` is [T, rows, rows, D], with vectors of unit length, and `colours` has theirs.
        """
        whole, patches = self.to(current().torch_device)._frames(clip)
        cells = F.adaptive_avg_pool2d(patches.permute(0, 3, 1, 2), _CELLS).flatten(2).mT
        whole, cells = F.normalize(whole, dim=-1), F.normalize(cells, dim=-1)
        found = {"looks": whole.mean(0), "patches": F.normalize(patches, dim=-1)}
        found["colours"] = patch_colours(_pictures(clip, len(patches), PIXELS * patches.shape[1]))
        if len(whole) < 2 or len(clip) < 2:
            return found
        # The drift of each cell shows which way things go. The sizes of the changes show how
        # fast and how smoothly, wherever in the frame that is.
        time = torch.linspace(-1, 1, len(cells), device=cells.device)
        drift = (time[:, None, None] * cells).sum(0).flatten() / time.square().sum() / _CELLS
        changes = (cells.diff(n=order, dim=0) for order in range(1, min(3, len(cells))))
        sizes = [change.square().mean((0, 1)).sqrt() for change in changes]
        same = (whole[1:] * (whole[:1] + whole[:-1]) / 2).sum(1).mean()
        return found | {"movement": torch.cat([drift, *sizes]), "subject_consistency": same}

    def _frames(self, clip: np.ndarray) -> tuple[Tensor, Tensor]:
        """Each frame's features, [T, D], and those of its patches, [T, rows, rows, D]."""
        config, side = self.model.config, self.side
        if config.model_type.startswith("dinov2") and max(clip.shape[1:3]) <= _SMALL:
            side = _SMALL
        if tubelet := getattr(config, "tubelet_size", None):
            if not isinstance(tubelet, int):
                raise UserError(f"--features: the tokens of {config.model_type} are not known.")
            count = getattr(config, "num_frames", 2 * _FRAMES)
            states = self.model(self.normalise(_pictures(clip, count, side))[None])[0]
            states = states[0].unflatten(0, (count // tubelet, -1))
        else:
            states = self.model(self.normalise(_pictures(clip, min(len(clip), _FRAMES), side)))[0]
            states = states.flatten(2).mT if states.ndim == 4 else states  # a convolutional net's
        rows = math.isqrt(states.shape[1])
        patches = states[:, -rows * rows :]  # after any class token and registers
        whole = states[:, 0] if states.shape[1] > rows * rows else patches.mean(1)
        return whole, patches.unflatten(1, (rows, rows))


class TextModel(VisionModel):
    """A model of CLIP's kind, which puts pictures and texts in one space."""

    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer

        super().__init__(name, "--text-model")
        self.identity = digest_of(VERSION, self.location.digest())
        if not hasattr(self.model, "get_text_features"):
            raise UserError(f"--text-model: {self.location} reads no text. Name a CLIP or SigLIP.")
        try:
            folder = self.location.folder(_TOKENIZER_FILES)
            self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise UserError(f"--text-model: {self.location}: {first_line(error)}") from None

    @torch.no_grad()
    def forward(self, clip: np.ndarray, prompt: str) -> dict[str, Tensor]:
        self.to(current().torch_device)
        length = self.model.config.text_config.max_position_embeddings
        # SigLIP reads its last position, so it needs the padding.
        prompt = prompt[: 100 * length]  # the tokenizer reads all of it before it truncates
        words = self._tokenizer(prompt, padding="max_length", truncation=True, max_length=length)
        pictures = self.normalise(_pictures(clip, min(len(clip), _FRAMES), self.side))
        ids = current().upload(torch.tensor([words.input_ids]))
        both = self.model(input_ids=ids, pixel_values=pictures)
        return {"text_alignment": F.cosine_similarity(both.image_embeds, both.text_embeds).mean()}


def thumbnails(clip: np.ndarray) -> Tensor:
    """[T, 3, pixels]: a few frames, so small that only their layout and colours are left."""
    return _pictures(clip, min(len(clip), _FRAMES), _THUMBNAIL).flatten(2).half()


def pixel_changes(clip: np.ndarray) -> dict[str, Tensor]:
    """Over any three frames, a pixel's change is `motion` if it lasts and `flicker` if undone.

    Both are means in shares of the full range, for each frame.
    """
    if len(clip) < 3:
        return {}
    steps = (torch.from_numpy(np.ascontiguousarray(clip)) / 255).diff(dim=0)
    lasting = (steps[1:] + steps[:-1]).abs()
    undone = steps[1:].abs() + steps[:-1].abs() - lasting
    return {"motion": lasting.mean() / 2, "flicker": undone.mean() / 2}
