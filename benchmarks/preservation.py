"""Trains LoRAs on stills alone, with `preserve` and without, and measures what they learn and lose.

    python benchmarks/preservation.py demo runs/demo runs/preservation
    python benchmarks/preservation.py footage runs/tiny-footage-benchmark runs/preservation

The first takes the folder of `mm demo`, and the second that of tiny_footage.py. Every figure comes
from the samples' pixels, and each seed's samples go to a PNG file in the output folder.

- Subject: how far the samples with the trigger have gone from the base's look to the stills'.
- Motion: of those same samples, over that of the base's samples with the class word.
- Drift: the root mean square difference from the base's samples of its own captions.
"""

import argparse
import json
import logging
import tempfile
import time
from abc import ABC, abstractmethod
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tiny_footage
from PIL import Image

import mm
from mm.demo import balls
from mm.media.sheets import grid

TRIGGER = "zxq"
ARMS = {
    "plain": ["preserve.weight=0"],
    "preserved": ["preserve.weight=1"],
    "captions-alone": ["preserve.weight=1", "preserve.clips=0"],
    "clips-alone": ["preserve.weight=1"],
    "no-class-word": ["preserve.weight=1", "preserve.class_word=null"],
}
TRAINING = [
    *("lora.rank=16", "train.steps=600", "train.lr=2e-3", "train.global_batch_size=4"),
    *("train.schedule=cosine", "train.decay_steps=600"),
    *("train.micro_batch_size=4", "train.compile=false", "train.recompute=none", "data.frames=1"),
    *("encode_once=true", "data.workers=0", "checkpoint.every=0", "logging.tensorboard=false"),
    *("train.device=cpu", f"data.trigger={TRIGGER}"),
]


class Task(ABC):
    """A base, and a subject that it has not seen. Videos are [T, H, W, 3] in 0..1."""

    base: Path
    frames: int
    class_word: str
    prompts: list[str]  # with the trigger
    others: list[str]  # the base's own captions

    @abstractmethod
    def stills(self) -> list[tuple[np.ndarray, str]]:
        """Pictures of the subject, with their captions."""

    @abstractmethod
    def likeness(self, video: np.ndarray) -> float:
        """0 for the class's look, and 1 for the subject's."""

    @abstractmethod
    def motion(self, video: np.ndarray, prompt: str) -> float:
        """It is near 0 for a frozen video, for noise and for flicker."""


class MagentaBall(Task):
    """The stills' captions name a direction, as those of frames from a video would."""

    colour = np.array([0.9, 0.15, 0.9])

    def __init__(self, folder: Path) -> None:
        self.base = folder
        self.frames = 6
        self.class_word = "red"
        self.prompts = [balls.caption(TRIGGER, direction) for direction in balls.DIRECTIONS] * 3
        self.others = [balls.caption(*case) for case in balls.CASES]

    def stills(self) -> list[tuple[np.ndarray, str]]:
        places = np.random.default_rng(0).uniform(0.22, 0.78, (24, 2))
        with patch.dict(balls.COLOURS, magenta=self.colour):
            pictures = balls.draw_along("magenta", places, 64, 64)
        return list(zip(pictures, self.prompts * 2, strict=True))

    def likeness(self, video: np.ndarray) -> float:
        """From the colour of each frame's lit pixels. A dark frame counts as 0."""
        whole_way = np.linalg.norm(self.colour - balls.COLOURS["red"])
        shares = np.zeros(len(video))
        for index, frame in enumerate(video):
            if len(lit := frame[frame.max(-1) > 0.45]):
                shares[index] = 1 - np.linalg.norm(lit.mean(0) - self.colour) / whole_way
        return float(shares.clip(0).mean())

    def motion(self, video: np.ndarray, prompt: str) -> float:
        """How far the ball goes the way that it is told to, if every frame shows a ball's area."""
        lit = video.max(-1) > 0.45
        areas = lit.mean((1, 2))  # A ball has 0.09.
        if areas.min() < 0.04 or areas.max() > 0.16:
            return 0.0
        first, last = (np.argwhere(frame).mean(0) / frame.shape for frame in (lit[0], lit[-1]))
        return float(np.dot(last - first, balls.DIRECTIONS[prompt.split()[-1]]))


class BlueFox(Task):
    """The frames of the fox's video, with red and blue swapped. That leaves their mean the same."""

    def __init__(self, folder: Path) -> None:
        self.base = folder / "run"
        self.frames = 4
        self.class_word = "fox"
        self.prompts = [f"a {TRIGGER} runs through the snow"] * 4
        self.others = list(tiny_footage.CAPTIONS.values())
        video = next(folder.glob("footage/text_to_video_wan-1.web*"))
        self.windows = tiny_footage.windows_of(video, (self.frames, 96, 96, 3), fps=4)

    def stills(self) -> list[tuple[np.ndarray, str]]:
        return [(frame[..., ::-1], self.prompts[0]) for frame in np.concatenate(self.windows)]

    def likeness(self, video: np.ndarray) -> float:
        """From the difference of red and blue at each place, over all frames."""
        seen, fox = (
            coarse(frames[..., 0] - frames[..., 2]).mean(0)
            for frames in (video, np.concatenate(self.windows))
        )
        return (1 - slope(seen, fox)) / 2

    def motion(self, video: np.ndarray, prompt: str) -> float:
        """How much of a real second's changes in brightness it has, at the same places."""
        seen, *real = (np.diff(coarse(clip.mean(-1)), axis=0) for clip in (video, *self.windows))
        return max(slope(seen, changes) for changes in real)


