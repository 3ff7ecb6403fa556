"""The smallest sets of changes with which a job fits."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import combinations, product
from typing import Any

from mm.config.values import Shape
from mm.families.spec import ModelSpec

Values = dict[str, Any]  # by config key
Change = Sequence[Values]  # its degrees, from the mildest to the one that saves the most


def smallest_sets(
    changes: Sequence[Change],
    fits: Callable[[Values], bool],
    may_fit: Callable[[Values], bool],
    base: Values,
) -> Iterator[Values]:
    """Each set of the fewest changes that fits on top of `base`, in its mildest degrees.

    `may_fit` is the cheaper test. It holds wherever `fits` does, and no further change or higher
    degree makes it fail.
    """

    def merged(parts: Iterable[Values]) -> Values:
        return base | {key: value for part in parts for key, value in part.items()}

    def hopeful(chosen: Iterable[int]) -> bool:
        return may_fit(merged(changes[index][-1] for index in sorted(chosen)))

    every = set(range(len(changes)))
    if not hopeful(every):
        return
    needed = {index for index in every if not hopeful(every - {index})}
    optional = sorted(every - needed)
    for count in range(len(optional) + 1):
        found = False
        for further in combinations(optional, count):
            if not hopeful(chosen := sorted({*needed, *further})):
                continue
            tries = map(merged, product(*(changes[index] for index in chosen)))
            values = next((each for each in tries if may_fit(each) and fits(each)), None)
            if values is not None:
                found = True
                yield values
        if found:
            return


def remedies(
    changes: Sequence[Change],
    last_resort: Change,
    fits: Callable[[Values], bool],
    may_fit: Callable[[Values], bool],
    base: Values,
) -> Iterator[Values]:
    """The smallest sets of `changes`, and then one with the last resort, if that saves any.

    The last resort is searched apart, so that it cannot hide those sets by being shorter.
    """
    found = list(smallest_sets(changes, fits, may_fit, base))
    yield from found
    if not last_resort:
        return

    def completed(values: Values) -> Values | None:
        return next(filter(fits, (values | degree for degree in last_resort)), None)

    def may_complete(values: Values) -> bool:
        return may_fit(values | last_resort[-1])

    def is_enough(values: Values) -> bool:
        return values in found or bool(completed(values))

    values = next(smallest_sets(changes, is_enough, may_complete, base), None)
    if values is not None and values not in found and (whole := completed(values)):
        yield whole


def quantizing(spec: ModelSpec) -> Change:
    """The formats that are smaller than the one that the predictor is given."""
    formats = {None: ["int8", "nf4"], "nf4": []}.get(spec.predictor.quantize, ["nf4"])
    return [{"predictor.quantize": format} for format in formats]


def smaller_shapes(spec: ModelSpec, shape: Shape) -> list[Shape]:
    """Shorter clips, and then smaller frames too."""
    frames, *sides = shape
    steps = spec.multiples[1:]
    shapes = []
    for length, scale in ((0.6, 1), (0.4, 1), (0.4, 0.7), (0.2, 0.5)):
        count = spec.ae.fitting_frames(1 + int((frames - 1) * length))
        height, width = (max(1, int(s * scale) // n) * n for s, n in zip(sides, steps, strict=True))
        shapes.append((count, height, width))
    return [smaller for smaller in dict.fromkeys(shapes) if smaller != shape]
