"""Whatever value a key of ai-toolkit or the LTX trainer holds, the import ends with a result or
with a message."""

import json
import random

import pytest

from mm.common.errors import UserError
from mm.config.foreign import Format
from mm.importing.imported import Imported
from mm.importing.trainers import reader
from mm.importing.writing import as_yaml
from tests.support.trainer_jobs import ltx_config, toolkit_dataset, toolkit_job

ODD = [None, "", " ", 0, -1, 1e300, True, "x" * 300, "a\0b", "${A}", "~nobody/a", [], [0], [[]], {}]
ODD += [{"a": 1}, [{"a": 1}], "C:\\a", ".", "a/b"]
VIDEOS = toolkit_dataset("a", num_frames=9, fps=8, is_reg=True, control_path="c", mask_path="m")
CONDITIONS = [{"type": "prefix", "temporal_boundary": 2, "probability": 0.5}]
TREES = {
    Format.AI_TOOLKIT: toolkit_job(datasets=[toolkit_dataset("b"), VIDEOS], trigger_word="h3ron"),
    Format.LTX: ltx_config(training_strategy={"video": {"conditions": CONDITIONS}}),
}


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.parametrize("count", [60, pytest.param(2000, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("kind", TREES)
def test_an_odd_value_gives_a_config_or_names_the_file(tmp_path, monkeypatch, hub, kind, count):
    monkeypatch.chdir(tmp_path)
    draw = random.Random(count)
    path = tmp_path / "job.json"
    refusals = []
    for _ in range(count):
        tree = json.loads(json.dumps(TREES[kind]))
        holder, key = draw.choice(list(places(tree)))
        holder[key] = draw.choice(ODD)
        path.write_text(json.dumps(tree))
        imported = Imported()
        try:
            reader.read({path: kind}, imported, None)
        except UserError as error:
            refusals.append(str(error))
        else:
            assert "train:" in as_yaml(imported, path.name)
    assert 0 < len(refusals) < count
    assert [refusal for refusal in refusals if "job.json" not in refusal] == []
