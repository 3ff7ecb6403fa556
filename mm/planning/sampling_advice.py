"""When a video does not fit: why not, and the fewest changes that would make it."""

import math
from functools import cache

from mm.common.files import GIB
from mm.common.progress import working
from mm.device.memory import USABLE
from mm.planning.sampling import Limits, SamplingMemory, SamplingSettings, Video
from mm.planning.search import Change, Values, quantizing, remedies, smaller_shapes, smallest_sets
from mm.planning.settings import KEYS, as_overrides

_SIZES = ("--frames", "--height", "--width")


@working("Looking for changes that would fit")
def refusal(memory: SamplingMemory, video: Video, stated: Values, limits: Limits) -> str:
    candidates = list(memory.candidates(stated))
    closest = min(candidates, key=lambda settings: memory.peak(video, settings))
    peak = memory.peak(video, closest)
    size = "x".join(map(str, video.shape))
    need = f"{peak / GIB:.3g} GiB, and can use {USABLE:.0%} of {limits.memory_gb:.3g}"
    if peak <= limits.usable:
        pinned = memory.pinned(video, closest)
        need = (
            f"{pinned / GIB:.3g} GiB of the host's memory for streamed blocks, "
            f"and can use {limits.usable_host / GIB:.3g}"
        )
    lines = _remedies(memory, video, stated, limits)
    if hosted := [s for s in candidates if memory.pinned(video, s) <= limits.usable_host]:
        least = min(memory.peak(video, settings) for settings in hosted)
        enough = math.ceil(100 * least / USABLE / GIB) / 100
        lines.append(f"train.memory_gb={enough:g}, on a device that has as much")
    advice = "\n  ".join(["Any one of these would fit:", *lines]) if lines else "Free some of it."
    return f"A video of {size} needs about {need}.\n{advice}"


def _remedies(memory: SamplingMemory, video: Video, stated: Values, limits: Limits) -> list[str]:
    """In a set of values, a field of `SamplingSettings` stands for leaving that setting open."""

    @cache
    def changed(*items: tuple[str, object]) -> SamplingMemory:
        return memory.with_values(dict(items)) if items else memory

    def chosen(values: Values) -> SamplingSettings | None:
        model = changed(*((key, value) for key, value in values.items() if "." in key))
        smaller = video._replace(shape=values.get("shape", video.shape))
        kept = {field: value for field, value in stated.items() if field not in values}
        return model.fit(smaller, kept, limits)

    def fits(values: Values) -> bool:
        return chosen(values) is not None

    def may_fit(values: Values) -> bool:
        return True  # There are few enough sets to try them all.

    def opening_least(base: Values) -> Values | None:
        return next(smallest_sets([[{field: None}] for field in stated], fits, may_fit, base), None)

    def as_line(values: Values) -> str:
        words = as_overrides({key: value for key, value in values.items() if "." in key})
        for field in (field for field in stated if field in values):
            value = getattr(chosen(values), field)
            words += ["--offload"] if field == "offload" else as_overrides({KEYS[field]: value})
        words += [f"{flag} {n}" for flag, n in zip(_SIZES, values.get("shape", ()), strict=False)]
        return " ".join(words)

    if values := opening_least({}):
        return [as_line(values)]
    shapes = smaller_shapes(memory.spec, video.shape) if video.prompts else []
    smaller = [{"shape": shape} for shape in shapes]
    lines = []
    for values in remedies(_changes(memory), smaller, fits, may_fit, dict.fromkeys(stated)):
        base = {key: value for key, value in values.items() if key not in stated}
        lines.append(as_line(opening_least(base) or values))
    return lines


def _changes(memory: SamplingMemory) -> list[Change]:
    spec = memory.spec
    changes = [quantizing(spec)]
    if not spec.text_encoders[0].quantize:
        changes.append([{"text_encoder.quantize": "int8"}])
    return [change for change in changes if change]
