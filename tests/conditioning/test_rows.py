"""A conditioner's own kind of condition, whose values are in the manifest itself."""

import inspect
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import mm
from mm.cli import main
from mm.config.conditions import MEDIA_KINDS, RESERVED_NAMES
from mm.data.loader import SampleReader, with_latents
from mm.data.order import Sample
from mm.data.scanning import scan
from mm.demo import balls
from mm.media.writing import write_video
from mm.plugins import Conditioner
from mm.sampling.pipeline import Pipeline

CAMERA = f"conditioner.model_id={__name__}:Camera"


class Camera(Conditioner):
    """Gives its two numbers, or zeros, and then the sample's span."""

    kinds: tuple[str, ...] = ("camera",)
    always: bool = True

    def shapes(self, latent_shape):
        return {"camera": (5,)}

    def encode_given(self, given, encoders):
        value = given.row.get("camera", [0, 0])
        value = json.loads(value) if isinstance(value, str) else value
        return {"camera": torch.tensor([*value, given.start, given.fps, given.frames])}


def write_manifest(path, rows):
    write_video(path.with_name("a.mp4"), balls.draw("red", "up", (24, 32, 48), 0), 8)
    rows = [{"video": "a.mp4", "caption": "a ball", **row} for row in rows]
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        lines = [";".join(str(cell or "") for cell in row.values()) for row in rows]
        path.write_text("\n".join([";".join(rows[0]), *lines]))
    return f"data.path={path}"


def cameras(config, step=1):
    """What the conditioner makes of each clip."""
    spec = config.spec
    dataset = scan(config.data, condition_kinds=config.file_kinds)
    read = SampleReader(dataset, 0, None, spec)
    encoders = spec.build_encoders(torch.float32, video=True, text=False)
    samples = (Sample(step, clip, clip, dataset.shape(clip)) for clip in range(len(dataset)))
    return [with_latents(read(s), spec, encoders).video["camera"].tolist() for s in samples]


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_it_sees_each_rows_value_and_span(job, tmp_path, suffix):
    rows = [
        {"start": 0.5, "camera": [1.5, 2.0]},
        {"start": 0.5, "camera": [3.0, 4.0]},  # It would be a second caption, but for its value.
        {"start": 2.0, "camera": None},
    ]
    config = mm.load_config(job, CAMERA, write_manifest(tmp_path / f"rows.{suffix}", rows))
    assert cameras(config) == [[1.5, 2, 0.5, 8, 5], [3, 4, 0.5, 8, 5], [0, 0, 2, 8, 5]]


def test_it_sees_each_window_and_is_drawn_as_often_as_it_says(job, tmp_path):
    job = [*job, CAMERA, write_manifest(tmp_path / "rows.jsonl", [{"camera": [1, 1]}])]
    starts = [seen[2] for seen in cameras(mm.load_config(job, "data.window=all"))]
    assert starts == [0, 0.625, 1.25, 1.875]
    assert 0 < cameras(mm.load_config(job, "data.window=random"))[0][2] < 2.375
    conditioning = mm.load_config(job, "conditions.camera=0.3").spec.conditioning
    drawn = ["camera" in conditioning.draw(seed, 5, ["camera"]) for seed in range(2000)]
    assert sum(drawn) / 2000 == pytest.approx(0.3, abs=0.03)


def test_the_store_follows_a_rows_value(job, tmp_path):
    def rows(second):
        return write_manifest(tmp_path / "rows.jsonl", [{"camera": [1, 1]}, {"camera": second}])

    job = [*job, CAMERA, rows([2, 2]), "conditions.camera=0.5", "train.steps=1"]
    job += [f"data.cache_dir={tmp_path}/store", "load_video_features=true"]
    assert main(["encode", *job]) == 0
    model = mm.load(mm.train(job))
    assert model.config.conditions.camera == 0.5
    model.generate("a ball", steps=1)
    with pytest.raises(mm.UserError, match="lacks the latents of 1 clip"):
        mm.train(job, rows([2, 3]), f"train.output_dir={tmp_path}/stale")


@pytest.mark.parametrize("method", [Pipeline.generate, mm.SoRAModel.encode])
def test_no_kind_can_be_taken_for_another_argument(method):
    names = inspect.signature(method).parameters.keys() - {"self", "inputs"}
    assert names <= {*RESERVED_NAMES, *MEDIA_KINDS}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("conditions.camra=1", "Unknown key conditions.camra. Did you mean conditions.camera"),
        ("conditions.camera=2", "conditions.camera=2: should be less than or equal to 1"),
        ("conditioner.kinds=[steps]", "cannot call a kind 'steps'"),
        ("conditioner.required=[pose]", "'pose', which is not in its kinds"),
        ("train.steps=1", r"no usable row of data.path has it.* conditions.camera=0\."),
    ],
)
def test_mistakes_are_named(job, setting, message):
    with pytest.raises(mm.UserError, match=message):
        mm.train(job, CAMERA, setting)
