"""The steps of `mm prepare`, in order."""

import logging
from collections import Counter
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout

from mm import device
from mm.common.errors import UserError
from mm.common.files import make_folder
from mm.common.outputs import remove_scratch
from mm.common.progress import Progress, silent
from mm.common.runs import LOCK, PREPARED
from mm.config.data import DataConfig
from mm.data.sources.files import Files
from mm.data.sources.manifests import tidy_path
from mm.distributed.world import World, connect
from mm.families.config import Config
from mm.media.base import ClipError
from mm.prepare.captioner import Captioner
from mm.prepare.manifest import Manifest, Row
from mm.prepare.options import Options
from mm.prepare.report import report
from mm.prepare.scanning import scan
from mm.prepare.selection import Clip, Fit, hold_out, originals, select
from mm.prepare.sources import list_sources

log = logging.getLogger(__name__)


def prepare(
    source: Path, config: Config, output: Path, options: Options, progress: Progress = silent
) -> None:
    data, work = config.data, output / PREPARED
    here = device.select(config.train.device if options.captioner else "cpu")
    with ExitStack() as stack:
        world = stack.enter_context(connect(here, config.parallel.timeout_seconds))
        progress = progress if world.is_main else silent
        captioner = Captioner(options, work / "captions") if options.captioner else None
        if captioner:
            world.on_main(captioner.check)
        files = Files(progress=progress, rate=data.rate)
        sources = world.on_main(lambda: list_sources(source, output, data, files))
        manifest = world.on_main(lambda: _claim(output, data, stack))
        found = scan(sources, work / "files", fit := Fit(data), options, world, progress)
        clips = select(found, fit, options) if world.is_main else []
        fresh = _rows(clips, manifest, data, options)
        listed = {tidy_path(one.path) for one in sources}
        captions: dict[tuple[str, object], str] = {}
        if captioner:
            wanted = world.on_main(lambda: _uncaptioned(manifest.merge(fresh, listed)[0]))
            captions = _caption(wanted, captioner, output, data, world, progress)

        def finish() -> None:
            rows, removed = manifest.merge(fresh, listed)  # again: it may have been edited since
            for row in (*fresh, *rows):
                if _needs_caption(row) and (text := captions.get((row.key[0], row.span[:2]))):
                    row.captions, row.origin = [text], "model"
                elif not row.captions and (text := (data.default_caption or "").strip()):
                    row.captions, row.origin = [text], "default"
            manifest.write(rows, fresh, removed)
            report(sources, clips, rows, output, data)

        world.on_main(finish)


def _claim(output: Path, data: DataConfig, stack: ExitStack) -> Manifest:
    Manifest.check_folder(output)
    make_folder(output / PREPARED, "--output")
    try:
        stack.enter_context(FileLock(output / PREPARED / LOCK, timeout=0))
    except Timeout:
        raise UserError(f"Another job is preparing {output}. Stop it, or wait for it.") from None
    for folder in (output, output / PREPARED):
        remove_scratch(folder)
    manifest = Manifest(output, data.encoding)
    manifest.merge([], ())  # so that a bad edit shows before the long work
    return manifest


def _rows(
    clips: Sequence[Clip], manifest: Manifest, data: DataConfig, options: Options
) -> list[Row]:
    """The manifest as it would be without anyone's edits."""
    kept = [clip for clip in clips if not clip.reason]
    if options.held_out not in (None, manifest.share):
        manifest.share, manifest.sides = options.held_out, {}
    groups = originals(clips)
    counts = Counter(groups[clip.source.path] for clip in kept)
    manifest.sides |= hold_out(counts, manifest.sides, manifest.share)
    rows = []
    for clip in kept:
        path, captions = clip.source.path, clip.source.captions
        row = Row(path, clip.span, captions, manifest.sides[groups[path]], identity=clip.identity)
        before = manifest.written.get(row.key)
        if not captions and before and before.origin != "you" and before.identity == row.identity:
            replaced = before.origin == "default" and data.default_caption is not None
            row.captions, row.origin = [] if replaced else before.captions, before.origin
        rows.append(row)
    return rows


def _needs_caption(row: Row) -> bool:
    return not row.captions or row.origin != "you"


def _uncaptioned(rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if row.path and _needs_caption(row)]


def _caption(
    rows: Sequence[Row],
    captioner: Captioner,
    output: Path,
    data: DataConfig,
    world: World,
    progress: Progress,
) -> dict[tuple[str, object], str]:
    def share() -> dict[tuple[str, object], str]:
        captions: dict[tuple[str, object], str] = {}
        mine = rows[world.rank :: world.size]
        for done, row in enumerate(mine):
            progress("caption", done * world.size, len(rows))
            try:
                captions[row.key[0], row.span[:2]] = captioner(
                    row.path, row.media(output, data.rate)
                )
            except (ClipError, FileNotFoundError) as error:
                log.warning("Cannot caption %s", error)
        progress("caption", len(rows), len(rows))
        return captions

    return {key: text for own in world.everywhere(share) for key, text in own.items()}
