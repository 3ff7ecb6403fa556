"""How a report is shown: on its page, in a browser, and in the terminal."""

from html.parser import HTMLParser

import numpy as np
import pytest

from mm.cli import reports
from mm.evaluation.metrics import METRICS
from mm.evaluation.page import render
from mm.media.audio import Sound
from mm.media.writing import write_video
from tests.support.browser import chromium

HOSTILE = '</script><img src=x onerror="alert(1)"> & \x1b[2J'
ANSWER = "Take step-001200 at strength 0.8: it is the most like the subject, and lost nothing."
REASONS = ["Its likeness is 0.62, and the base's is 0.1.", "step-002000 moves too little."]
COMMAND = "mm export runs/fox@best --output fox.safetensors"
WINNER, PROMPTS = 12, 6


def made_up(text=""):
    """A base and 20 checkpoints. Only the steps 1100 to 1300 were judged on all prompts."""
    labels = ["base", *(f"step-{100 * n:06d}{text}" for n in range(1, 21))]
    counts = [PROMPTS if n in (0, 11, 12, 13) else 2 for n in range(21)]

    def figures(n):
        values = dict.fromkeys(METRICS, 1 / (n + 2))
        return values | {"intervals": {k: [0.9 * v, 1.1 * v] for k, v in values.items()}}

    def links(n, prompt):
        return [f"{n}-{seed}.mp4" for seed in range(2)] if prompt < counts[n] else []

    def rows(words, models, **more):
        return [
            {"prompt": f"{words} {i}{text}", "videos": [links(n, i) for n in models], **more}
            for i in range(PROMPTS)
        ]

    def judged(n, strength=1.0, status="worse"):
        faults = [{"name": "motion", "text": f"It keeps 40% of the base's motion.{text}"}]
        return {"model": n, "name": labels[n], "strength": strength, "prompts": counts[n]} | {
            "status": status if n else "base",
            "faults": faults if n == 20 else [],
            "figures": {"likeness": {"value": 0.62, "interval": [0.5, 0.7]}}
            | ({"motion": {"value": 0.4, "interval": None}} if n else {}),
        }

    closest = {"sample": "0-0.mp4", "training_clip": f"a{text}", "video": "real.mp4", "distance": 1}
    models = [
        {"name": label, "label": label, "run": n and "fox", "step": n and 100 * n, **figures(n)}
        | {
            "val_loss_by_noise": [
                {"noise": x, "val_loss": x + n, "interval": None} for x in (0, 1)
            ],
            "sampling": {"steps": 4, "guidance": 1, "step_cache": 1},
            "closest": closest,
        }
        for n, label in enumerate(labels)
    ]
    models[0]["step"] = None
    order = [*range(21), WINNER]
    verdict = {"best": labels[WINNER], "strength": 0.8, "outcome": "winner", "tied": []} | {
        "answer": ANSWER + text,
        "reasons": [reason + text for reason in REASONS],
        "figures": {
            "likeness": {"title": "Likeness", "meaning": f"How alike.{text}", "share": False},
            "motion": {"title": "Motion kept", "meaning": "Against the base.", "share": True},
        },
        "judged": [*map(judged, range(21)), judged(WINNER, 0.8, "best")],
        "videos": rows("ohwx runs", order, kind="subject", real="real.mp4")
        + rows("a dog runs", order, kind="other", real=None),
    }
    size = {"frames": 16, "height": 48, "width": 64}
    return {
        "verdict": verdict,
        "export_command": COMMAND + text,
        "models": models,
        "real": figures(0),
        "differences": [],
        "prompts": rows("ohwx runs", range(21), real="real.mp4", seeds=[0, 1]),
        "notes": [f"With only 6 prompts, the intervals are rough.{text}"],
        "settings": {"data": text, "features": "dinov2", "real_clips": 6, "measured_at": size},
    }


class Page(HTMLParser):
    def __init__(self, report):
        super().__init__()
        self.tags, self.texts, self.rows = [], [], []
        self.feed(render(report))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        if tag == "section":
            self.rows.append([])
        elif tag == "video":
            self.rows[-1].append(dict(attributes)["src"].removesuffix(".mp4"))

    def handle_data(self, data):
        self.texts.append(data)


def assert_in_order(whole, *parts):
    places = [whole.index(part) for part in parts]
    assert places == sorted(places)


