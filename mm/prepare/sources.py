"""The files that `mm prepare` is given, with any captions and other cells that they have."""

import os
from collections import defaultdict
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.names import composed, folded
from mm.common.runs import PREPARED
from mm.config.conditions import AUDIO_FILE, kind_of
from mm.config.data import DataConfig
from mm.config.datasets import DatasetConfig
from mm.data.sources import read_entries
from mm.data.sources.cells import as_cell
from mm.data.sources.columns import AUDIO_BEGINS
from mm.data.sources.entry import Entry, paths_by_kind
from mm.data.sources.files import Files
from mm.data.sources.manifests import tidy_path
from mm.data.sources.namesakes import with_namesakes
from mm.data.sources.sidecars import contents, read_sidecars
from mm.media.base import ClipError, Media, is_media
from mm.media.span import WHOLE
from mm.prepare import sounds
from mm.prepare.carried import Carrier
from mm.prepare.manifest import Manifest
from mm.prepare.rows import Column, media_at


class SourceRow(NamedTuple):
    captions: list[str]
    cells: dict[Column, str]


class Source(NamedTuple):
    media: Media
    name: str  # within the source folder
    path: str  # from the output folder, so that the two can move together
    rows: list[SourceRow]  # each of its clips gets all of them
    problem: str = ""
    held_out: bool | None = None  # as its manifest says
    names_files: bool = False  # whether it has a control, mask or reference file
    earlier: bool = False  # it came with another SOURCE, and is read only to find its copies

    @property
    def captions(self) -> list[str]:
        return [text for row in self.rows for text in row.captions]

    @property
    def key(self) -> str:
        return digest_of(self.path, self.media.member, self.media.span)[:32]


def list_sources(source: Path, output: Path, data: DataConfig, files: Files) -> list[Source]:
    # With a default, a folder or a manifest needs no captions.
    given = data.model_copy(update={"path": str(source.absolute()), "default_caption": ""})
    dataset = given.datasets[0]
    if source.resolve() == output.resolve():
        raise UserError(
            f"--output: give the dataset a folder of its own, such as {output / 'dataset'}."
        )
    if (source / PREPARED).is_dir():
        raise UserError(f"SOURCE: {source} is a prepared dataset. Give the folder of the footage.")
    try:
        if source.is_file() and is_media(source.name):
            stem = folded(source.stem)
            beside = [n for n in contents(source.parent)[1] if folded(n).startswith(stem)]
            entries = read_sidecars(source.parent.absolute(), beside, dataset, files)
            listed = [entry for entry in entries if composed(entry.name) == composed(source.name)]
        else:
            listed = _with_sidecars(list(read_entries(dataset, files)), dataset, files)
        listed = list(with_namesakes(iter(listed), dataset, files))
    except UserError as error:
        raise UserError(str(error).replace("data.path", "SOURCE")) from None
    if not listed:
        raise UserError(f"SOURCE: {source} holds no videos or images.")
    found: dict[str, Source] = {}
    carrier = Carrier(dataset)
    for entry in listed:
        path = _path_from(output, entry.media)
        title = entry.name.removesuffix(str(entry.media.span))
        item = Source(entry.media, title, path, [], _problem(entry, path, data))
        if item.key in found and not found[item.key].problem:
            if item.problem:
                continue
            item = found[item.key]
        # A cell with a problem is carried over as it is.
        broken = {kind_of(file.kind) for file in entry.named if file.problem}
        files_named = (file for file in entry.named if kind_of(file.kind) not in broken)
        paths = paths_by_kind({file.kind: _path_from(output, file.media) for file in files_named})
        named = {kind: as_cell(listed_paths) for kind, listed_paths in paths.items()}
        cells = carrier.cells(*entry.row, named) | _audio_start(entry)
        _add(item.rows, SourceRow(entry.written(dataset), cells))
        if carrier.marks_held_out(entry.row[0]):
            item = item._replace(held_out=item.held_out or entry.held_out)
        found[item.key] = item._replace(names_files=item.names_files or bool(named))
    if any(item.held_out is not None for item in found.values()):  # a JSON row may leave it out
        return [item._replace(held_out=bool(item.held_out)) for item in found.values()]
    return list(found.values())


def _with_sidecars(entries: Sequence[Entry], dataset: DatasetConfig, files: Files) -> list[Entry]:
    """A manifest's row that has no caption takes the one in the file beside its clip."""
    folders = defaultdict(set)
    for entry in entries:
        if entry.row[0] and not entry.written(dataset):
            folder, name = os.path.split(entry.media.path)
            folders[Path(folder)].add(name)
    captions = {}
    for home, clips in folders.items():
        texts = (
            [n for n in contents(home)[1] if n.lower().endswith(".txt")] if home.is_dir() else []
        )
        for beside in read_sidecars(home, sorted({*clips, *texts}), dataset, files):
            captions[home / beside.name] = beside.captions
    return [
        entry
        if entry.written(dataset)
        else entry._replace(captions=captions.get(Path(entry.media.path), ()))
        for entry in entries
    ]


def earlier_sources(manifest: Manifest, current: Collection[str], rate: float) -> list[Source]:
    """The files that the dataset holds, apart from the `current` ones."""
    paths = {row.file: row.path for row in manifest.read() if row.path and row.file not in current}
    return [
        Source(media_at(manifest.folder, path, span, rate), path, path, [], earlier=True)
        for file, path in paths.items()
        if os.path.exists(manifest.folder / file)  # noqa: PTH110
        for span in manifest.source_spans.get(file, [WHOLE])
    ]


def _path_from(output: Path, media: Media) -> str:
    folder, name = os.path.split(media.file)
    file, output = Path(folder).resolve() / name, output.resolve()
    if file.drive.lower() != output.drive.lower():  # No relative path leads to another drive.
        return file.as_posix()
    path = Path(os.path.relpath(file, output)).as_posix()
    return path if path.startswith("../") else f"./{path}"  # so no name starts a formula


def _add(rows: list[SourceRow], new: SourceRow) -> None:
    """Rows that differ only in their captions become one."""
    if same := next((row for row in rows if row.cells == new.cells), None):
        same.captions.extend(text for text in new.captions if text not in same.captions)
    else:
        rows.append(new)


def _audio_start(entry: Entry) -> dict[Column, str]:
    """It is stated, since training's rule for it goes by the row's span, which cutting changes."""
    sound = next((f for f in entry.named if f.kind == AUDIO_FILE and not f.problem), None)
    if not sound:
        return {}
    try:
        begins = sounds.start_of(sound.media, entry.media) if sound.begins is None else sound.begins
    except ClipError:  # Training says why it cannot be read.
        return {}
    return {(AUDIO_BEGINS, 0): f"{begins:.4f}"}


def _problem(entry: Entry, path: str, data: DataConfig) -> str:
    if not entry.lacks_only_a_caption:
        return entry.problem or ""
    if entry.media.member or any(file.media.member for file in entry.named):
        return "it is inside a tar file. Unpack that, or train on it as it is"
    if entry.media.is_folder and entry.media.rate != data.rate:
        return "it is a folder of frames at another rate than data.fps"
    unicode = path.encode(errors="replace").decode() == path
    if not unicode or tidy_path(path) != path.removeprefix("./") or "\r" in path:
        return "a manifest cannot hold its name. Rename it"
    return ""
