"""WebDataset shards. Members are read in place, by offset, and never extracted."""

import json
import tarfile
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mm.common.errors import UserError, first_line
from mm.common.memo import digest_of
from mm.common.text import decode_text
from mm.config.schema import DatasetConfig
from mm.data.sources.columns import Columns, as_captions
from mm.data.sources.entry import MAX_CAPTION_BYTES, Entry
from mm.data.sources.files import Files
from mm.data.sources.sidecars import Sidecars, is_litter
from mm.media.base import Media, is_media

COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
_NONE: tuple[list[str], str | None] = ([], "no caption: the shard has no .txt or .json for it")
_AT_ONCE = 16  # shards that each rank indexes between two progress reports


def read_tars(paths: Sequence[Path], dataset: DatasetConfig, files: Files) -> Iterator[Entry]:
    kind = f"shards-1-{digest_of(dataset.caption_column)[:8]}"
    read = partial(_index, dataset=dataset)
    found = files.each(kind, read, list(map(str, paths)), _AT_ONCE * files.workers.world.size)
    for path, members in zip(paths, found, strict=True):
        if isinstance(members, UserError):
            raise members
        for name, offset, size, captions, problem, *guesses in members:
            for guess in guesses:
                files.note_guess(path / guess)
            media = Media(str(path), name, offset, size)
            yield Entry(media, f"{path.name}/{name}", captions, problem=problem)


def _index(path: str, dataset: DatasetConfig) -> list[list[Any]]:
    try:
        with tarfile.open(path, "r:") as tar:
            files = {
                member.name: member
                for member in _members(tar, path)
                if member.isreg() and not member.issparse() and not _is_litter(member.name)
            }
            texts, records = Sidecars(list(files)), Sidecars(list(files), ".json")
            index = []
            for name in filter(is_media, sorted(files)):
                folder, slash, base = name.rpartition("/")
                sample = f"{folder}{slash}{base.partition('.')[0]}."  # WebDataset's key
                finds = (kind.find(n) for kind in (texts, records) for n in (name, sample))
                source = next(filter(None, finds), None)
                guesses: list[str] = []  # the caption's file, if its encoding is a guess
                read = _captions(tar, files[source], dataset, guesses) if source else _NONE
                index.append([name, files[name].offset_data, files[name].size, *read, *guesses])
            return index
    except (tarfile.TarError, OSError) as error:
        raise UserError(
            f"{path} is cut off, damaged or compressed ({first_line(error)}). "
            "Replace or remove the shard."
        ) from None


def _members(tar: tarfile.TarFile, path: str) -> list[tarfile.TarInfo]:
    members = tar.getmembers()
    # tarfile takes a cut or damaged header for the end, where a whole archive has zeros.
    with Path(path).open("rb") as file:
        file.seek(tar.offset)
        if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise tarfile.ReadError("it has no end marker")
    return members


def _is_litter(name: str) -> bool:
    return any(is_litter(part) for part in name.split("/") if part not in (".", ".."))


def _captions(
    tar: tarfile.TarFile, member: tarfile.TarInfo, dataset: DatasetConfig, guesses: list[str]
) -> tuple[list[str], str | None]:
    file = tar.extractfile(member)  # despite its name, only a view of the archive
    if file is None or member.size > MAX_CAPTION_BYTES:
        return [], f"bad caption: {member.name} is above the limit of {MAX_CAPTION_BYTES} bytes"
    try:
        text = decode_text(file.read(), member.name, guesses.append)
        if member.name.lower().endswith(".txt"):
            return [text], None
        fields = dict(json.loads(text, parse_int=str, parse_float=str))
    except (ValueError, TypeError, RecursionError) as error:
        return [], f"bad caption: {first_line(error)}".rstrip(".")
    columns, where = Columns(list(fields), dataset), f"{tar.name!s}/{member.name}"
    caption = columns.pick("caption", columns.captions, list(fields.values()), where)
    return as_captions(caption), None
