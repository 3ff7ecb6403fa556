"""The keys of one dataset, which is an item of `data.path`."""

import os
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    SerializerFunctionWrapHandler,
    Tag,
    field_validator,
    model_serializer,
    model_validator,
)

from mm.config import keys
from mm.config.keys import free, tunable
from mm.config.values import (
    Amount,
    Caption,
    CodePage,
    Frames,
    LocalPath,
    Number,
    Rate,
    Section,
    Side,
    UpTo1000,
)

Automatic = Literal["auto", "auto_size", "auto_length"]
Buckets = Annotated[
    Annotated[Automatic, Tag("<auto>")]
    | Annotated[list[tuple[Frames, Side, Side]], Field(max_length=1024), Tag("<listed>")],
    Discriminator(lambda value: "<auto>" if isinstance(value, str) else "<listed>"),
]
Window = Literal["start", "random", "all"]
Repeats = Annotated[int, Field(gt=0, le=10_000), Number]
_Ending = Annotated[str, Field(min_length=1, max_length=64, pattern=r"^[^/\\\x00]+$")]
SIZE_KEYS = ("frames", "height", "width", "buckets")
FOLDER_KEYS = ("control_dir", "reference_dir", "loss_mask_dir")


def automatic_buckets(*, size: bool, length: bool) -> Automatic | None:
    """The value of `buckets` with which sizes, lengths, both or neither come from the data."""
    if size:
        return "auto" if length else "auto_size"
    return "auto_length" if length else None


class DatasetOptions(Section):
    """How a dataset is read. Columns and folders are found without help when left out."""

    media: Literal["images", "videos"] | None = tunable(None, "Use only files of this kind.")
    recursive: bool | None = tunable(None, "`false` leaves out a folder's sub-folders.")
    caption_extension: _Ending | None = tunable(
        None, "The ending of a folder's caption files, such as `.tags`. No others are then read."
    )
    path_column: str | None = tunable(None, "A manifest's column of files. Left out, it is found.")
    caption_column: str | None = tunable(None, "A manifest's captions. Left out, they are found.")
    media_root: LocalPath | None = free(None, "Where a manifest's relative paths start.")
    spans: bool | None = tunable(None, "`false` ignores a manifest's times and crops.")
    encoding: CodePage | None = tunable(None, "The code page of text that is not Unicode.")
    caption_lines: bool | None = tunable(None, "Whether each line of a caption is another caption.")
    default_caption: Caption | None = tunable(None, "The caption of clips that have none.")
    trigger: Caption | None = tunable(
        None, "A word that fills `[trigger]`, or else starts a caption."
    )
    trigger_anywhere: bool | None = tunable(
        None, "Whether a caption that has the trigger further in is left as it is."
    )
    pairs: bool | None = tunable(None, "Whether each row names a chosen clip and a rejected one.")
    control_dir: LocalPath | None = free(None, "A folder of control files, named as the clips are.")
    reference_dir: LocalPath | None = free(None, "The same for references.")
    loss_mask_dir: LocalPath | None = free(None, "The same for loss masks.")
    masklabel: bool | None = tunable(None, "Whether `a-masklabel.png` is the loss mask of `a`.")

    @property
    def file_folders(self) -> dict[str, str]:
        """The folders that are set, by the kind of file that they hold."""
        folders = {key.removesuffix("_dir"): getattr(self, key) for key in FOLDER_KEYS}
        return {kind: folder for kind, folder in folders.items() if folder}


class DatasetConfig(DatasetOptions):
    path: LocalPath = Field(description="A folder, a manifest or tar shards.")
    weight: Rate | None = tunable(None, "This dataset's share of the samples.")
    repeats: Repeats | None = keys.encoding(
        None, "How many times an epoch each of its clips comes."
    )
    loss_weight: Amount | None = tunable(None, "A factor on the loss of each of its samples.")
    frames: Frames | None = keys.encoding(None, "In place of `data.frames`, for this dataset.")
    height: Side | None = keys.encoding(None, "In place of `data.height`, for this dataset.")
    width: Side | None = keys.encoding(None, "In place of `data.width`, for this dataset.")
    buckets: Buckets | None = keys.encoding(None, "In place of `data.buckets`, for this dataset.")
    every_length: bool | None = keys.encoding(
        None, "Whether each clip trains at its own length, up to `frames`."
    )
    window: Window | None = tunable(None, "In place of `data.window`, for this dataset.")
    window_stride: Frames | None = keys.encoding(None, "A window starts every so many frames.")
    window_count: UpTo1000 | None = keys.encoding(None, "So many windows, spread over each clip.")

    @model_validator(mode="before")
    @classmethod
    def _from_path(cls, value: Any) -> Any:
        return {"path": os.fspath(value)} if isinstance(value, str | os.PathLike) else value

    @model_validator(mode="after")
    def _spaced_windows(self) -> Self:
        if self.window_stride and self.window_count:
            raise ValueError("data.path: give a dataset window_stride or window_count, not both")
        if self.window_stride or self.window_count:
            if self.window not in (None, "all"):
                raise ValueError("data.path: window_stride and window_count need window=all")
            self.window = "all"
        return self

    @field_validator("buckets")
    @classmethod
    def _null_is_one_size(cls, buckets: Any) -> Any:
        return [] if buckets is None else buckets

    @model_serializer(mode="wrap")
    def _without_open_buckets(self, dump: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Buckets that are left out must not be stored as null, which means one size."""
        values: dict[str, Any] = dump(self)
        if self.buckets is None:
            values.pop("buckets", None)
        return values

    @property
    def has_sizes(self) -> bool:
        return bool(self.every_length) or any(getattr(self, key) is not None for key in SIZE_KEYS)

    @property
    def reading_options(self) -> dict[str, Any]:
        """All that decides which clips and captions it lists."""
        return self.model_dump(include={"path", *DatasetOptions.model_fields})


def _as_list(path: Any) -> Any:
    """One dataset may stand alone, and overrides may number them."""
    if not isinstance(path, dict):
        return path
    numbers = [str(index) for index in range(len(path))]
    return [path[number] for number in numbers] if set(path) == set(numbers) else [path]


# The tags keep pydantic from reporting a mistake once for each form.
DataPath = Annotated[
    Annotated[LocalPath, Tag("<one>")]
    | Annotated[list[DatasetConfig], Field(min_length=1), Tag("<several>")],
    Discriminator(lambda value: "<several>" if isinstance(value, list | tuple) else "<one>"),
    BeforeValidator(_as_list),
]
