"""All that mm knows of what other releases stored. No other module looks for an old key or form.

The readers of checkpoints, feature stores and prepared datasets call these functions, and then deal
in the present format alone. What a newer release wrote is refused with `NewerRelease`, and is left
as it is.
"""

import json
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from mm.common.errors import UnknownSetting, UserError, some
from mm.common.memo import SHA256, Memo, digest_of, file_digests, stamp

Record = dict[str, Any]

# Newer releases


class NewerRelease(UserError):
    """Something stored is intact, but this release cannot tell all that it means."""

    def __init__(self, path: object, evidence: str) -> None:
        super().__init__(path, evidence)

    def __str__(self) -> str:
        path, evidence = self.args
        message = f"{path} is from a newer release: {evidence}. Upgrade mm, or use another folder."
        return str(UserError(message))


def refuse_newer_format(path: Path, record: Mapping[str, Any], version: int) -> None:
    found = record.get("format_version")
    if isinstance(found, int) and found > version:
        raise NewerRelease(path, f"it has format version {found}, and this mm reads {version}")


def refuse_newer_fields(path: Path, record: Mapping[str, Any], known: Collection[str]) -> None:
    """For a record that is known to be mm's, and as it was written."""
    if unknown := sorted(record.keys() - known):
        raise NewerRelease(path, f"this mm does not know its {some(unknown)}")


@contextmanager
def reading_config_of(checkpoint: Path) -> Iterator[None]:
    """A checkpoint's config was valid when it was saved, so an unknown key in it is no typo."""
    try:
        yield
    except UnknownSetting as error:
        evidence = f"this mm, with its plug-ins, does not know its setting {some(error.settings)}"
        raise NewerRelease(checkpoint, evidence) from None


# Runs of release 0.1.0

UNFINISHED_SAVES = ".step-*.partial/"  # in a run's checkpoints folder
# Tensors that its checkpoints lack. Its EMA began as the first weights, so it needs no correction.
ADDED_TENSORS = {"optimizer.ema_weight": 1.0, "optimizer.first_loss": -1.0}


def upgrade_manifest(fields: Record) -> Record:
    """A checkpoint's manifest as this release would have written it. 0.1.0 skipped no steps."""
    upgraded = {"last_finite": fields.get("step"), **fields}
    if isinstance(fields.get("config"), dict):
        upgraded["config"] = without_retired_keys(fields["config"])
    return upgraded


def with_implied_settings(config: Record) -> Record:
    """A stored config, with what its release did where it had no key to say so."""
    data = dict(config["data"])
    for key, value in {"encoding": "cp1252", "skip_stills": False}.items():
        if data.get(key) is None:
            data[key] = value
    implied = {}
    if config.get("predictor"):  # 0.1.0 read no condition files that a manifest names
        implied["conditions"] = {"control": 0.0, "mask": 0.0, "reference": 0.0}
    # Until it had the key, no run was held to its base.
    return implied | {"preserve": {"weight": 0.0}} | config | {"data": data}


# Runs and feature stores of release 0.2.0

# Its config.json has these as null, which is not the user's choice of the system's default.
UNSTATED_IF_NULL = ("data.encoding",)


def without_retired_keys(config: Record) -> Record:
    """LTX-2's `cross_timestep` has gone, since neither value was the authors' function."""
    predictor = config.get("predictor")
    if not isinstance(predictor, dict):
        return config
    return config | {"predictor": {k: v for k, v in predictor.items() if k != "cross_timestep"}}


def may_have_unprobed_spans(fingerprint: str) -> bool:
    """Whether this data fingerprint has one part only, as all of 0.2.0's have.

    That release took a large manifest's spans as they are stated, without opening their files.
    """
    return "-" not in fingerprint


def held_out_digest(stored: str | None, fingerprint: str, method: Record) -> str:
    """What identifies a way of validating. A run keeps the form that ranks its best checkpoints."""
    earlier = digest_of(fingerprint.partition("-")[0], method)
    return earlier if stored == earlier else digest_of(fingerprint, method)


def earlier_weight_hashers() -> list[Callable[[Sequence[Path]], list[str]]]:
    """The other ways in which a stored digest of weight files may have been made.

    The hub's cache may link a file's blob on to one that all repositories share, which is named by
    its Xet hash. 0.2.0 took the last name in that chain for the file's SHA-256.
    """
    if find_spec("hf_xet"):  # the hub's client brings it, on the platforms that it is built for
        return [_last_link_names, _xet_hashes]
    return [_last_link_names]


def _last_link_names(files: Sequence[Path]) -> list[str]:
    blobs = [file.resolve() for file in files]
    names = [blob.name for blob in blobs if SHA256.fullmatch(blob.name)]
    return names + file_digests([str(blob) for blob in blobs if blob.name not in names])


def _xet_hashes(files: Sequence[Path]) -> list[str]:
    """For weights that have left the cache in which the stored digest was made."""
    from hf_xet import hash_files

    paths = [str(file.resolve()) for file in files]
    found = Memo("xet").recall(lambda path: hash_files([path])[0].hash, [(p, p, p) for p in paths])
    return [value for _, value in found]


# Prepared datasets of format 1, which knew a file by its size and time. A copy changes those.

_LOOKS = "looks:"  # starts an identity that is the colours of a clip's first picture
_SAME_COLOURS = 4  # in levels of 255, since decoders round differently


def upgrade_prepared(record: Record, work: Path, whole_span: object) -> Record:
    """The record as format 2. Each row is known by how it looked, until its file is read again."""
    if record.get("format_version") != 1:
        return record

    @cache
    def colours(path: str) -> dict[float, str]:
        folder = work / digest_of(path, "", whole_span)[:32]
        found = {}
        with suppress(OSError, ValueError, KeyError, TypeError):
            tracks = (folder / "tracks.bin").read_bytes()
            for piece in json.loads((folder / "spans.json").read_bytes())["pieces"]:
                offset, _, columns = piece["track"]
                found[round(piece["start"], 4)] = tracks[offset : offset + columns].hex()
        return found

    def upgraded_row(row: list[Any]) -> list[Any]:
        return [*row[:7], _LOOKS + colours(row[0]).get(row[1], ""), [], 0]

    rows = [upgraded_row(row) for row in record.get("rows", ())]
    removed = [upgraded_row(row) for row in record.get("removed", ())]
    captioned = [row for row in rows if row[4]]
    return record | {"format_version": 2, "rows": rows, "removed": removed, "captioned": captioned}


def looked_like(identity: str, colours: bytes) -> bool:
    """Whether a row of format 1 showed this first picture, for all that is known of it."""
    if not identity.startswith(_LOOKS):
        return False
    before = bytes.fromhex(identity.removeprefix(_LOOKS))
    if len(before) != len(colours):
        return not before
    distance = sum(abs(old - new) for old, new in zip(before, colours, strict=True))
    return distance < _SAME_COLOURS * len(colours)


def former_identity(path: str, is_folder: bool) -> str:
    """What format 1 stored a file's captions under."""
    status = Path(path).stat()
    return digest_of(stamp(path) if is_folder else [status.st_size, status.st_mtime_ns])