def test_the_answer_leads_and_the_base_stands_beside_the_winner():
    page = Page(made_up())
    headings = ("Videos", "The subject", "Other subjects", "The verdict's figures", "Figures")
    assert_in_order(page.texts, ANSWER, *REASONS, COMMAND, *headings)
    assert_in_order(page.tags, "video", "table", "svg")
    assert page.rows[0][:7] == ["0-0", "0-1", "12-0", "12-1", "real", "11-0", "11-1"]
    assert (len(page.rows[1]), len(page.rows[2]), len(page.rows[PROMPTS + 2])) == (45, 11, 10)
    assert {
        *("13. step-001200 at 0.8", "Chosen", "Not chosen", "Dropped after 2 prompt(s): motion"),
        *("It keeps 40% of the base's motion.", "40%", "0.5 to 0.7"),
        "4 steps, guidance 1, only 2 prompt(s)",
    } <= set(page.texts)


def test_without_a_base_the_rows_are_the_reports_and_a_tie_leads_them():
    report = made_up()
    tie = {"best": None, "outcome": "tie", "tied": ["step-001300", "step-001100"]}
    report["verdict"] |= tie | {"figures": {}, "judged": [], "videos": []}
    page = Page(report | {"export_command": None})
    assert page.rows[0][:6] == ["13-0", "13-1", "11-0", "11-1", "real", "0-0"]
    assert "Tied" in page.texts and not {"Chosen", "The verdict's figures"} & set(page.texts)
    assert "code" not in page.tags


def test_what_users_wrote_stays_text():
    page = Page(made_up(HOSTILE))
    assert page.tags == Page(made_up()).tags and f"ohwx runs 0{HOSTILE}" in page.texts


def test_the_terminal_begins_with_the_answer():
    text = reports.evaluation(made_up())
    assert text.startswith(ANSWER) and text.isascii()
    assert_in_order(text, *REASONS, COMMAND, "motion", "Chosen", "val_loss")


def write_page(folder):
    """Videos of two seconds, with sound, but for a real clip of one."""
    for name in ("real", *(f"{n}-{seed}" for n in range(21) for seed in range(2))):
        frames = np.full((8 if name == "real" else 16, 48, 64, 3), 60, np.uint8)
        for place, frame in enumerate(frames):
            frame[:, 4 * place : 4 * place + 4] = 255
        sound = None if name == "real" else Sound(np.zeros((1, 32000), np.float32), 16000)
        write_video(folder / f"{name}.mp4", frames, 8, sound=sound)
    (path := folder / "index.html").write_text(render(made_up()), "utf-8", newline="\r\n")
    return path


HELPERS = """
const frame = () => new Promise(requestAnimationFrame);
const until = async test => { while (!test()) await frame(); };
const row = document.querySelector(".row"), strip = row.querySelector(".strip");
const loaded = (root = row) => [...root.querySelectorAll("video[src]")];
const long = () => loaded().filter(video => !video.src.endsWith("real.mp4"));
const times = () => long().map(video => video.currentTime);
const playing = () => long().length && long().every(v => !v.paused && v.currentTime > 0);
"""


@pytest.mark.exhaustive
def test_a_row_plays_in_step_in_a_browser(tmp_path):
    with chromium(tmp_path / "profile") as browser:
        browser.open(write_page(tmp_path), 900, 800)

        def run(script):
            return browser.run(HELPERS + script)

        seen = run("""
            await until(playing);
            const seen = [], real = loaded().find(video => video.src.endsWith("real.mp4"));
            for (let loops = 0; loops < 2; await frame()) {
              if (seen.length && times()[0] < seen.at(-1)[0] - 1) loops++;
              seen.push([...times(), real.ended ? times()[0] : real.currentTime]);
            }
            return seen;""")
        gaps = np.ptp(seen, axis=1)
        assert np.median(gaps) < 1 / 24 and np.quantile(gaps, 0.9) < 0.15 and np.max(seen) > 1.8
        assert run("return loaded(document).length") < 20

        scrubbed = run("""
            const slider = row.querySelector("input");
            slider.value = 0.75;
            slider.dispatchEvent(new Event("input"));
            strip.scrollLeft = strip.scrollWidth;
            await until(() => loaded().some(v => v.src.endsWith("/20-0.mp4"))
              && loaded().every(v => v.currentTime > 0 && !v.seeking));
            return loaded().map(video => [video.currentTime, video.paused]);""")
        assert scrubbed == [[pytest.approx(1.5, abs=0.05), True]] * len(scrubbed)

        heard = run("""
            row.querySelector(".controls button").click();
            await until(() => playing() && long().every(v => !v.nextElementSibling.hidden));
            for (const video of long().slice(0, 2)) video.nextElementSibling.click();
            return long().map(video => !video.muted);""")
        assert heard[1] and sum(heard) == 1
        run("scrollTo(0, 1e6); await until(() => !loaded(document).length);")
