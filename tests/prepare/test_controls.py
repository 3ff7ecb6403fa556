"""`mm prepare --control`: the files line up in training, and a second run keeps what it should."""

import json
import shutil
from fractions import Fraction
from functools import partial

import av
import numpy as np
import pytest
import transformers
from PIL import Image

import mm
from mm.prepare import additions
from mm.prepare.depth import Depth
from tests.support import media, pipelines, runs, vision_models
from tests.support.checking import SIZE, run
from tests.support.markers import KEEP_ALL, centres, dataset_of, jumping, samples
from tests.support.preparing import (
    Page,
    prepare,
    rows_of,
    save_table,
    table_of,
    texture,
    write_shots,
)
from tests.support.subsets import in_ci

EDGES = ("--control", "edges")


def write_jumps(path, rate=24, numbers=range(90), change=lambda picture: picture, **options):
    times = np.array(numbers) / float(rate)
    draw = lambda t: change(jumping(round(t * float(rate))))  # noqa: E731
    media.encode(path, times, rate=rate, draw=draw, **options)


def write_frames(raw):
    (raw / "a").mkdir(parents=True)
    for frame in range(28):
        Image.fromarray(jumping(frame)).save(raw / f"a/{frame}.png")
    (raw / "list.csv").write_text("path,caption\na,jumps\n")


def write_animation(raw):
    first, *rest = (Image.fromarray(jumping(frame)) for frame in range(50))
    raw.mkdir()
    first.save(raw / "a.png", save_all=True, append_images=rest, duration=[40, 100] * 25)


def write_still(raw):
    raw.mkdir()
    Image.fromarray(np.pad(jumping(3, 65, 131), ((20, 20), (0, 0), (0, 0)))).save(raw / "a.png")


FORMS = {
    "plain": lambda raw: write_jumps(raw / "a.mp4"),
    "ntsc": lambda raw: write_jumps(raw / "a.mkv", Fraction(30000, 1001), range(110)),
    "late-clock": lambda raw: write_jumps(raw / "a.ts", 25, offset=7),
    "avi": lambda raw: write_jumps(raw / "a.avi", 25, codec="mpeg4"),
    "variable": lambda raw: write_jumps(
        raw / "a.mp4", 60, [n for n in range(220) if n % 9 < 4 and not 90 < n < 110]
    ),
    "bars": lambda raw: write_jumps(
        raw / "a.mp4", change=lambda picture: np.pad(picture, ((30, 30), (0, 0), (0, 0)))
    ),
    "large-bars": lambda raw: write_jumps(
        raw / "a.mp4",
        numbers=range(56),
        change=lambda one: np.pad(one.repeat(7, 0).repeat(7, 1), ((0, 0), (101, 101), (0, 0))),
    ),
    "turned": lambda raw: write_jumps(
        raw / "a.mp4",
        change=lambda picture: np.rot90(picture),
        prepare=lambda stream: stream.set_display_rotation(-90),
    ),
    "frames": write_frames,
    "animation": write_animation,
    "still": write_still,
}


def assert_lined_up(out, *more, **options):
    read = list(samples(out, *more, **options))
    assert len(read) == len(rows_of(out))
    for pixels, control in read:
        assert np.abs(centres(pixels, 160) - centres(control, 40)).max() <= 1


@pytest.mark.parametrize("form", in_ci(FORMS, ["variable", "still"]))
def test_training_reads_each_frame_with_its_own_edges(tmp_path, form):
    FORMS[form](tmp_path / "raw")
    out = prepare(tmp_path / "raw", tmp_path / "set", *EDGES, *KEEP_ALL)
    assert len(rows_of(out)) >= 2 or form == "still"
    assert bool(rows_of(out)[0]["crop"]) == (form in ("bars", "large-bars", "still"))
    assert_lined_up(out)
    assert_lined_up(out, start=0.113)  # as a random window
    if form != "frames":  # Its speed is data.fps.
        assert_lined_up(out, "data.fps=16")  # Every other time is halfway between frames at 24 fps.


@pytest.fixture
def drawn(monkeypatch):
    """The start of each clip whose edges are drawn."""
    starts, edges = [], additions.edges

    def noted(pictures):
        starts.append(round(pictures.span.start, 2))
        return edges(pictures)

    monkeypatch.setattr(additions, "edges", noted)
    return starts


def controls_of(out):
    return [row["control_path"] for row in rows_of(out)]


