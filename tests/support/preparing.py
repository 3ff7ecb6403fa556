"""Footage with cuts at known frames, and what `mm prepare` makes of it."""

import csv
from html.parser import HTMLParser
from types import SimpleNamespace

import numpy as np

from tests.support import media
from tests.support.checking import SIZE, run


def texture(seed):
    blocks = np.random.default_rng(seed).integers(40, 256, (6, 64, 3), np.uint8)
    return blocks.repeat(16, 0).repeat(16, 1)


def write_shots(path, lengths, seed=0, bars=((0, 0), (0, 0)), hold=1, change=None, **options):
    """At 24 fps. Each shot pans over blocks of its own, and each picture lasts `hold` frames."""
    shots = [(texture(100 * seed + n), f) for n, count in enumerate(lengths) for f in range(count)]

    def draw(seconds):
        blocks, frame = shots[round(24 * seconds)]
        left = 2 * frame if hold == 1 else 4 * (frame // hold)
        picture = np.pad(blocks[:, left : left + 128], (*bars, (0, 0)))
        return change(picture) if change else picture

    return media.encode(path, np.arange(len(shots)) / 24, draw=draw, **options)


def prepare(source, output, *more):
    words = [*SIZE, "data.default_caption=x", "--output", output, *more]
    status, _, said = run("prepare", source, *words)
    assert status == 0, said
    return output


def table_of(output):
    with (output / "clips.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def rows_of(output):
    headings, *rows = table_of(output)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def save_table(output, table):
    with (output / "clips.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows(table)


class Page(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.urls, self.cards, self.section = [], [], [], ""
        self.feed((folder / "index.html").read_text())
        self.dropped = [card for card in self.cards if card.section.startswith("Dropped")]

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.urls += [value for name, value in attributes if name in ("src", "href")]
        if tag == "figure":
            self.cards.append(SimpleNamespace(section=self.section, file="", text="", picture=""))
        if tag == "img":
            self.cards[-1].picture = self.urls[-1]

    def handle_data(self, text):
        tag = self.tags[-1] if text.strip() else None
        if tag == "h2":
            self.section = text.rpartition(" (")[0]
        elif self.cards and tag in ("b", "p"):
            setattr(self.cards[-1], {"b": "file", "p": "text"}[tag], text)

    def reasons(self):
        """Why files lost clips, apart from the ends of their shots."""
        kinds = {(card.file, card.section.removeprefix("Dropped: ")) for card in self.dropped}
        found = [(file, kind) for file, kind in kinds if kind != "too short"]
        assert len(dict(found)) == len(found), found
        return dict(found)
