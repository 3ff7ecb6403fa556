import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import mm
from mm.config.data import DataConfig
from mm.data.order import clips_of, order_of
from mm.data.scanning import scan
from tests.support import media

GOOD = ["a.mp4", "b.mp4", "tall.mp4", "long.mp4"]
BAD = ["", "absent.mp4", "short.mp4", "still.png"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    seconds = {"long.mp4": 2, "short.mp4": 0.25}
    for seed, name in enumerate([*GOOD, "short.mp4"]):
        size = (64, 32) if name == "tall.mp4" else (32, 64)
        media.write_clip(folder / name, seed, seconds.get(name, 0.75), size)
    Image.fromarray(media.scene(0)).save(folder / "still.png")
    return folder


def read(path):
    buckets = [(5, 16, 32), (5, 32, 16), (9, 16, 32)]
    return scan(DataConfig(path=str(path), pairs=True, buckets=buckets, fps=8, workers=0))


@settings(max_examples=25)
@given(st.lists(st.tuples(*[st.sampled_from(GOOD + BAD)] * 2), min_size=1, max_size=8))
def test_a_pair_trains_whole_in_one_bucket_or_not_at_all(folder, rows):
    lines = (json.dumps({"chosen": a, "rejected": b, "caption": f"{a}>{b}"}) for a, b in rows)
    (path := folder / "pairs.jsonl").write_text("\n".join(lines))
    dataset, usable = read(path), [(a, b) for a, b in rows if a != b and {a, b} <= {*GOOD}]
    assert dataset.samples == len(usable) and len(dataset.skipped) == 2 * (len(rows) - len(usable))
    drawn = clips_of(order_of(dataset, len(usable), 0).samples(1), 2) if usable else ()
    found = []
    for chosen, rejected in zip(drawn[::2], drawn[1::2], strict=True):
        found.append(tuple(Path(dataset[own.clip].media.path).name for own in (chosen, rejected)))
        assert dataset[rejected.clip].captions == [">".join(found[-1])]
        shape = (5, 32, 16) if found[-1][0] == "tall.mp4" else (5, 16, 32)
        assert dataset.shape(chosen.clip) == dataset.shape(rejected.clip) == chosen.shape == shape
    assert sorted(found) == sorted(usable)


def test_a_spreadsheets_pairs_read_like_clean_ones(folder):
    text = (
        "My ratings\r\nPrompt;Rejected;Chosen Video\r\nx;b.mp4;a.mp4\r\n;;\r\ny;short.mp4;a.mp4\r\n"
    )
    (path := folder / "sheet.csv").write_text(text, "utf-8-sig")
    dataset = read(path)
    assert [Path(dataset[clip].media.path).name for clip in (0, 1)] == ["a.mp4", "b.mp4"]
    assert [why.partition(":")[0] for _, why in dataset.skipped] == ["bad pair", "too short"]
    path.write_text("chosen,loser,caption\na.mp4,b.mp4,x\n")
    with pytest.raises(mm.UserError, match="needs the columns chosen, rejected and caption"):
        read(path)
