"""One checkpoint: a folder of tensors, and a manifest that describes and vouches for them."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from mm.common import migrations
from mm.common.errors import UserError, first_line
from mm.common.files import checksum, write_json
from mm.common.memo import digest_of
from mm.common.progress import working
from mm.common.runs import MANIFEST, list_checkpoints, step_of
from mm.common.text import read_json
from mm.config.values import Shape
from mm.distributed.world import World

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
EMA = "ema."  # before the name of an averaged weight
_verified: dict[Path, object] = {}  # each checkpoint's file sizes and times when it was verified


class Damaged(UserError):
    """A checkpoint that is not as it was written."""


class Manifest(BaseModel):
    model_config = ConfigDict(extra="forbid")  # or a damaged key would pass for one left out

    format_version: int = FORMAT_VERSION
    step: int  # also the position in the data and the schedule, which have no other state
    config: dict[str, Any]
    shape: Shape  # what most clips trained at
    buckets: list[Shape] = []  # all that trained, where datasets have their own sizes
    data: str  # the dataset's fingerprint
    weights: dict[str, str]  # a digest of each part's published weights
    val_loss: float | None = None
    held_out: str = ""  # identifies what that loss was measured on
    stated: list[str] | None = None  # the keys that the user set when the run began
    last_finite: int = 0  # the last step that reached the weights
    files: dict[str, tuple[int, int]] = {}  # size and CRC-32


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = manifest.model_dump(mode="json")
    write_json(folder / MANIFEST, fields | {"checksum": digest_of(fields)})


def read_manifest(folder: Path) -> Manifest:
    """Raises `Damaged`, or `NewerRelease` for a checkpoint that is intact and must be left so."""

    def damaged(cause: str) -> Damaged:
        return Damaged(f"The checkpoint {folder} is damaged: {MANIFEST} {cause}.")

    try:
        fields = read_json(folder / MANIFEST)
    except UserError as error:
        raise Damaged(f"The checkpoint {folder} is damaged. {error}") from None
    migrations.refuse_newer_format(folder, fields, FORMAT_VERSION)
    if (stored := fields.pop("checksum", None)) is not None:
        if stored != digest_of(fields):
            raise damaged("fails its checksum")
        migrations.refuse_newer_fields(folder, fields, Manifest.model_fields)
    try:
        manifest = Manifest.model_validate(migrations.upgrade_manifest(fields))
    except ValidationError:
        if stored is not None:
            raise migrations.NewerRelease(folder, f"its {MANIFEST} has another form") from None
        raise damaged("is incomplete") from None
    if step_of(folder) not in (0, manifest.step):
        raise damaged(f"says that it is step {manifest.step}")
    if not manifest.files.keys() >= {".metadata", *(p.name for p in folder.glob("__*.distcp"))}:
        raise damaged("does not list all of its files")
    return manifest


@working("Verifying a checkpoint")
def verify(folder: Path, world: World) -> Manifest:
    """Collective: the ranks share the files between them."""

    def check_share() -> Manifest:
        manifest = read_manifest(folder)
        for name in sorted(manifest.files)[world.rank :: world.size]:
            try:
                intact = checksum(folder / Path(name).name) == manifest.files[name]
            except (FileNotFoundError, ValueError):
                raise Damaged(f"The checkpoint {folder} is damaged: {name} is missing.") from None
            except OSError as error:  # no proof of damage, so no reason to fall back
                raise UserError(f"Cannot read {folder / name}: {first_line(error)}.") from None
            if not intact:
                raise Damaged(f"The checkpoint {folder} is damaged: {name} fails its checksum.")
        return manifest

    manifest = world.everywhere(check_share)[0]
    trust(folder)
    return manifest


def trust(folder: Path) -> None:
    """Let `verify_once` skip this checkpoint while its files keep their sizes and times."""
    _verified[folder] = _appearance(folder)


def verify_once(folder: Path) -> Manifest:
    """Verify without the other ranks, unless this process already trusts these files."""
    unchanged = folder in _verified and _verified[folder] == _appearance(folder)
    return read_manifest(folder) if unchanged else verify(folder, World())


def _appearance(folder: Path) -> object:
    with suppress(OSError):
        return {p.name: ((s := p.stat()).st_size, s.st_mtime_ns) for p in folder.iterdir()}
    return object()


def latest_readable(run: Path) -> tuple[Path, Manifest] | None:
    """The newest checkpoint with a valid manifest. Its tensors are not checked."""
    for folder in reversed(list_checkpoints(run)):
        with suppress(Damaged):
            return folder, read_manifest(folder)
    return None


def latest_intact(run: Path, world: World) -> tuple[Path, Manifest] | None:
    """The newest checkpoint that verifies; None if the run has none at all."""
    folders = world.on_main(lambda: list_checkpoints(run))
    for folder in reversed(folders):
        try:
            return folder, verify(folder, world)
        except Damaged as error:
            if folder == folders[0]:
                raise UserError(f"{error} {run} has no intact checkpoint.") from None
            log.warning("%s Using the one before it.", error)
    return None
