"""The steps of `mm prepare`, in order."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from filelock import FileLock, Timeout

from mm import device
from mm.common.errors import UserError
from mm.common.files import make_folder
from mm.common.migrations import looked_like
from mm.common.outputs import remove_scratch
from mm.common.progress import Progress, silent
from mm.common.runs import LOCK, PREPARED
from mm.config.conditions import LOSS_MASK
from mm.config.data import DataConfig
from mm.data.sources.files import Files
from mm.data.sources.manifests import tidy_path
from mm.distributed.world import connect
from mm.loading.config import Config
from mm.prepare import added, subjects
from mm.prepare.additions import Additions
from mm.prepare.analysis import Analysis
from mm.prepare.captioner import Captioner
from mm.prepare.made import FOLDERS
from mm.prepare.manifest import Manifest
from mm.prepare.options import Options
from mm.prepare.report import report
from mm.prepare.rows import CONTROL, SPEECH, Key, Place, Row
from mm.prepare.scanning import scan
from mm.prepare.selection import Clip, Fit, select
from mm.prepare.sharing import Ranks
from mm.prepare.sides import choose_sides
from mm.prepare.sources import Source, earlier_sources, list_sources


def prepare(
    source: Path, config: Config, output: Path, options: Options, progress: Progress = silent
) -> None:
    data, work = config.data, output / PREPARED
    here = device.select(config.train.device if options.runs_models else "cpu")
    with ExitStack() as stack:
        world = stack.enter_context(connect(here, config.parallel.timeout_seconds))
        progress = progress if world.is_main else silent
        ranks = Ranks(world, progress)
        additions = Additions(options, config, output, ranks)
        world.on_main(additions.check)
        if options.captioner:
            world.on_main(lambda: Captioner(options, work / "captions").check())
        files = Files(progress=progress, rate=data.rate, whole_rows=True)
        sources = world.on_main(lambda: list_sources(source, output, data, files))
        manifest = world.on_main(lambda: _claim(output, data, stack))
        listed = {tidy_path(file.path) for file in sources}
        earlier = world.on_main(lambda: earlier_sources(manifest, listed, data.rate))
        fit = Fit(data.sized_at(output.absolute()) or data)
        found = scan([*sources, *earlier], work / "files", fit, options, world, progress)
        clips: list[Clip] = []  # only the main rank needs them
        world.on_main(lambda: clips.extend(_choose(found, manifest, fit, options)))

        def wanted(needs: Callable[[Row], bool]) -> list[Row]:
            """The rows for a step. The last step's model makes room first."""
            gc.collect()
            here.release_memory()
            return world.on_main(
                lambda: list(filter(needs, manifest.merge(_rows(clips, manifest, data), listed)[0]))
            )

        results: dict[str, dict[Place, str]] = {}
        if options.mask:
            boxes = additions.detect(wanted(lambda row: bool(row.path)))
            subjects.note(clips, boxes, manifest, options.labels)
            results[LOSS_MASK] = additions.mask(wanted(partial(added.lacks, LOSS_MASK)), boxes, fit)
        else:
            subjects.drop_as_before(clips, manifest)
        if options.control:
            results[CONTROL] = additions.control(wanted(partial(added.lacks, CONTROL)), fit)
        if options.transcriber:
            results[SPEECH] = additions.transcribe(wanted(added.may_speak))
        captions: dict[Place, str] = {}
        if options.captioner:
            captions = _captions(wanted(_needs_caption), options, output, data, ranks)

        def finish() -> None:
            fresh = _rows(clips, manifest, data)
            rows, removed = manifest.merge(fresh, listed)  # again: it may have been edited since
            _fill_in((*fresh, *rows, *manifest.written.values()), captions, data.default_caption)
            if results or manifest.added.rows:
                manifest.added.drop_stale(rows, output, data.rate)
            added.put_in(rows, results, [*fresh, *removed, *manifest.written.values()])
            manifest.write(rows, fresh, removed)
            report(sources, clips, rows, output, data, {*results, *manifest.added.kinds})

        world.on_main(finish)


def _claim(output: Path, data: DataConfig, stack: ExitStack) -> Manifest:
    Manifest.check_folder(output)
    make_folder(output / PREPARED, "--output")
    try:
        stack.enter_context(FileLock(output / PREPARED / LOCK, timeout=0))
    except Timeout:
        raise UserError(f"Another job is preparing {output}. Stop it, or wait for it.") from None
    for folder in (output, output / PREPARED, *(output / name for name in FOLDERS.values())):
        remove_scratch(folder)
    manifest = Manifest(output, data.encoding)
    manifest.read()  # so that a bad edit shows before the long work
    return manifest


def _choose(
    found: Sequence[tuple[Source, Analysis | str]], manifest: Manifest, fit: Fit, options: Options
) -> list[Clip]:
    """The spans of this SOURCE, each kept on one side or dropped. The record is told of them."""
    clips = select(found, manifest.read(), fit, options)
    current = [clip for clip in clips if not clip.source.earlier]
    manifest.follow_moves({clip.source.path: clip.identity for clip in current if not clip.reason})
    if options.held_out not in (None, manifest.share):
        manifest.share = options.held_out
        manifest.sides = {}
    manifest.sides |= choose_sides(clips, manifest.sides, manifest.share)
    spans = defaultdict(list)
    for source, _ in found:
        spans[tidy_path(source.path)].append(source.media.span)
    manifest.source_spans |= spans
    return current


def _rows(clips: Sequence[Clip], manifest: Manifest, data: DataConfig) -> list[Row]:
    """The manifest as it would be without anyone's edits."""
    rows: dict[Key, Row] = {}
    for clip in (clip for clip in clips if not clip.reason):
        for captions, cells in clip.source.rows:
            path, held_out = clip.source.path, bool(clip.held_out)
            row = Row(path, clip.span, captions, held_out, identity=clip.identity, more=cells)
            while row.key in rows:
                row.variant += 1
            rows[row.key] = row
            before = manifest.written.get(row.key)
            if captions or not before or before.origin == "you":
                continue
            if before.identity == clip.identity or looked_like(before.identity, clip.colours):
                replaced = before.origin == "default" and data.default_caption is not None
                row.captions = [] if replaced else before.captions
                row.origin = before.origin
    return list(rows.values())


def _needs_caption(row: Row) -> bool:
    if not row.path or row.origin == "emptied":
        return False
    return not row.captions or row.origin != "you"


def _captions(
    rows: Sequence[Row], options: Options, output: Path, data: DataConfig, ranks: Ranks
) -> dict[Place, str]:
    captioner = Captioner(options, output / PREPARED / "captions")
    return ranks.each(
        "caption", rows, lambda row: captioner(row.path, row.media(output, data.rate))
    )


def _fill_in(
    rows: Iterable[Row], captions: Mapping[Place, str], default_caption: str | None
) -> None:
    by_span = {(key[0], span[:2]): text for (key, span), text in captions.items()}
    default = (default_caption or "").strip()
    for row in filter(_needs_caption, rows):
        if text := by_span.get((row.file, row.span[:2])):
            row.captions, row.origin = [text], "model"
        elif not row.captions and default:
            row.captions, row.origin = [default], "default"
