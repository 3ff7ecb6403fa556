"""index.html: the report as a table, plots and a grid of videos. It has no script."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import PurePath
from typing import Any

from mm.common.pages import page
from mm.evaluation import plots, wording
from mm.evaluation.metrics import METRICS
from mm.evaluation.plots import Point, Series
from mm.evaluation.wording import Report

_COLUMNS = 8  # of videos. If there is room, each model shows two seeds
_STYLE = """
.scroll { overflow-x: auto; }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; }
th, td { padding: .4rem .6rem; border-bottom: 1px solid #8884; text-align: left;
  vertical-align: top; }
th { overflow-wrap: break-word; }
th small { font-weight: normal; }
td { font-size: .93em; white-space: nowrap; }
tr > :first-child { position: sticky; left: 0; z-index: 1; background: Canvas;
  min-width: min(11rem, 30vw); overflow-wrap: anywhere; }
.videos tr > :first-child { width: 14rem; font-weight: normal; }
.videos th div { max-height: 12rem; overflow-y: auto; white-space: pre-wrap; }
.clear { opacity: 1; font-weight: 600; }
.note { padding: .4rem .7rem; border-left: 4px solid #e8730c; background: #e8730c1a; }
video { width: min(9rem, 28vw); margin-right: 2px; vertical-align: top; background: #8883; }
.wide video { width: min(15rem, 55vw); }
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
    return page("Evaluation", _STYLE) + "\n".join(_body(report)) + "\n"


def _body(report: Report) -> Iterator[str]:
    settings, models, prompts = report["settings"], report["models"], report["prompts"]
    metrics = [name for name in METRICS if any(model[name] is not None for model in models)]
    size = settings["measured_at"]
    summary = (
        f"{len(prompts)} prompts with {len(prompts[0]['seeds'])} seed(s) each, against "
        f"{settings['real_clips']} real clips of {settings['data']}. The features are those of "
        f"{settings['features']}, on clips of {size['frames']}x{size['height']}x{size['width']}."
    )
    yield f"<p>{escape(summary)} <a href='#videos'>To the videos</a></p>"
    yield from (f"<p><b>{escape(line)}</b></p>" for line in wording.verdicts(report))
    yield from (f'<p class="note">{escape(note)}</p>' for note in report["notes"])
    yield "<h2>Figures</h2><p>Each has its 95% interval. Beneath it is its difference from model"
    yield "1, paired by prompt. The intervals cover other prompts and seeds, not other runs.</p>"
    yield from _figures(report, metrics)
    yield from _plots(report, metrics)
    style = "wide" if size["width"] > size["height"] else ""
    yield f'<div class="{style}"><h2 id="videos">Videos</h2>'
    yield from _videos(report)
    yield from _copies(report)
    yield "</div><h2>What the figures mean</h2><dl>"
    yield from (
        f"<dt>{METRICS[n].title}</dt><dd>{escape(METRICS[n].meaning)}</dd>" for n in metrics
    )
    yield "</dl>"


def _table(heads: Sequence[str], rows: Sequence[Sequence[str]], kind: str = "") -> Iterator[str]:
    """The cells are HTML. A row's first one is its heading."""
    yield f'<div class="scroll"><table class="{kind}">'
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
    by_noise = [
        Series(
            name, plots.colour(n), [Point(*entry.values()) for entry in model["val_loss_by_noise"]]
        )
        for n, (model, name) in enumerate(zip(models, names, strict=True))
    ]
    if any(series.points for series in by_noise):
        yield f'<h2>By noise level</h2>{plots.legend(by_noise)}<div class="plots">'
        yield (
            plots.plot(METRICS["val_loss"].title, "noise, where 1 is all noise", by_noise)
            + "</div>"
        )


def _video(source: str | None) -> str:
    if not source:
        return ""
    player = (
        f'<video autoplay muted loop playsinline loading="lazy" src="{escape(source)}"></video>'
    )
    return f'<a href="{escape(source)}">{player}</a>'


def _videos(report: Report) -> Iterator[str]:
    """One row a prompt, however many clips have it as their caption."""
    first = {row["prompt"]: row for row in reversed(report["prompts"])}
    seeds = 2 if 2 * len(report["models"]) < _COLUMNS else 1
    has_real = any(row["real"] for row in first.values())
    rows = [
        [
            f'<div dir="auto">{escape(prompt)}</div>',
            *[_video(first[prompt]["real"])] * has_real,
            *("".join(map(_video, videos[:seeds])) for videos in first[prompt]["videos"]),
        ]
        for prompt in dict.fromkeys(row["prompt"] for row in report["prompts"])
    ]
    heads = ["Prompt", *["Real clip"] * has_real, *map(escape, wording.names(report))]
    return _table(heads, rows, "videos")


def _copies(report: Report) -> Iterator[str]:
    rows = [
        [
            f"{escape(name)}<small>{closest['distance']:.3g} from "
            f"{escape(PurePath(closest['training_clip']).name)}</small>",
            *(_video(closest[key]) for key in ("sample", "video")),
        ]
        for model, name in zip(report["models"], wording.names(report), strict=True)
        if (closest := model["closest"])
    ]
    if rows:
        yield "<h2>Closest to a training clip</h2>"
        yield from _table(["Model", "Its sample", "The training clip"], rows, "videos")
