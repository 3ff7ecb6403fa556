"""The `data` section."""

import json
import math
from bisect import bisect_left
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    PrivateAttr,
    model_validator,
)

from mm.common.errors import UserError
from mm.common.text import system_encoding
from mm.config.datasets import (
    FOLDER_KEYS,
    SIZE_KEYS,
    Buckets,
    DataPath,
    DatasetConfig,
    DatasetOptions,
    Window,
    automatic_buckets,
)
from mm.config.keys import fixed, free, per_job, tunable
from mm.config.stages import StageConfig, Stages
from mm.config.values import (
    Fps,
    Frames,
    LocalPath,
    Number,
    Positive,
    Shape,
    Share,
    Side,
)


def _without_chance(window: Window | None) -> Window | None:
    return "start" if window == "random" else window


class DataConfig(DatasetOptions):
    """Sizes and `fps` that are left out take the family's values, as upper bounds for buckets."""

    path: DataPath | None = free(None, "A folder, a manifest, tar shards, or a list of these.")
    frames: Frames | None = fixed(None, "Frames in a clip.")
    height: Side | None = fixed(None, "A clip's height in pixels.")
    width: Side | None = fixed(None, "A clip's width in pixels.")
    fps: Fps | None = fixed(None, "The frame rate at which clips are read.")
    buckets: Buckets | None = fixed(
        None,
        "A list of `[frames, height, width]`. `null` is one size. Left out, they follow the data.",
    )
    round_sizes: bool = free(False, "Round each dataset's own sizes to ones that the model takes.")
    stages: Stages = fixed(
        [], "Smaller sizes to train at first, each up to its `until`, or `auto`."
    )
    stages_total: Positive | None = fixed(
        None, "The steps of which an `until` is a share. Left out, those that the run began with."
    )
    window: Window | None = tunable(
        None, "Where a clip's frames come from. Left out, `start`, but uncut footage is refused."
    )
    crop: Literal["center", "random"] = tunable("center", "Along the side that overhangs.")
    cache_dir: LocalPath | None = free(None, "The feature store, which `mm encode` fills.")
    caption_dropout: Share = tunable(0.1, "The share of samples that get the empty caption.")
    use_loss_masks: bool = tunable(True, "`false` trains as if no clip had a loss mask.")
    skip_stills: bool | None = tunable(None, "Skip images, as image-to-video does by default.")
    on_error: Literal["skip", "fail"] = tunable("skip", "What to do with a bad clip.")
    max_skipped: Share = free(0.5, "The share of bad clips above which the job stops.")
    on_change: Literal["refuse", "continue"] = per_job(
        "refuse", "What to do when a resume finds other clips, captions or features."
    )
    on_overlap: Literal["skip", "keep"] = free("skip", "For clips that also validate.")
    index_dir: LocalPath | None = free(None, "Where the index is kept. Left out, in the run.")
    workers: Annotated[int, Field(ge=0, le=256), Number] = per_job(4, "Decoding threads a rank.")
    _multiples: Shape = PrivateAttr(default=(4, 16, 16))  # Wan's, where there is no model
    _first_frames: int = PrivateAttr(default=1)

    @model_validator(mode="after")
    def _resolve_encoding(self) -> Self:
        """A run stores it, and so reads its captions the same on any system."""
        self.encoding = self.encoding or system_encoding()
        return self

    @model_validator(mode="after")
    def _weights(self) -> Self:
        if len({dataset.weight is None for dataset in self.datasets}) > 1:
            raise ValueError("data.path: give a weight to every dataset, or to none")
        if any(dataset.weight and (dataset.repeats or 1) > 1 for dataset in self.datasets):
            raise ValueError(
                "data.path: give weights or repeats, not both. A weight is a dataset's share of "
                "the samples, and repeats say how many times an epoch each of its clips comes"
            )
        if self.datasets and all(dataset.loss_weight == 0 for dataset in self.datasets):
            raise ValueError("data.path: every loss_weight is 0, so nothing would be learned")
        if any(bool(dataset.pairs) != bool(self.pairs) for dataset in self.datasets):
            raise ValueError("data.pairs is for all datasets together")
        if self.pairs and (key := self.key_with_window("all")):
            raise ValueError(f"{key}=all does not work with pairs. Use start or random")
        return self

    @property
    def datasets(self) -> list[DatasetConfig]:
        """Each with this section's manifest options, unless it has its own."""
        listed = [DatasetConfig(path=self.path)] if isinstance(self.path, str) else self.path or []
        shared = self.model_dump(include=set(DatasetOptions.model_fields))
        return [DatasetConfig(**shared | item.model_dump(exclude_none=True)) for item in listed]

    @property
    def has_own_sizes(self) -> bool:
        """Whether any dataset has."""
        return any(dataset.has_sizes for dataset in self.datasets)

    @property
    def windows(self) -> list[Window | None]:
        """Each dataset's own, or else this section's."""
        return [dataset.window or self.window for dataset in self.datasets]

    def key_with_window(self, window: Window) -> str | None:
        """The first key that gives any clips this window."""
        for index, dataset in enumerate(self.datasets):
            if dataset.window == window:
                return f"data.path.{index}.window"
        is_used = window in self.windows or not self.datasets
        return "data.window" if self.window == window and is_used else None

    @property
    def random_framing_key(self) -> str | None:
        """The first key with which a clip gives other pixels each time that it comes."""
        return self.key_with_window("random") or ("data.crop" if self.crop == "random" else None)

    def sized_for(self, dataset: DatasetConfig) -> Self:
        """This section with a dataset's own sizes. What it states no longer follows the data."""
        if not dataset.has_sizes:
            return self
        sized = self.model_copy(update={"path": [dataset]})
        sized.frames = dataset.frames or self.frames
        sized.height = dataset.height or self.height
        sized.width = dataset.width or self.width
        states_size = bool(dataset.height or dataset.width)
        if dataset.buckets is not None:
            sized.buckets = dataset.buckets
        elif self.listed_buckets:
            assert sized.height and sized.width, "load_config fills these in"
            has_videos = any(frames > 1 for frames, _, _ in self.listed_buckets)
            sized.buckets = []
            for frames, *size in self.listed_buckets:
                if dataset.frames and (frames > 1 or not has_videos):
                    frames = dataset.frames
                rows, columns = (sized.height, sized.width) if states_size else size
                sized.buckets.append((frames, rows, columns))
        else:
            sized.buckets = automatic_buckets(
                size=self.auto_size and not states_size,
                length=dataset.every_length or (self.auto_length and not dataset.frames),
            )
        return sized

    @property
    def sizings(self) -> dict[str, Self]:
        """Each set of sizes that some clips train at, by the prefix of its keys."""
        datasets = self.datasets
        found = {}
        if not (datasets and all(dataset.has_sizes for dataset in datasets)):
            found["data"] = self
        for index, dataset in enumerate(datasets):
            if dataset.has_sizes:
                found[f"data.path.{index}"] = self.sized_for(dataset)
        return found

    def sized_at(self, path: Path) -> Self | None:
        """With the sizes of the dataset that is at or in this path; the largest, if several are."""
        inside = (item for item in self.datasets if Path(item.path).is_relative_to(path))
        sizings = map(self.sized_for, inside)
        return max(sizings, key=lambda sized: max(map(math.prod, sized.shapes)), default=None)

    @property
    def epoch_settings(self) -> dict[str, str]:
        """The datasets' own keys that decide what an epoch holds, with their values as text."""
        names = ("repeats", *SIZE_KEYS, "every_length", "window_stride", "window_count")
        return {
            f"data.path.{index}.{name}": json.dumps(value)
            for index, dataset in enumerate(self.datasets)
            for name in names
            if (value := getattr(dataset, name)) is not None and (name, value) != ("repeats", 1)
        }

    @property
    def all_shapes(self) -> list[Shape]:
        """The `shapes` of all datasets together."""
        shapes = (shape for sizing in self.sizings.values() for shape in sizing.shapes)
        return list(dict.fromkeys(shapes))

    def for_validation(self, path: str | list[DatasetConfig] | None) -> Self:
        """The clips at this path, or else its own. Each counts once, and nothing is random."""
        plain = {"repeats": None, "loss_weight": None}
        listed = path or self.path
        if isinstance(listed, list):
            listed = [
                item.model_copy(update=plain | {"window": _without_chance(item.window)})
                for item in listed
            ]
        window = _without_chance(self.window)
        update = {"path": listed, "window": window, "crop": "center", "caption_dropout": 0.0}
        if path not in (None, self.path):  # Other clips may have the training clips' names.
            update |= dict.fromkeys(FOLDER_KEYS)
        return self.model_copy(update=update)

    def require_path(self) -> None:
        if not self.path:
            raise UserError("data.path is missing. Set it to your clips: data.path=FOLDER.")

    @property
    def multiples(self) -> Shape:
        """What the model needs a shape to be multiples of, apart from its `first_frames`."""
        return self._multiples

    @property
    def first_frames(self) -> int:
        return self._first_frames

    @property
    def shortest_clip(self) -> int:
        """The fewest frames that the model takes as a video."""
        return self.first_frames if self.first_frames > 1 else 1 + self.multiples[0]

    def set_multiples(self, multiples: Shape, first_frames: int = 1) -> None:
        self._multiples = multiples
        self._first_frames = first_frames

    @property
    def listed_buckets(self) -> list[Shape]:
        return list(dict.fromkeys(self.buckets)) if isinstance(self.buckets, list) else []

    @property
    def auto_size(self) -> bool:
        """Whether the buckets' heights and widths come from the data."""
        return self.buckets in ("auto", "auto_size")

    @property
    def auto_length(self) -> bool:
        """Whether the buckets' numbers of frames come from the data."""
        return self.buckets in ("auto", "auto_length")

    @property
    def shapes(self) -> list[Shape]:
        """With automatic buckets, the one shape that bounds those of the data."""
        if self.listed_buckets:
            return self.listed_buckets
        assert self.frames and self.height and self.width, "load_config fills these in"
        return [(self.frames, self.height, self.width)]

    def shape_in(self, stage: StageConfig, bucket: Shape) -> Shape:
        return stage.shrink(bucket, self.shapes[0][1:], self.multiples)

    @property
    def stage_shapes(self) -> list[Shape]:
        """What the stages make of `all_shapes`."""
        return [self.shape_in(stage, shape) for stage in self.stages for shape in self.all_shapes]

    @property
    def has_stage_shares(self) -> bool:
        return any(stage.until < 1 for stage in self.stages)

    @property
    def stage_ends(self) -> list[int]:
        """Each stage's last step."""
        if not self.has_stage_shares:
            return [int(stage.until) for stage in self.stages]
        assert self.stages_total, "with_steps fills this in"
        return [round(stage.until * self.stages_total) for stage in self.stages]

    def stage_at(self, step: int) -> int:
        """An index into `stages`, or their number once the run has its own size."""
        return bisect_left(self.stage_ends, step)

    @property
    def clips_per_sample(self) -> int:
        return 2 if self.pairs else 1

    @property
    def rate(self) -> float:
        assert self.fps, "load_config fills this in"
        return self.fps
