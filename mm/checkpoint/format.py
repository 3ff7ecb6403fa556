"""One checkpoint: a folder of tensors, and a manifest that describes and vouches for them."""

import logging
import zlib
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from mm.common.errors import UserError, first_line
from mm.common.files import MIB, read_json
from mm.common.runs import MANIFEST, list_checkpoints
from mm.config.values import Shape
from mm.device.world import World

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
EMA = "ema."  # before the name of an averaged weight


class Damaged(UserError):
    """A checkpoint that is not as it was written."""


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int  # also the position in the data and the schedule, which have no other state
    config: dict[str, Any]
    shape: Shape  # what most clips trained at
    data: str  # the dataset's fingerprint
    weights: dict[str, str]  # a digest of each part's published weights
    val_loss: float | None = None
    held_out: str = ""  # identifies what that loss was measured on
    stated: list[str] | None = None  # the keys that the user set when the run began
    files: dict[str, tuple[int, int]] = {}  # size and CRC-32


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = read_json(folder / MANIFEST)
    except UserError as error:
        raise Damaged(f"The checkpoint {folder} is damaged. {error}") from None
    version = fields.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {version}, and this mm reads up to {FORMAT_VERSION}. "
            "Upgrade mm."
        )
    try:
        return Manifest.model_validate(fields)
    except ValidationError:
        raise Damaged(f"The checkpoint {folder} is damaged: {MANIFEST} is incomplete.") from None


def checksum(path: Path) -> tuple[int, int]:
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(4 * MIB):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return size, crc


def verify(folder: Path, world: World) -> Manifest:
    """Collective: the ranks share the files between them."""

    def check_share() -> Manifest:
        manifest = read_manifest(folder)
        for name in sorted(manifest.files)[world.rank :: world.size]:
            try:
                intact = checksum(folder / Path(name).name) == manifest.files[name]
            except FileNotFoundError:
                raise Damaged(f"The checkpoint {folder} is damaged: {name} is missing.") from None
            except OSError as error:  # no proof of damage, so no reason to fall back
                raise UserError(f"Cannot read {folder / name}: {first_line(error)}.") from None
            if not intact:
                raise Damaged(f"The checkpoint {folder} is damaged: {name} fails its checksum.")
        return manifest

    return world.everywhere(check_share)[0]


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
