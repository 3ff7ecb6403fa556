import json
import shutil

import numpy as np
from PIL import Image

import mm
from mm.cli import main
from mm.data.loader import SampleReader
from mm.data.order import Sample
from mm.data.scanning import scan
from tests.support import media

SIZE = ["data.frames=5", "data.height=32", "data.width=48", "data.fps=8"]


def test_json_lists_what_would_train_and_what_would_not(clips, tmp_path, capsys):
    root = shutil.copytree(clips, tmp_path / "set")
    media.damage(root / "clip1.mp4")
    (root / "clip2.txt").unlink()
    assert (
        main(["check", f"data.path={root}", *SIZE, "--json", f"train.output_dir={tmp_path}"]) == 0
    )
    report = json.loads(capsys.readouterr().out)
    first = {"path": f"{root}/clip0.mp4", "captions": ["clip 0"], "bucket": [5, 32, 48]}
    assert report["clips"][0] == first | {"start": 0, "end": 1.5} and len(report["clips"]) == 4
    assert sorted(entry["path"][-9:] for entry in report["skipped"]) == ["clip1.mp4", "clip2.mp4"]


def test_the_report_counts_steps_and_truncated_captions(job, tmp_path, capsys):
    assert main(["check", *job, "text_encoder.max_length=20"]) == 0
    report = capsys.readouterr().out
    assert "3 step(s) per epoch" in report and "2 caption(s) will be truncated" in report
    assert "clip3.mp4: 29 tokens, limit 20" in report
    with Image.open(tmp_path / "run/contact-sheet.png") as sheet:
        assert np.asarray(sheet).std() > 30


def test_nothing_usable_exits_2_with_the_fix(clips, tmp_path, capsys):
    job = [f"data.path={clips}", "data.frames=81", f"train.output_dir={tmp_path}"]
    assert main(["check", *job]) == 2
    assert "Lower data.frames" in capsys.readouterr().err


def test_random_windows_cover_the_clip_and_stay_inside_it(tmp_path):
    media.encode(tmp_path / "a.mp4").with_suffix(".txt").write_text("a")
    config = mm.load_config(f"data.path={tmp_path}", SIZE, "data.window=random")
    read = SampleReader(scan(config.data), seed=0)
    loaded = [read(Sample(step, 0, 0, (5, 32, 48))) for step in range(30)]
    assert not any(sample.failures for sample in loaded)
    starts = [(sample.video[0, 0, -2, -2].item() - 20) / 80 for sample in loaded]
    assert min(starts) < 0.2 and 1.1 < max(starts) < 1.5
    assert (read(Sample(3, 0, 0, (5, 32, 48))).video == loaded[3].video).all()
