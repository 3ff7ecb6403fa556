"""Clips with loss masks of every form, beside one that has none."""

import json

from PIL import Image

from mm.media.writing import write_video
from tests.support import models

SHAPE = (16, 48, 72)  # two seconds at 8 fps


def write_frames(folder, frames):
    folder.mkdir(parents=True)
    for number, frame in enumerate(frames):
        Image.fromarray(frame).save(folder / f"{number}.png")


def write_manifest(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def write_dataset(folder, first_seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    moving = models.moving_mask(*SHAPE)
    write_video(folder / "mask.mp4", moving, 8)
    write_frames(folder / "frames", moving[:, ::-1] // 2)
    Image.fromarray(255 - moving[0]).save(folder / "mask.png")
    rows = []
    for index, mask in enumerate(["mask.mp4", "", "frames", "mask.png"]):
        write_video(folder / f"{index}.mp4", models.pixels(first_seed + index, *SHAPE), 8)
        rows.append({"video": f"{index}.mp4", "caption": f"clip {index}", "loss_mask_path": mask})
    return write_manifest(folder / "data.jsonl", rows)
