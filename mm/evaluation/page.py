"""index.html: the answer and its reasons, then the videos, and then the figures."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import PurePath
from typing import Any

from mm.common.pages import page
from mm.evaluation import player, plots, wording
from mm.evaluation.metrics import METRICS
from mm.evaluation.player import Column
from mm.evaluation.plots import Point, Series
from mm.evaluation.wording import Report

_SEEDS = 2  # of each prompt that are shown
_OPEN_ROWS = 3  # of each kind. The others are folded away, so that the figures stay within reach
_KINDS = {
    "subject": (
        "The subject",
        "Every model has the same seeds. A row plays in step, and scrolls sideways.",
    ),
    "other": (
        "Other subjects",
        "These prompts lack the trigger, so they should look as the base's do.",
    ),
}
_STYLE = """
:root { --best: #1b9e77; --tied: #b38f00; }
.answer { margin: .75rem 0; padding: .6rem .9rem; border-left: 6px solid #888; background: #8882;
  font-size: 1.25rem; font-weight: 600; }
.answer.winner { border-color: var(--best); }
.answer.tie { border-color: var(--tied); }
.answer, .reasons, .note { max-width: 60rem; }
.reasons { padding-left: 1.3rem; }
code { padding: .1rem .3rem; background: #8882; user-select: all; }
h3 { margin: 1.25rem 0 .5rem; font-size: 1rem; }
h3 small { font-weight: normal; }
summary { margin-bottom: .75rem; cursor: pointer; }
.best small, .tied small { opacity: 1; font-weight: 600; }
tr:has(.best), tr:has(.best) > th { background: color-mix(in srgb, var(--best) 18%, Canvas); }
.faults { width: min(22rem, 55vw); white-space: normal; }
.faults p { margin: 0 0 .25rem; }
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .4rem .6rem; border-bottom: 1px solid #8884; text-align: left;
  vertical-align: top; }
th { overflow-wrap: break-word; }
th small { font-weight: normal; }
td { font-size: .93em; white-space: nowrap; }
tr > :first-child { position: sticky; left: 0; z-index: 1; background: Canvas;
  min-width: min(11rem, 30vw); overflow-wrap: anywhere; }
.clear { opacity: 1; font-weight: 600; }
.note { padding: .4rem .7rem; border-left: 4px solid #e8730c; background: #e8730c1a; }
.plots { display: grid; gap: 1rem;
  grid-template-columns: repeat(auto-fill, minmax(min(19rem, 100%), 1fr)); }
figure { margin: 0; }
svg { width: 100%; font-size: 11px; text-anchor: middle; stroke-width: 1.5; }
text { fill: currentColor; }
.rule { stroke: #8884; stroke-width: 1; }
.legend { display: flex; flex-wrap: wrap; gap: .2rem 1rem; }
.legend i { display: inline-block; width: .7em; height: .7em; margin-right: .35em; }
dt { margin-top: .4rem; font-weight: 600; }
dd { margin: 0; }
"""


def render(report: Report) -> str:
    size = report["settings"]["measured_at"]
    width = 15 if size["width"] > size["height"] else 11
    shape = size["width"] / size["height"]
    style = f"{_STYLE}{player.STYLE}:root {{ --video-shape: {shape}; --video-width: {width}rem; }}"
    body = (*_answer(report), *_videos(report), *_verdict_table(report), *_all_figures(report))
    return page("Evaluation", style, player.SCRIPT) + "\n".join(body) + "\n"


def _answer(report: Report) -> Iterator[str]:
    verdict = report["verdict"]
    yield f'<p class="answer {escape(verdict["outcome"])}">{escape(verdict["answer"])}</p>'
    yield '<ul class="reasons">'
    reasons = (reason for reason in verdict["reasons"] if reason != verdict["answer"])
    yield from (f"<li>{escape(reason)}</li>" for reason in reasons)
    yield "</ul>"
    if command := report.get("export_command"):
        yield f"<p>{wording.export_heading(report)}: <code>{escape(command)}</code></p>"
    notes = (note for note in report["notes"] if note not in verdict["reasons"])
    yield from (f'<p class="note">{escape(note)}</p>' for note in notes)


def _videos(report: Report) -> Iterator[str]:
    yield '<h2 id="videos">Videos</h2>'
    verdict = report["verdict"]
    entries = wording.entries(report)
    if not verdict["videos"]:
        models = wording.model_entries(report)
        yield from _folded(_rows(report["prompts"], models), "prompts")
    for kind, (title, advice) in _KINDS.items():
        if prompts := [prompt for prompt in verdict["videos"] if prompt["kind"] == kind]:
            yield f"<h3>{title}<small>{advice}</small></h3>"
            yield from _folded(_rows(prompts, entries), "prompts")
    if copies := list(_copies(report)):
        yield "<h3>Closest to a training clip</h3>"
        yield from _folded(copies, "models", shown=1)


def _rows(prompts: Sequence[Mapping[str, Any]], entries: Sequence[wording.Entry]) -> list[str]:
    """One row a prompt, however many clips have it as their caption.

    The base and the leader come first, so that even a phone shows them side by side.
    """
    rows = dict[str, str]()
    ordered = wording.by_standing(entries)
    for prompt in prompts:
        columns = [
            Column(
                entry.label, prompt["videos"][entry.place][:_SEEDS], entry.standing, entry.status
            )
            for entry in ordered
        ]
        if any(column.links for column in columns):
            columns.insert(2, Column("Real clip", [prompt["real"]] if prompt["real"] else []))
            rows.setdefault(prompt["prompt"], player.row(prompt["prompt"], columns))
    return list(rows.values())


def _copies(report: Report) -> Iterator[str]:
    for entry in wording.by_standing(wording.model_entries(report), base_first=False):
        if closest := report["models"][entry.place]["closest"]:
            clip = PurePath(closest["training_clip"]).name
            columns = [
                Column("Its sample", [closest["sample"]], entry.standing, entry.status),
                Column("The training clip", [closest["video"]]),
            ]
            yield player.row(
                f"{entry.label}: distance {closest['distance']:.3g} from {clip}", columns
            )


def _folded(rows: Sequence[str], noun: str, shown: int = _OPEN_ROWS) -> Iterator[str]:
    yield from rows[:shown]
    if rest := rows[shown:]:
        yield f"<details><summary>More {noun} ({len(rest)})</summary>{''.join(rest)}</details>"


def _verdict_table(report: Report) -> Iterator[str]:
    verdict = report["verdict"]
    if not verdict["judged"]:
        return
    figures = verdict["figures"]
    rows = []
    for entry, judged in zip(wording.entries(report), verdict["judged"], strict=True):
        remark = f"<small>{escape(entry.standing)}</small>"
        head = f'<div class="{escape(entry.status)}">{escape(entry.label)}{remark}</div>'
        faults = "".join(f"<p>{escape(fault['text'])}</p>" for fault in judged["faults"])
        cells = [f'<div class="faults">{faults or "-"}</div>', str(judged["prompts"])]
        for name, about in figures.items():
            value, interval = wording.judged_figure(judged, name, about["share"])
            cells.append(f"{value}<small>{interval}</small>")
        rows.append([head, *cells])
    yield "<h2>The verdict's figures</h2><p>Beneath each is its interval.</p>"
    titles = (escape(about["title"]) for about in figures.values())
    yield from _table(["Model", "Faults", "Prompts", *titles], rows)
    yield from _meanings({about["title"]: about["meaning"] for about in figures.values()})


def _meanings(by_title: Mapping[str, str]) -> Iterator[str]:
    yield "<dl>"
    for title, meaning in by_title.items():
        yield f"<dt>{escape(title)}</dt><dd>{escape(meaning)}</dd>"
    yield "</dl>"


def _all_figures(report: Report) -> Iterator[str]:
    settings, models, prompts = report["settings"], report["models"], report["prompts"]
    metrics = [name for name in METRICS if any(model[name] is not None for model in models)]
    size = settings["measured_at"]
    summary = (
        f"{len(prompts)} prompts with {len(prompts[0]['seeds'])} seed(s) each, against "
        f"{settings['real_clips']} real clips of {settings['data']}. The features are those of "
        f"{settings['features']}, on clips of {size['frames']}x{size['height']}x{size['width']}."
    )
    yield f"<h2>Figures</h2><p>{escape(summary)}</p>"
    yield "<p>Each has its 95% interval. Beneath it is its difference from model 1, paired by"
    yield "prompt. The intervals cover other prompts and seeds, not other runs. Unlike the verdict,"
    yield "they are not corrected for the number of comparisons.</p>"
    yield from _figures(report, metrics)
    yield from _plots(report, metrics)
    yield "<h2>What the figures mean</h2>"
    yield from _meanings({METRICS[name].title: METRICS[name].meaning for name in metrics})


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """The cells are HTML. A row's first one is its heading."""
    yield '<div class="scroll"><table>'
    yield f"<tr>{''.join(f'<th>{head}</th>' for head in heads)}</tr>"
    for head, *cells in rows:
        yield f'<tr><th scope="row">{head}</th>{"".join(f"<td>{c}</td>" for c in cells)}</tr>'
    yield "</table></div>"


def _figures(report: Report, metrics: Sequence[str]) -> Iterator[str]:
    paired, rows = wording.differences(report), []

    def cell(number: int, model: Mapping[str, Any], metric: str) -> str:
        text = wording.figure(model, metric)
        if not number or model[metric] is None:
            return text
        if not (pair := paired.get((number, 0, metric))):
            return f"{text}<small>not comparable</small>"
        size = wording.with_margin(pair["difference"], pair["interval"], "+")
        if pair["within_noise"]:
            return f"{text}<small>{size}</small><small>within noise</small>"
        return f'{text}<small class="clear">{size}</small>'

    for number, (model, name) in enumerate(
        zip(report["models"], wording.names(report), strict=True)
    ):
        how = "{steps} steps, guidance {guidance}".format(**model["sampling"])
        if (step_cache := model["sampling"]["step_cache"]) != 1:
            how += f", step cache {step_cache:g}"
        sampled = sum(bool(prompt["videos"][number]) for prompt in report["prompts"])
        if sampled < len(report["prompts"]):
            how += f", only {sampled} prompt(s)"
        head = f"{escape(name)}<small>{escape(how)}</small>"
        rows.append([head, *(cell(number, model, metric) for metric in metrics)])
    rows.append(["Real clips", *(wording.figure(report["real"], metric) for metric in metrics)])
    heads = (f"{METRICS[name].title}<small>{METRICS[name].aim}</small>" for name in metrics)
    return _table(["Model", *heads], rows)


def _plots(report: Report, metrics: Sequence[str]) -> Iterator[str]:
    models, names, real = report["models"], wording.names(report), report["real"]
    runs = defaultdict[str, list[int]](list)
    for number, model in enumerate(models):
        runs[model["run"] or names[number]].append(number)
    over_steps = any(len({models[n]["step"] for n in members}) > 1 for members in runs.values())
    lines = list(runs.items()) if over_steps else [(name, [n]) for n, name in enumerate(names)]

    def series(metric: str) -> list[Series]:
        def point(holder: Mapping[str, Any], x: float | None) -> list[Point]:
            value = holder[metric]
            return [] if value is None else [Point(x, value, holder["intervals"][metric])]

        found = []
        for index, (run, numbers) in enumerate(lines):
            places = [(models[n], models[n]["step"] if over_steps else n + 1) for n in numbers]
            label = PurePath(run).name if len(numbers) > 1 else names[numbers[0]]
            found.append(Series(label, plots.colour(index), [p for o in places for p in point(*o)]))
        return [*found, Series("real clips", plots.REAL, point(real, None))]

    yield f"<h2>{'Over checkpoints' if over_steps else 'By model'}</h2>"
    yield plots.legend(series("distance")) + '<div class="plots">'
    axis = "step" if over_steps else "model"
    yield from (plots.plot(METRICS[name].title, axis, series(name)) for name in metrics)
    yield "</div>"
    yield from _by_noise(report)


def _by_noise(report: Report) -> Iterator[str]:
    """Of many models, it shows only as many as there are colours."""
    models = report["models"]
    entries = wording.by_standing(wording.model_entries(report))
    entries = [entry for entry in entries if models[entry.place]["val_loss_by_noise"]]
    series = []
    for index, entry in enumerate(entries[: plots.COLOUR_COUNT]):
        points = [Point(*level.values()) for level in models[entry.place]["val_loss_by_noise"]]
        series.append(Series(entry.label, plots.colour(index), points))
    if not series:
        return
    yield "<h2>By noise level</h2>"
    if len(entries) > len(series):
        yield f"<p>These are {len(series)} of {len(entries)} models. report.json has them all.</p>"
    plot = plots.plot(METRICS["val_loss"].title, "noise, where 1 is all noise", series)
    yield f'{plots.legend(series)}<div class="plots">{plot}</div>'
