"""Line plots with intervals, as inline SVG."""

import math
from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 340, 210, 50, 16, 8, 38
_COLOURS = ("#2f7ed8", "#e8730c", "#1b9e77", "#c0399b", "#8a63d2", "#b38f00", "#d7301f", "#17a2b8")
COLOUR_COUNT = len(_COLOURS)
_MOST_TICKS = 6


class Point(NamedTuple):
    x: float | None  # None for a level line
    y: float
    interval: Sequence[float] | None


class Series(NamedTuple):
    label: str
    colour: str
    points: Sequence[Point]


REAL = "#888"


def colour(index: int) -> str:
    return _COLOURS[index % COLOUR_COUNT]


def legend(series: Sequence[Series]) -> str:
    keys = (f'<span><i style="background:{s.colour}"></i>{escape(s.label)}</span>' for s in series)
    return f'<p class="legend">{"".join(keys)}</p>'


def plot(title: str, axis: str, series: Sequence[Series]) -> str:
    points = [point for curve in series for point in curve.points]
    xs = sorted({point.x for point in points if point.x is not None}) or [0]
    ticks = _ticks([y for point in points for y in (point.y, *(point.interval or ()))])
    room = (xs[-1] - xs[0]) * 0.05 or 1

    def across(x: float) -> float:
        share = (x - xs[0] + room) / (xs[-1] - xs[0] + 2 * room)
        return round(_LEFT + share * (_WIDTH - _LEFT - _RIGHT), 1)

    def down(y: float) -> float:
        share = (ticks[-1] - y) / (ticks[-1] - ticks[0])
        return round(_TOP + share * (_HEIGHT - _TOP - _BOTTOM), 1)

    def shapes() -> Iterator[str]:
        level = f"M{_LEFT} {{}}H{_WIDTH - _RIGHT}".format
        for y in ticks:
            yield f'<path class="rule" d="{level(down(y))}"/>'
            yield f'<text x="{_LEFT - 5}" y="{down(y) + 4}" text-anchor="end">{y:.4g}</text>'
        for x in xs[:: math.ceil(len(xs) / _MOST_TICKS)]:
            yield f'<text x="{across(x)}" y="{_HEIGHT - _BOTTOM + 15}">{x:g}</text>'
        yield f'<text x="{(_WIDTH + _LEFT - _RIGHT) / 2}" y="{_HEIGHT - 5}">{escape(axis)}</text>'
        for curve in series:
            colour = curve.colour
            yield f'<g stroke="{colour}" fill="{colour}"><title>{escape(curve.label)}</title>'
            placed = sorted((across(p.x), down(p.y)) for p in curve.points if p.x is not None)
            yield f'<polyline fill="none" points="{" ".join(f"{x},{y}" for x, y in placed)}"/>'
            yield from (f'<circle cx="{x}" cy="{y}" r="2.5"/>' for x, y in placed)
            for place, y, interval in curve.points:
                low, high = map(down, interval or (y, y))
                if place is None:
                    yield f'<path stroke="none" opacity=".15" d="{level(low)}V{high}H{_LEFT}z"/>'
                    yield f'<path stroke-dasharray="4 3" d="{level(down(y))}"/>'
                else:
                    yield f'<path d="M{across(place)} {low}V{high}"/>'
            yield "</g>"

    drawn = f'<svg role="img" viewBox="0 0 {_WIDTH} {_HEIGHT}">{"".join(shapes())}</svg>'
    return f"<figure><figcaption>{escape(title)}</figcaption>{drawn}</figure>"


def _ticks(values: Sequence[float]) -> list[float]:
    """A few round numbers that enclose the values."""
    low, high = min(values), max(values)
    rough = max(high - low, 1e-3 * abs(high), 1e-9) / 4
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough * (1 - 1e-9))
    first = math.floor(low / step)
    return [step * n for n in range(first, max(math.ceil(high / step), first + 1) + 1)]