@pytest.mark.slow
def test_edited_times_get_a_new_file_and_never_a_wrong_one(tmp_path, drawn):
    write_jumps(tmp_path / "raw/a.mp4", numbers=range(108))
    table = table_of(out := prepare(tmp_path / "raw", tmp_path / "set", *EDGES, *KEEP_ALL))
    with av.open(out / table[3][-1]) as file:
        assert len(list(file.decode(video=0))) == 27  # and not those before the clip
    table[2][1], table[3][1], table[4][1] = "1.01", "2.31", "3.3"
    table[3][2] = "3.6"
    table[4][5] = "[0, 124, 2, 64]"
    save_table(out, table)
    reasons = [
        reason for _, reason in dataset_of(out, "data.max_skipped=1", "data.frames=9").skipped
    ]
    assert len(reasons) >= 2 and all("control_path" in reason for reason in reasons)
    drawn.clear()
    assert_lined_up(prepare(tmp_path / "raw", out, *EDGES, *KEEP_ALL))
    assert drawn == [1.01, 2.31, 3.3]


@pytest.mark.slow
@pytest.mark.parametrize("form", in_ci(["bars", "still"], ["bars"]))
def test_a_wider_crop_is_skipped_until_it_has_a_new_file(tmp_path, form):
    FORMS[form](tmp_path / "raw")
    headings, row, *_ = table_of(
        out := prepare(tmp_path / "raw", tmp_path / "set", *EDGES, *KEEP_ALL)
    )
    left, right, top, bottom = json.loads(row[5])
    crops = [[left + 2, right, top + 1, bottom], [left, right, top - 1, bottom]]
    crops += [[left, right, top, bottom + 1], ""]
    save_table(out, [headings, *([*row[:5], str(crop), *row[6:]] for crop in crops)])
    skipped = dataset_of(out, "data.max_skipped=1").skipped
    assert len(skipped) == 3 and all("made for another crop" in reason for _, reason in skipped)
    assert not dataset_of(prepare(tmp_path / "raw", out, *EDGES, *KEEP_ALL)).skipped


@pytest.mark.slow
def test_the_users_files_and_cells_win_and_nothing_is_done_twice(tmp_path, drawn):
    raw = write_shots(tmp_path / "home/raw/a.mp4", [27] * 4).parent
    table = table_of(out := prepare(raw, raw.with_name("set"), *EDGES))
    table[0][-1], table[1][-1], table[2][-1] = "Control Video", "../raw/a.mp4", ""
    table[3][-1] = table[3][-1].replace("/", "\\")
    save_table(out, table)
    files = {path.name: path.read_bytes() for path in (out / "controls").iterdir()}
    home = shutil.move(tmp_path / "home", tmp_path / "moved")
    raw, out = home / "raw", home / "set"
    expected = ["../raw/a.mp4", "", table[3][-1].replace("\\", "/"), table[4][-1]]
    for flags in (EDGES, (), EDGES):
        headings, *rows = table_of(prepare(raw, out, *flags))
        assert headings == table[0] and [row[-1] for row in rows] == expected
    assert len(drawn) == 4 and Page(out).tags.count("img") == 6
    save_table(out, [row[:-1] for row in table])  # Without the column, all begins afresh.
    assert all(controls_of(prepare(raw, out, *EDGES))) and len(drawn) == 4
    assert files == {path.name: path.read_bytes() for path in (out / "controls").iterdir()}


@pytest.mark.slow
def test_a_replaced_source_loses_its_control_and_a_renamed_one_does_not(tmp_path, drawn):
    raw = write_shots(tmp_path / "raw/a.mp4", [27]).parent
    before = controls_of(out := prepare(raw, tmp_path / "set", *EDGES))
    (raw / "a.mp4").rename(raw / "b.mp4")
    assert controls_of(prepare(raw, out, *EDGES)) == before and len(drawn) == 1
    write_shots(raw / "b.mp4", [27], seed=1)
    said = run("prepare", raw, *SIZE, "--output", out)[2]
    assert controls_of(out) == [""] and "1 clip(s) lack a control" in said
    assert controls_of(prepare(raw, out, *EDGES)) not in (before, [""])


def test_dim_footage_has_the_same_edges_and_noise_has_none(tmp_path):
    noise = np.random.default_rng(0)
    write_jumps(tmp_path / "raw/a.mp4", numbers=range(27))
    dim = lambda one: (one / 6 + noise.normal(0, 1, one.shape)).astype(np.uint8)  # noqa: E731
    write_jumps(tmp_path / "raw/b.mp4", numbers=range(27), change=dim)
    out = prepare(tmp_path / "raw", tmp_path / "set", *EDGES, *KEEP_ALL, "--bar-level", 0)
    (_, bright), (_, dark) = samples(out)
    assert np.abs(centres(bright, 40) - centres(dark, 40)).max() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", in_ci(["relative", "metric"], ["relative"]))
