"""index.html: every clip moving, with its caption or the reason that it was dropped."""

import base64
from collections import Counter
from collections.abc import Iterator, Sequence
from html import escape
from itertools import accumulate, groupby
from pathlib import Path
from typing import NamedTuple

from mm.common.outputs import Ledger
from mm.common.pages import page
from mm.media.span import Span
from mm.prepare import previews

NAME = "index.html"
MAX_EMBEDDED = 3000  # previews inside the page. Later ones load from the folder beside it
_STYLE = """
nav { display: flex; flex-wrap: wrap; gap: .25rem 1.25rem; }
section { display: grid; gap: 1rem; grid-template-columns: repeat(auto-fill, minmax(15rem, 1fr)); }
figure { margin: 0; border: 1px solid #8885; border-radius: 6px; overflow: hidden;
  content-visibility: auto; contain-intrinsic-size: auto 16rem; }
figure div { display: grid; place-items: center; aspect-ratio: 16 / 9; background: #8883; }
img { object-fit: cover; object-position: top; }
@keyframes play { to { object-position: bottom; } }
figcaption { padding: .5rem .6rem; }
figcaption p { margin: .3rem 0 0; white-space: pre-wrap; }
"""


class Card(NamedTuple):
    section: str
    file: str
    span: Span
    texts: Sequence[str]
    note: str
    preview: Path | None
    more_previews: Sequence[Path] = ()  # of its control and its mask


def write_page(
    path: Path, title: str, summary: Sequence[str], cards: Sequence[Card], ledger: Ledger
) -> None:
    """The cards of a section must follow each other."""
    with (
        ledger.replacing(path) as scratch,
        scratch.open("w", encoding="utf-8", errors="replace") as file,
    ):
        file.writelines(_html(path.parent, title, summary, cards))


def _html(folder: Path, title: str, summary: Sequence[str], cards: Sequence[Card]) -> Iterator[str]:
    counts = Counter(card.section for card in cards)
    totals = accumulate(1 + len(card.more_previews) for card in cards)
    embedded = [total <= MAX_EMBEDDED for total in totals]
    yield page(title, _STYLE)
    yield from (f"<p>{escape(line)}</p>\n" for line in summary)
    headings = [f"{escape(section)} ({count})" for section, count in counts.items()]
    links = "".join(f'<a href="#part{n}">{heading}</a>' for n, heading in enumerate(headings))
    yield f"<nav>{links}</nav>\n"
    for number, (_, group) in enumerate(groupby(enumerate(cards), lambda item: item[1].section)):
        yield f'<h2 id="part{number}">{headings[number]}</h2>\n<section>\n'
        yield from (_figure(card, folder, embedded[place]) for place, card in group)
        yield "</section>\n"


def _picture(preview: Path, folder: Path, embedded: bool) -> str:
    try:
        count, seconds, aspect = previews.layout(data := preview.read_bytes())
    except (OSError, ValueError, KeyError):  # A lost preview costs only its picture.
        return ""
    source = preview.relative_to(folder).as_posix()
    if embedded:
        source = f"data:image/jpeg;base64,{base64.b64encode(data).decode()}"
    style = (
        f"width:{min(1, aspect * 9 / 16):.2%};aspect-ratio:{aspect:.5f};"
        f"animation:play {seconds:.2f}s steps({max(2, count)},jump-none) infinite"
    )
    return f'<div><img loading="lazy" alt="" style="{style}" src="{escape(source)}"></div>'


def _figure(card: Card, folder: Path, embedded: bool) -> str:
    shown = filter(None, [card.preview, *card.more_previews])
    picture = "".join(_picture(preview, folder, embedded) for preview in shown)
    details = ", ".join(filter(None, [str(card.span).strip(" ()"), card.note]))
    texts = "".join(f'<p dir="auto">{escape(text)}</p>' for text in card.texts)
    label = f"<b>{escape(card.file)}</b><small>{escape(details)}</small>"
    return f"<figure>{picture}<figcaption>{label}{texts}</figcaption></figure>\n"
