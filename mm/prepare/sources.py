"""The files that `mm prepare` is given, with any captions that they have."""

import os
from pathlib import Path
from typing import NamedTuple

from mm.common.errors import UserError
from mm.common.memo import digest_of
from mm.common.runs import PREPARED
from mm.config.data import DataConfig
from mm.data.sources import read_entries
from mm.data.sources.entry import Entry
from mm.data.sources.files import Files
from mm.data.sources.manifests import tidy_path
from mm.data.sources.sidecars import contents, read_sidecars
from mm.media.base import Media, is_media


class Source(NamedTuple):
    media: Media
    name: str  # within the source folder
    path: str  # from the output folder, so that the two can move together
    captions: list[str]
    problem: str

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
            beside = [n for n in contents(source.parent)[1] if n.startswith(source.stem)]
            entries = read_sidecars(source.parent.absolute(), beside, dataset, files)
            listed = [entry for entry in entries if entry.name == source.name]
        else:
            listed = list(read_entries(dataset, files))
    except UserError as error:
        raise UserError(str(error).replace("data.path", "SOURCE")) from None
    if not listed:
        raise UserError(f"SOURCE: {source} holds no videos or images.")
    found: dict[str, Source] = {}
    for entry in listed:
        folder, name = os.path.split(entry.media.file)
        path = os.path.relpath(Path(folder).resolve() / name, output.resolve())
        path = path if path.startswith("../") else f"./{path}"  # so no name starts a formula
        title = entry.name.removesuffix(str(entry.media.span))
        one = Source(entry.media, title, path, entry.written(dataset), _problem(entry, path, data))
        found.setdefault(one.key, one)
    return list(found.values())


def _problem(entry: Entry, path: str, data: DataConfig) -> str:
    if not entry.lacks_only_a_caption:
        return entry.problem or ""
    if entry.media.member:
        return "it is inside a tar file. Unpack that, or train on it as it is"
    if entry.media.is_folder and entry.media.rate != data.rate:
        return "it is a folder of frames at another rate than data.fps"
    unicode = path.encode(errors="replace").decode() == path
    if not unicode or tidy_path(path) != path.removeprefix("./") or "\r" in path:
        return "a manifest cannot hold its name. Rename it"
    return ""