def test_depth_has_one_scale_for_the_clip_and_near_is_white(tmp_path, monkeypatch, kind):
    """The square comes from 10 m to 1.25 m before a wall at 20 m. Its grey tells a stand-in."""

    def draw(seconds):
        picture = jumping(round(8 * seconds))
        return np.where(picture > 100, 150 + 12 * round(8 * seconds), picture).astype(np.uint8)

    def predict(self, pixels):
        steps = round((int(np.median(pixels[pixels > 120])) - 150) / 12)
        inverse = np.where(pixels[..., 0] > 110, 0.1 + 0.0875 * steps, 0.05).astype(np.float32)
        return 1 / inverse if kind == "metric" else inverse

    monkeypatch.setattr(Depth, "_predict", predict)
    media.encode(tmp_path / "raw/a.mp4", np.arange(9) / 8, rate=8, draw=draw)
    model = vision_models.depth(tmp_path / "model", depth_estimation_type=kind)
    flags = ["--control", "depth", "--depth-model", model, *KEEP_ALL]
    [(_, control)] = samples(prepare(tmp_path / "raw", tmp_path / "set", *flags))
    expected = 255 * (0.05 + 0.0875 * np.arange(9)) / 0.75
    assert np.abs(control.max(axis=(1, 2)) - expected).max() < 6 and np.median(control) < 2


# Each with whether its published weights predict metres, as their authors say.
DEPTH_MODELS = {
    "depth-anything": (vision_models.depth, False),
    "metric": (partial(vision_models.depth, depth_estimation_type="metric"), True),
    "dpt": (vision_models.dpt, False),
    "dpt-dinov2": (partial(vision_models.dpt, on_dinov2=True), True),
    "glpn": (vision_models.glpn, True),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", in_ci(DEPTH_MODELS, ["dpt-dinov2"]))
def test_depth_is_that_of_transformers_pipeline(tmp_path, kind):
    save, is_metric = DEPTH_MODELS[kind]
    model = save(tmp_path / "model")
    picture = Image.fromarray(texture(0)[:75, :131])
    picture.save(still := tmp_path / "a.png")
    flags = ["--control", "depth", "--depth-model", model, *KEEP_ALL]
    [name] = controls_of(out := prepare(still, tmp_path / "set", *flags))
    depth = transformers.pipeline("depth-estimation", str(model))(picture)["predicted_depth"]
    near = (1 / depth.clamp(min=1e-3) if is_metric else depth).numpy()
    expected = np.interp(near, np.percentile(near, [0.5, 99.5]), [0, 255])
    assert expected.std() > 10
    assert np.abs(np.asarray(Image.open(out / name)) - expected).max() <= 1


@pytest.mark.slow
def test_another_depth_model_redoes_all_but_a_file_that_the_user_changed(tmp_path, tiny):
    raw = write_shots(tmp_path / "raw/a.mp4", [27] * 2).parent
    flags = ["--control", "depth", "--depth-model"]
    first = controls_of(out := prepare(raw, tmp_path / "set", *flags, tiny.depth))
    assert all(np.ptp(control) > 100 for _, control in samples(out))
    moved = shutil.copytree(tiny.depth, tmp_path / "copy")
    assert controls_of(prepare(raw, out, *flags, moved)) == first
    shutil.copy(raw / "a.mp4", out / first[0])
    second = controls_of(prepare(raw, out, *flags, vision_models.depth(moved, seed=1)))
    assert second[0] == first[0] and second[1] != first[1]
    assert (out / first[0]).read_bytes() == (raw / "a.mp4").read_bytes()


@pytest.mark.slow
def test_a_stopped_job_resumes_and_vace_trains(tmp_path, saved, monkeypatch, drawn):
    raw = write_shots(tmp_path / "raw/a.mp4", [27] * 4).parent
    words = ["prepare", raw, *SIZE, "data.default_caption=x", *EDGES, "--output"]
    edges = additions.edges

    def stopping(pictures):
        for count, result in enumerate(edges(pictures)):
            if len(drawn) == 3 and count == 20:
                raise KeyboardInterrupt
            yield result

    monkeypatch.setattr(additions, "edges", stopping)
    out = tmp_path / "set"
    assert run(*words, out)[0] != 0
    assert run(*words, out)[0] == 0
    assert drawn == [0, 1.12, 2.25, 2.25, 3.38]

    job = [f"from_pretrained={saved('vace')}", *pipelines.SMALL_JOB, "train.steps=2"]
    job += [f"data.path={out}", "conditions.control=1"]
    with_edges = runs.curve(mm.train(job, f"train.output_dir={tmp_path}/a"))
    without = runs.curve(mm.train(job, "conditions.control=0", f"train.output_dir={tmp_path}/b"))
    assert np.isfinite(with_edges).all() and not np.allclose(with_edges, without)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_two_ranks_write_the_files_of_one(tmp_path):
    raw = write_shots(tmp_path / "raw/a.mp4", [27] * 4).parent
    out, shared = prepare(raw, tmp_path / "set", *EDGES), tmp_path / "ranks"
    words = ["prepare", raw, *SIZE, "data.default_caption=x", *EDGES, "--output", shared]
    runs.succeed_on_ranks(2, words)
    assert rows_of(out) == rows_of(shared)
    assert all((out / n).read_bytes() == (shared / n).read_bytes() for n in controls_of(out))
