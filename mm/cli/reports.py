"""What the reporting commands print."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from mm import __version__
from mm.cli.doctor import Finding
from mm.common.errors import some
from mm.common.files import GIB
from mm.common.terminal import command_line
from mm.config.conditions import AUDIO_FILE, LOSS_MASK
from mm.device import Device

if TYPE_CHECKING:
    from mm.data.check import Report
    from mm.data.stages import Stage
    from mm.importing.imported import Imported
    from mm.planning.fit import Estimate
    from mm.planning.memory import TrainingMemory
    from mm.planning.plan import Plan
    from mm.recipes.vae.search import Candidate

_FILE_NOUNS = {LOSS_MASK: "loss mask", AUDIO_FILE: "sound"}
_ROWS, _LINES = 15, 100
_SIZES = ("replicate", "shard", "pp", "vpp", "tp", "cp")


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(cell)) for cell in column) for column in zip(*rows, strict=True)]
    lines = ("  ".join(f"{c!s:>{w}}" for c, w in zip(row, widths, strict=True)) for row in rows)
    return "\n".join(lines)


def imported(result: "Imported", output: Path) -> str:
    start = f"starts from the preset {result.preset}" if result.preset else "names no model"
    lines = [f"Wrote {output}, which {start}."]
    for heading, items in (("Not found:", result.missing), ("Not carried over:", result.left_out)):
        if items:
            lines += [heading, *_capped([f"  {item}" for item in items])]
    lines += [*result.advice, *result.commands]
    if result.problem:
        lines.append(f"It does not load yet. {result.problem}")
    return "\n".join(lines)


def check(report: "Report", as_json: bool) -> str:
    if as_json:
        return json.dumps(report.as_json())
    dataset, counts = report.dataset, report.dataset.counts()
    listed = {shape for sized in dataset.config.sizings.values() for shape in sized.listed_buckets}
    shown = [
        ("x".join(map(str, shape)), counts.get(shape, 0))
        for shape in dataset.shapes
        if shape in counts or shape in listed
    ]
    pairs = f", of {dataset.samples} pair(s)" if dataset.config.pairs else ""
    lines = [
        f"{len(dataset) - len(report.failed)} usable clip(s), {len(report.skipped)} skipped; "
        f"{report.decoded} decoded in full, at {dataset.config.rate:g} fps.",
        table([("bucket", "clips"), *shown]),
        *_sources(report),
        f"{report.steps_per_epoch} step(s) per epoch{pairs}.",
        *(f"Stage {number}: {stage}." for number, stage in enumerate(report.stages, 1)),
        *filter(None, [dataset.describe_coverage()]),
        *(
            f"{count} clip(s) name a {_FILE_NOUNS.get(kind, kind)} file"
            + ("." if kind in dataset.listing.pairing.kinds else ", which this job does not use.")
            for kind, count in report.condition_counts.items()
        ),
        *(
            [f"{len(report.held_out)} more clip(s) are held out for validation."]
            if report.held_out
            else []
        ),
        *_capped([f"Skipped {media.name}: {reason}." for media, reason in report.skipped]),
    ]
    if sound := report.sound:
        lines.append(str(sound))
        lines += _capped([f"  No sound in {media.name}: {why}." for media, why in sound.without])
    if report.truncated is None:
        lines.append("Caption lengths are not checked: that needs the model's tokenizer.")
    else:
        lines.append(f"{len(report.truncated)} caption(s) will be truncated.")
        cut = [f"  {name}: {n} tokens, limit {most}" for name, n, most in report.truncated]
        lines += _capped(cut)
    if report.sheet:
        lines.append(f"Contact sheet: {report.sheet}")
    return "\n".join(lines).encode(errors="replace").decode()  # file names need not be Unicode


def _sources(report: "Report") -> list[str]:
    """A line for each dataset, and one about folders that kohya's trainers would repeat."""
    from mm.data.stages import describe_shapes

    lines = []
    for index, source in enumerate(report.sources):
        facts = [f"{source.clips} clip(s)"]
        if source.repeats > 1:
            facts.append(f"{source.repeats} repeats")
        digits = 2 if 0 < min(source.share, 1 - source.share) < 0.01 else 0
        facts.append(f"{source.share:.{digits}%} of the samples")
        if source.loss_weight != 1:
            facts.append(f"loss weight {source.loss_weight:g}")
        if report.dataset.sources[index].has_sizes and source.buckets:
            facts.append(f"at {describe_shapes(source.buckets)}")
        lines.append(f"Source {index}, {source.path}: {', '.join(facts)}.")
    lines = _capped(lines)
    if folders := report.numbered_folders:
        names = some([folder.name for folder in folders], 3)
        command = command_line(
            ["mm", "import", folders[0].parent.as_posix(), "--output", "config.yaml"]
        )
        lines.append(
            f"kohya's trainers take repeats from folder names such as {names}. "
            f"Here a folder's name changes nothing. Set data.path.N.repeats, or run: {command}"
        )
    return lines


