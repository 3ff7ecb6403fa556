"""WebDataset shards. Members are read in place, by offset, and never extracted."""

import tarfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from mm.common.errors import UserError, first_line
from mm.common.memo import digest_of
from mm.common.names import composed
from mm.common.text import EncodingError, decode_text
from mm.config.datasets import DatasetConfig
from mm.data.sources.companions import companions, is_companion_part
from mm.data.sources.entry import MAX_CAPTION_BYTES, Entry
from mm.data.sources.files import Files
from mm.data.sources.sidecars import OTHER_SIDECARS, Sidecars, candidates, is_litter, parse_caption
from mm.media.base import Media

COMPRESSED = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".zip")
_NONE: tuple[list[str], str | None] = ([], "no caption: the shard has no .txt or .json for it")
_AT_ONCE = 16  # shards that each rank indexes between two progress reports


def read_tars(
    paths: Sequence[Path],
    dataset: DatasetConfig,
    files: Files,
    on_damage: Callable[[UserError], None] | None = None,
) -> Iterator[Entry]:
    """With `on_damage`, a shard that cannot be read is reported to it, and the others are read."""
    kind = f"shards-4-{digest_of(dataset.caption_column, dataset.encoding)[:8]}"
    read = partial(_index, dataset=dataset)
    found = files.each(kind, read, list(map(str, paths)), _AT_ONCE * files.workers.world.size)
    for path, members in zip(paths, found, strict=True):
        if isinstance(members, UserError):
            if on_damage is None or isinstance(members, EncodingError):
                raise members
            on_damage(members)
            continue
        for name, offset, size, captions, problem in members:
            media = Media(path.as_posix(), name, offset, size)
            yield Entry(media, f"{path.name}/{name}", captions, problem=problem)


def _index(path: str, dataset: DatasetConfig) -> list[list[Any]]:
    try:
        with tarfile.open(path, "r:") as tar:
            files = {
                member.name: member
                for member in _members(tar, path)
                if member.isreg() and not member.issparse() and not _is_litter(member.name)
            }
            index = []
            for name, source, problem in _samples(sorted(files)):
                read = _captions(tar, files[source], dataset) if source else _NONE
                read = ([], problem) if problem else read
                index.append([name, files[name].offset_data, files[name].size, *read])
            return index
    except (tarfile.TarError, OSError) as error:
        raise UserError(
            f"{path} is cut off, damaged or compressed ({first_line(error)}). "
            "Replace or remove the shard."
        ) from None


def _samples(names: Sequence[str]) -> Iterator[tuple[str, str | None, str | None]]:
    """Each clip, its caption's file, and any problem. 7.jpg and 7.mask.png are one sample."""
    texts, others = Sidecars(names), Sidecars(names, *OTHER_SIDECARS)
    clips = {name: texts.find(name) or others.find(name) for name in candidates(names, texts)}
    passed = companions(clips, [name for name, sidecar in clips.items() if not sidecar])
    samples = defaultdict[str, list[str]](list)
    for name in clips:
        samples[_parts(name)[0]].append(name)
    for name, sidecar in clips.items():
        key, middle = _parts(name)
        source = texts.find(name) or texts.find(f"{key}.") or sidecar or others.find(f"{key}.")
        middles = (
            [_parts(other)[1] for other in samples[key]]
            if middle and source and not sidecar
            else [middle]
        )
        aside = [any(map(is_companion_part, parts)) for parts in (middle, *middles)]
        if name not in passed and (all(aside) or not aside[0]):
            extra = middle and [] in middles
            yield name, source, f"not a clip: it is an extra part of {key}" if extra else None


def _parts(name: str) -> tuple[str, list[str]]:
    """WebDataset's key, and what stands between that and the suffix."""
    folder, slash, base = name.rpartition("/")
    first, *middle = base.split(".")[:-1]
    return composed(f"{folder}{slash}{first}"), middle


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
    tar: tarfile.TarFile, member: tarfile.TarInfo, dataset: DatasetConfig
) -> tuple[list[str], str | None]:
    file = tar.extractfile(member)  # despite its name, only a view of the archive
    if file is None or member.size > MAX_CAPTION_BYTES:
        return [], f"bad caption: {member.name} is above the limit of {MAX_CAPTION_BYTES} bytes"
    path = f"{tar.name!s}/{member.name}"
    return parse_caption(decode_text(file.read(), path, dataset.encoding), path, dataset)