def coarse(frames: np.ndarray) -> np.ndarray:
    """[T, H, W] as the means of 4 x 4 pixels."""
    count, height, width = frames.shape
    return frames.reshape(count, height // 4, 4, width // 4, 4).mean((2, 4))


def slope(values: np.ndarray, reference: np.ndarray) -> float:
    """Of least squares. What is unrelated to the reference adds nothing."""
    return float((values * reference).sum() / np.square(reference).sum())


def mean_motion(task: Task, videos: np.ndarray) -> float:
    return float(np.mean(list(map(task.motion, videos, task.prompts))))


def sample(task: Task, model: Path, prompts: list[str]) -> np.ndarray:
    """Prompt i has the seed i, for every model."""
    videos = mm.load(model, "train.device=cpu").generate_each(prompts, frames=task.frames)
    return np.stack(list(videos))


def check_measure(task: Task, videos: np.ndarray) -> None:
    """Print what the measure of motion gives for the base's samples once they are frozen."""
    random = np.random.default_rng(0)
    frozen = videos[:, :1].repeat(videos.shape[1], axis=1)
    spoilt = {
        "frozen": frozen,
        "frozen with noise": frozen + random.normal(0, 0.1, videos.shape),
        "frozen with flicker": frozen + random.normal(0, 0.1, (*videos.shape[:2], 1, 1, 1)),
    }
    for name, clips in spoilt.items():
        share = mean_motion(task, clips.clip(0, 1)) / mean_motion(task, videos)
        print(f"The base's samples, {name}: {share:.0%} of their motion.")


def write_stills(task: Task, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for index, (picture, caption) in enumerate(task.stills()):
        if not (path := folder / f"{index:02d}.png").exists():
            path.with_suffix(".txt").write_text(caption.replace(TRIGGER, "[trigger]"), "utf-8")
            Image.fromarray((picture * 255).round().astype(np.uint8)).save(path)


def write_sheet(rows: dict[str, np.ndarray], prompts: int, path: Path) -> None:
    """Each model's first two samples with the trigger, and two without."""
    shown = [0, 1, prompts + 1, -2]
    strips = [np.hstack(list(videos[index]))[None] for videos in rows.values() for index in shown]
    labels = [name for name in rows for _ in shown]
    Image.fromarray(grid(strips, labels, len(shown), strips[0].shape[1:3])[0]).save(path)


def run_arm(task: Task, arm: str, kept: Path, settings: list[str]) -> tuple[np.ndarray, float]:
    """Its samples, and the CPU seconds of its training. A second command finds both in `kept`."""
    if not kept.exists():
        class_word = [] if arm == "plain" else [f"preserve.class_word={task.class_word}"]
        without_captions = patch("mm.recipes.sora.holds_samples", return_value=False)
        with tempfile.TemporaryDirectory() as scratch:
            began = time.process_time()
            with without_captions if arm == "clips-alone" else nullcontext():
                run = mm.train(
                    TRAINING, class_word, ARMS[arm], settings, f"train.output_dir={scratch}"
                )
            seconds = time.process_time() - began
            np.savez(kept, videos=sample(task, run, task.prompts + task.others), seconds=seconds)
    with np.load(kept) as file:
        return file["videos"], float(file["seconds"])


def main() -> None:
    tasks = {"demo": MagentaBall, "footage": BlueFox}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=tasks)
    parser.add_argument("base", type=Path)
    parser.add_argument("output", type=Path)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--arms", choices=ARMS, nargs="+", default=["plain", "preserved"])
    arguments = parser.parse_args()
    logging.getLogger("mm").setLevel(logging.ERROR)
    task = tasks[arguments.task](arguments.base)
    root = arguments.output / arguments.task
    write_stills(task, root / "stills")
    settings = [f"from_pretrained={task.base}", f"data.path={root}/stills", *arguments.overrides]
    settings.append(f"data.cache_dir={root}/features")

    # This fills the feature store and imports everything, so that no arm's time has that.
    with tempfile.TemporaryDirectory() as scratch:
        warm_up = ["train.steps=2", f"preserve.class_word={task.class_word}"]
        mm.train(TRAINING, settings, warm_up, f"train.output_dir={scratch}")

    count = len(task.prompts)
    if not (kept := root / "base.npy").exists():
        prompts = [prompt.replace(TRIGGER, task.class_word) for prompt in task.prompts]
        np.save(kept, sample(task, task.base, prompts + task.others))
    base = np.load(kept)
    check_measure(task, base[:count])
    print(
        f"Their likeness to the subject is {np.mean(list(map(task.likeness, base[:count]))):.2f}."
    )

    for seed in arguments.seeds:
        rows = {"base": base}
        for arm in arguments.arms:
            own = [*settings, f"train.seed={seed}"]
            videos, seconds = run_arm(task, arm, root / f"{arm}-{seed}.npz", own)
            rows[arm] = videos
            figures = {
                "subject": np.mean(list(map(task.likeness, videos[:count]))),
                "motion": mean_motion(task, videos[:count]) / mean_motion(task, base[:count]),
                "drift": np.sqrt(np.square(videos - base)[count:].mean((1, 2, 3, 4))).mean(),
                "cpu_seconds": seconds,
            }
            rounded = {name: round(float(value), 3) for name, value in figures.items()}
            print(json.dumps({"arm": arm, "seed": seed, **rounded}), flush=True)
        write_sheet(rows, count, root / f"seed-{seed}.png")


if __name__ == "__main__":
    main()