def _capped(lines: list[str]) -> list[str]:
    more = len(lines) - _LINES
    return [*lines[:_LINES], f"... and {more} more"] if more > 0 else lines


def search(found: Sequence["Candidate"]) -> str:
    rows: list[Sequence[object]] = [("time", "space", "parameters", "GiB", *found[0].settings)]
    for settings, (_, temporal, spatial), parameters, memory in found:
        costs = (f"{parameters:,}", f"{memory / GIB:.2f}")
        rows.append((temporal, spatial, *costs, *settings.values()))
    keys = [f"vae.architecture.{key}={value}" for key, value in found[0].settings.items()]
    return f"{table(rows)}\nLargest: {command_line(keys)}"


def doctor(device: Device, findings: Sequence[Finding]) -> str:
    failed = sum(not finding.passed for finding in findings)
    obstacle = device.compile_obstacle()
    return "\n".join(
        [
            f"mm {__version__}, torch {torch.__version__}",
            f"Device: {device.describe()}; collectives: {device.backend}",
            f"Jobs run uncompiled, since {obstacle}." if obstacle else "Jobs can be compiled.",
            *(
                f"{name} cannot be used, since {why}." if why else f"{name} can be used."
                for name, why in device.optional_kernels().items()
            ),
            *(f"{'ok' if f.passed else 'FAILED':7}{f.name:30}{f.detail}" for f in findings),
            f"{failed} check(s) failed: do not train here." if failed else "All checks passed.",
        ]
    )


def _row(e: "Estimate") -> dict[str, Any]:
    from mm.planning.memory import PARTS

    memory = e.memory
    return {name: e.layout.sizes[name] for name in _SIZES} | {
        "recompute": e.most_recompute,
        "fits": e.fits,
        "step_seconds": e.seconds,
        "memory_gb": memory.peak / GIB,
        "host_gb": e.host / GIB,
        "settings": e.overrides,
        "breakdown": {part: memory.phases[memory.phase].get(part, 0) / GIB for part in PARTS},
        "phases": {phase: memory.total(phase) / GIB for phase in memory.phases},
    }


