"""Tiny random pipelines of the models with conditions or sound. Each module has its `MODELS`."""

import json
import pkgutil
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np
from PIL import Image

from mm.cli import main
from mm.media.audio import Sound
from mm.media.writing import write_video
from tests.support import pipelines

FILE_KINDS = ("control", "mask", "reference")
# Each shares its code with another model here, so CI leaves it out of the costliest tests.
SECOND_VERSIONS = ("hunyuan15_t2v", "ltx2.3")

# One version of each family that is written over diffusers' modules.
OVER_DIFFUSERS = ("hunyuan15_i2v", "minimax_h3", "ltx2", "vace")
# The saved models have too few blocks for four stages or a route, so these start from scratch.
DEEPER = ("predictor.from_pretrained=null", "predictor.num_layers=4")


class Model(NamedTuple):
    save: Callable  # writes the pipeline into a folder
    conditions: dict  # the chances that it trains with. File kinds that are left out are unused
    shape: tuple = (9, 32, 48)
    fps: int = 8
    flags: tuple = ()  # those of `given` that it samples with
    sound: bool = False
    over_diffusers: bool = True
    more: tuple = ()  # overrides for training

    def job(self, folder, manifest):
        sizes = zip(("frames", "height", "width", "fps"), (*self.shape, self.fps), strict=True)
        chances = dict.fromkeys(FILE_KINDS, 0) | self.conditions
        return [
            *pipelines.SMALL_JOB,
            *(f"from_pretrained={folder}", f"data.path={manifest}", "data.workers=0"),
            *(f"data.{key}={value}" for key, value in sizes),
            *(f"conditions.{kind}={chance}" for kind, chance in chances.items()),
            *("train.steps=3", "train.eps=1e-6", *self.more),
        ]

    def sample(self, model, folder, output):
        """A command. `folder` gets the files that it is given."""
        files = given(folder, self.shape)
        sizes = zip(("--frames", "--height", "--width"), self.shape, strict=True)
        words = ["sample", model, "--prompt", "a cat", "--steps", 3, "--fps", self.fps]
        words += [word for pair in sizes for word in pair]
        words += [word for flag in self.flags for word in (flag, files[flag])]
        return [*map(str, words), "--output", str(output)]


@cache
def every():
    modules = (import_module(f"{__name__}.{one.name}") for one in pkgutil.iter_modules(__path__))
    return {name: model for module in modules for name, model in module.MODELS.items()}


def pixels(seed, frames, height, width):
    """Drifting random blocks, as bytes."""
    blocks = np.random.default_rng(seed).integers(0, 256, (height // 8, width // 8, 3), np.uint8)
    picture = blocks.repeat(8, 0).repeat(8, 1)
    return np.stack([np.roll(picture, 2 * frame, 1) for frame in range(frames)])


def moving_mask(frames, height, width):
    mask = np.zeros((frames, height, width, 3), np.uint8)
    for frame in range(frames):
        mask[frame, height // 2 :, width // 2 + frame % 3 :] = 255
    return mask


def given(folder, shape):
    """A file for each of `mm sample`'s flags, stored without loss."""
    folder.mkdir(parents=True, exist_ok=True)
    frames, *size = shape
    arrays = {"--video": pixels(1, *shape), "--control": pixels(2, *shape)}
    arrays |= {"--mask": moving_mask(*shape), "--extend": pixels(3, frames + 2, *size)}
    pictures = {"--image": pixels(4, 1, *size), "--last-image": pixels(5, 1, *size)}
    pictures["--reference"] = pixels(6, 1, 40, 24)
    for flag, array in arrays.items():
        np.save(folder / f"{flag[2:]}.npy", array / np.float32(255))
    for flag, (picture,) in pictures.items():
        Image.fromarray(picture).save(folder / f"{flag[2:]}.png")
    kinds = dict.fromkeys(arrays, "npy") | dict.fromkeys(pictures, "png")
    return {flag: folder / f"{flag[2:]}.{suffix}" for flag, suffix in kinds.items()}


def write_dataset(folder):
    """Two seconds each. Some rows lack sound or a file, and the last is a still."""
    rows, shape = [], (48, 48, 72)
    for index in range(5):
        tones = np.sin(np.arange(32_000) * np.array([[0.05], [0.11]]) * (index + 1)) / 2
        sound = Sound(tones.astype(np.float32), 16_000) if index % 3 else None
        write_video(folder / f"{index}.mp4", pixels(index, *shape), 24, sound=sound)
        rows.append({"video": f"{index}.mp4", "caption": f"clip {index}" + " drifts" * index})
        if index != 1:
            write_video(folder / f"control{index}.mp4", 255 - pixels(index, *shape), 24)
            rows[-1]["control_path"] = f"control{index}.mp4"
        rows[-1] |= {"mask_path": "mask.mp4"} if index % 2 else {"reference_path": "still.png"}
    write_video(folder / "mask.mp4", moving_mask(*shape), 24)
    Image.fromarray(pixels(9, 1, *shape[1:])[0]).save(folder / "still.png")
    rows.append({"video": "still.png", "caption": "a still"})
    (folder / "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "data.jsonl"


def run(*words):
    assert main([*map(str, words), "train.device=cpu"]) == 0
