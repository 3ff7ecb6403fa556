"""Which clips are held out for validation. A copy is never held apart from its original."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from mm.common.memo import digest_of
from mm.prepare.options import USUAL_HELD_OUT
from mm.prepare.selection import Clip


def choose_sides(
    clips: Sequence[Clip], before: Mapping[str, bool], share: float | None
) -> dict[str, bool]:
    """Sets `held_out` on each clip that is kept, and returns each file's side."""
    clips = [clip for clip in clips if clip.original or not clip.reason]
    for clip in clips:
        if clip.held_out and not _first(clip).source.earlier:
            _first(clip).held_out = True
    groups = _groups(clips)
    recorded, marked = defaultdict(list), defaultdict(list)
    for clip in clips:
        path = clip.source.path
        if path in before:
            recorded[groups[path]].append(before[path])
        if clip.held_out is not None:
            marked[groups[path]].append(clip.held_out)
    # What may have trained cannot validate, but the user's own marks come first.
    fixed = {group: all(sides) for group, sides in recorded.items()}
    fixed |= {group: any(marks) for group, marks in marked.items()}
    kept = [clip for clip in clips if not clip.reason]
    sides = hold_out(Counter(groups[clip.source.path] for clip in kept), fixed, share)
    for clip in kept:
        if clip.held_out is None:
            clip.held_out = sides[groups[clip.source.path]]
    for clip in kept:
        clip.held_out = _first(clip).held_out
    return {path: sides[group] for path, group in groups.items() if group in sides}


def _first(clip: Clip) -> Clip:
    while clip.original:
        clip = clip.original
    return clip


def _groups(clips: Sequence[Clip]) -> dict[str, str]:
    """The file that each is mostly a copy of, or else itself."""
    sizes = Counter(clip.source.path for clip in clips)
    shared = Counter((c.source.path, c.original.source.path) for c in clips if c.original)
    parents = {path: path for path in sizes}

    def root(path: str) -> str:
        while parents[path] != path:
            path = parents[path]
        return path

    for (path, original), count in shared.items():
        if 2 * count >= sizes[path]:
            parents[root(path)] = root(original)
    return {path: root(path) for path in sizes}


def hold_out(
    counts: Mapping[str, int], before: Mapping[str, bool], share: float | None
) -> dict[str, bool]:
    """Whether each file is for validation, from its number of clips. Files keep their sides.

    A share that was asked for holds out at least one file. At least one always trains.
    """
    sides = {name: before[name] for name in counts if name in before}
    new = sorted(counts.keys() - sides.keys(), key=digest_of)
    room = (USUAL_HELD_OUT if share is None else share) * sum(counts.values())
    room -= sum(counts[name] for name, held in sides.items() if held)
    others = len(counts) - 1 - sum(sides.values())  # that are not held out
    for name in new:
        sides[name] = others > 0 and counts[name] < 2 * room  # it brings the share closer
        if sides[name]:
            room -= counts[name]
            others -= 1
    if share and new and len(counts) > 1 and not any(sides.values()):
        sides[min(new, key=counts.__getitem__)] = True
    return sides