def plan(found: "Plan", as_json: bool) -> str:
    from mm.planning.stages import seconds_by_stage

    job, cluster, estimates = found
    best = estimates[0]
    stages = seconds_by_stage(job, best, cluster) if best.fits else []
    if as_json:
        records = list(map(_row, estimates))
        if stages:
            records[0]["stages"] = [s.as_json() | {"step_seconds": each} for s, each in stages]
        return json.dumps(records)
    rows: list[Sequence[object]] = [
        (*_SIZES, "full/selective/none", "GiB/device", "GiB/host", "s/step", "fits")
    ]
    for e in estimates[:_ROWS]:
        modes = "{full}/{selective}/{none}".format_map(e.recompute)
        figures = (f"{e.memory.peak / GIB:.1f}", f"{e.host / GIB:.1f}", f"{e.seconds:.3g}")
        sizes = (e.layout.sizes[name] for name in _SIZES)
        rows.append((*sizes, modes, *figures, "yes" if e.fits else "no"))
    if best.fits:
        parts = (f"{n} {gib:.1f}" for n, gib in _row(best)["breakdown"].items() if gib >= 0.05)
        advice = [
            f"Fastest: {' '.join([best.layout.overrides(), *best.overrides])}",
            f"Its peak ({best.memory.phase}), in GiB: {', '.join(parts) or 'under 0.1'}.",
            *_stage_times(stages),
        ]
    else:
        advice = [f"None fits. {found.why_none_fits()}"]
    return "\n".join(
        [
            f"{sum(e.fits for e in estimates)} of {len(estimates)} valid layouts fit "
            f"{cluster.devices} device(s) of {cluster.memory_gb:g} GiB, at a global batch of "
            f"{job.config.train.global_batch_size}.",
            table(rows),
            *advice,
            *_preserving(job, best),
            "These are estimates. A layout fits within 90% of a device, and counts its blocks by",
            f"recompute. Time: FLOPs at {cluster.tflops:g} TFLOP/s, the pipeline bubble, and "
            "exchanges at",
            f"{cluster.node_bandwidth:g} GB/s in a machine and "
            f"{cluster.network_bandwidth:g} GB/s between. Encoding is not counted.",
        ]
    )


def _preserving(job: "TrainingMemory", best: "Estimate") -> list[str]:
    from mm.loading.preserve import GENERATION_STEPS

    if not job.config.preserve.weight:
        return []
    trained, plain = job.passes(best.layout)
    lines = [
        f"With preserve.weight, a sample takes {trained:.3g} pass(es) with gradients and "
        f"{plain:.3g} without, on average."
    ]
    if shape := job.base_clip:
        lines += [
            f"That includes the base's own clips of {'x'.join(map(str, shape))}, which are each "
            f"{job.samples_per_base_clip:.3g} times a sample's work.",
            f"It first generates {job.config.preserve.clips} of them, in up to {GENERATION_STEPS} "
            "sampling steps each.",
        ]
    return lines


def _stage_times(stages: Sequence[tuple["Stage", float]]) -> list[str]:
    if not stages:
        return []
    hours = sum(len(stage.steps) * seconds for stage, seconds in stages) / 3600
    return [
        f"The table is for the largest size. With its stages, the run takes {hours:.3g} hours:",
        *(f"  {stage}, {seconds:.3g} s/step" for stage, seconds in stages),
    ]


def evaluation(report: Mapping[str, Any]) -> str:
    from mm.evaluation import wording

    verdict = report["verdict"]
    reasons = (reason for reason in verdict["reasons"] if reason != verdict["answer"])
    answer = [verdict["answer"], *(f"- {reason}" for reason in reasons)]
    if command := report.get("export_command"):
        answer.append(f"{wording.export_heading(report)}: {command}")
    shown = ("val_loss", "distance", "diversity", "nearest_distance")
    holders = zip(
        [*wording.names(report), "real clips"], [*report["models"], report["real"]], strict=True
    )
    rows = [(name, *(wording.figure(entry, key) for key in shown)) for name, entry in holders]
    figures = table([("model", *shown), *([c.replace("±", "+-") for c in row] for row in rows)])
    return "\n\n".join(filter(None, ["\n".join(answer), _verdict_table(report), figures]))


def _verdict_table(report: Mapping[str, Any]) -> str:
    """Empty where no model was judged against a base."""
    from mm.evaluation import wording

    figures = report["verdict"]["figures"]
    rows = []
    for entry, judged in zip(wording.entries(report), report["verdict"]["judged"], strict=True):
        values = (
            wording.judged_figure(judged, n, about["share"])[0] for n, about in figures.items()
        )
        rows.append((entry.label, *values, entry.standing))
    heads = ("model", *figures, "verdict")
    return table([heads, *rows]) if rows else ""
