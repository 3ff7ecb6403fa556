"""Which checkpoints stay: the latest, the best, a verdict's, and the last that a step proved."""

import logging
import sys
import uuid
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from mm.common.errors import CannotWrite, UserError, first_line
from mm.common.files import replacing, scratch_in
from mm.common.migrations import UNFINISHED_SAVES, NewerRelease
from mm.common.outputs import remove_files, remove_folder, remove_scratch
from mm.common.runs import BEST, CHECKPOINT_FILES, CHECKPOINTS, followed, list_checkpoints, step_of
from mm.config.schema import CheckpointConfig
from mm.distributed.world import World
from mm.weights.checkpoint import Damaged, Manifest, read_manifest, verify, verify_once
from mm.weights.verdict import read_verdict

log = logging.getLogger(__name__)

Ranking = dict[str, list[tuple[float, Path]]]


def set_aside(folder: Path, why: str = "damaged") -> None:
    """Rename a checkpoint so that the run ignores it. Nothing is deleted."""
    aside = folder.rename(folder.with_name(f"{why}-{folder.name}-{uuid.uuid4().hex[:6]}"))
    log.warning("Moved the %s checkpoint to %s.", why, aside)


def _manifests(run: Path) -> dict[Path, Manifest]:
    """Oldest first. It renames damaged checkpoints, so the caller must hold the run's lock."""
    found = {}
    for folder in list_checkpoints(run):
        try:
            found[folder] = read_manifest(folder)
        except Damaged as error:
            log.warning("%s", error)
            set_aside(folder)
        except NewerRelease:
            continue  # it is neither ranked nor pruned
    return found


def _ranking(manifests: Mapping[Path, Manifest]) -> Ranking:
    found = defaultdict(list)
    for folder, manifest in manifests.items():
        if manifest.val_loss is not None:
            found[manifest.held_out].append((manifest.val_loss, folder))
    return {held_out: sorted(entries) for held_out, entries in found.items()}


def ranked(run: Path) -> Ranking:
    """Best first, for each way of validating: losses on different clips do not compare."""
    return _ranking(_manifests(run))


def _best(ranking: Ranking, count: int) -> list[Path]:
    return [folder for entries in ranking.values() for _, folder in entries[:count]]


def last_proven(run: Path, last_finite: int) -> list[Path]:
    """The newest checkpoint that a finite step followed, if there is one."""
    return [folder for folder in list_checkpoints(run) if step_of(folder) < last_finite][-1:]


def tidy(run: Path, saved: Manifest | None, config: CheckpointConfig, world: World) -> None:
    """Collective, before going on from `saved`: drop unfinished saves, and set aside what is
    damaged among the later checkpoints and the best."""

    def clear() -> None:
        for folder in (run, run / CHECKPOINTS):
            remove_scratch(folder)
        for folder in (run / CHECKPOINTS).glob(UNFINISHED_SAVES):
            remove_folder(folder, CHECKPOINT_FILES)
        for folder in list_checkpoints(run):
            if saved and step_of(folder) > saved.step:
                set_aside(folder)

    world.on_main(clear)
    if not (saved and config.keep_best):
        return
    intact = {saved.step}
    while doubtful := [
        folder
        for folder in _best(world.on_main(lambda: ranked(run)), config.keep_best)
        if step_of(folder) not in intact
    ]:
        try:
            intact.add(verify(doubtful[0], world).step)
        except Damaged as error:
            log.warning("%s", error)
            world.on_main(lambda: set_aside(doubtful[0]))
    world.on_main(lambda: _link_best(run, ranked(run), saved.held_out))


def prune(run: Path, config: CheckpointConfig, held_out: str, last_finite: int | None) -> None:
    """`last_finite` is None once the run has ended well. Failing here is no reason to stop."""
    try:
        while (config.keep or config.keep_best) and not _prune(run, config, held_out, last_finite):
            pass
    except (OSError, UserError) as error:
        log.warning("Old checkpoints are not removed: %s.", first_line(error).rstrip("."))


def _prune(run: Path, config: CheckpointConfig, held_out: str, last_finite: int | None) -> bool:
    """False if a checkpoint to keep proved damaged: the caller must then choose again."""
    manifests = _manifests(run)
    ranking = _ranking(manifests)
    kept = _best(ranking, config.keep_best) + last_proven(run, last_finite or 0)
    for folder in filter(manifests.__contains__, kept):
        try:
            verify_once(folder)
        except Damaged as error:
            log.warning("%s", error)
            set_aside(folder)
            return False
    if config.keep_best:
        _link_best(run, ranking, held_out)
    for folder in list(manifests)[: -config.keep] if config.keep else []:
        if folder not in kept and not _leads_verdict(run, manifests[folder]):
            remove_folder(folder, CHECKPOINT_FILES)
            log.info("The checkpoint %s is pruned, since checkpoint.keep=%d.", folder, config.keep)
    return True


def _leads_verdict(run: Path, manifest: Manifest) -> bool:
    verdict = read_verdict(run)
    return bool(verdict and verdict.leader and verdict.leader.matches(manifest))


def _link_best(run: Path, ranking: Ranking, held_out: str) -> None:
    link = run / CHECKPOINTS / BEST
    if link.is_symlink():
        made_by_mm = bool(step_of(link.readlink())) and len(link.readlink().parts) == 1
    else:
        made_by_mm = followed(link) != link
    if not made_by_mm and (link.exists() or link.is_symlink()):
        log.warning("%s is not a link that mm made, so it does not follow the best step.", link)
    elif held_out in ranking:
        with suppress(CannotWrite):  # the next save tries again
            _point(link, ranking[held_out][0][1].name)
    elif not followed(link).exists():
        remove_files([link])


def _point(link: Path, name: str) -> None:
    """Windows keeps links for administrators, and some file systems have none."""
    if sys.platform == "win32":
        remove_files(filter(Path.is_symlink, [link]))  # no file can replace a link to a folder
    else:
        with suppress(OSError):
            (scratch := scratch_in(link.parent)).symlink_to(name)
            scratch.replace(link)
            return
    with replacing(link) as scratch:
        scratch.write_text(name, encoding="utf-8")
