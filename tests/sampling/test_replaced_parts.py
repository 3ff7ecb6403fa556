"""A run refuses weights other than those that it trained with, unless the command names them."""

import shutil

import numpy as np
import pytest

import mm
from tests.support import pipelines

PROMPT = "a dog runs"
OTHERS = {
    "ae": ("vae", lambda: pipelines.wan_vae(seed=1)),
    "text_encoder.0": ("text_encoder", lambda: pipelines.text_encoder(seed=1)),
    "predictor": ("transformer", lambda: pipelines.wan_transformer(seed=1)),
}


@pytest.fixture(scope="module")
def trained(wan, clips, tmp_path_factory):
    """A base that tests may change, and a LoRA run on it that has learned nothing."""
    root = tmp_path_factory.mktemp("replaced")
    base = shutil.copytree(wan, root / "base")
    job = [f"from_pretrained={base}", f"data.path={clips}", f"train.output_dir={root}/run"]
    more = ["train.steps=1", "train.lr=0", "lora.rank=2", "data.workers=0"]
    return base, mm.train(job, pipelines.SMALL_JOB, more)


def frames(*words):
    return mm.load(*words).generate(PROMPT, frames=1, height=16, width=16, steps=2)


@pytest.mark.parametrize("key", OTHERS)
def test_a_replaced_part_is_refused_until_it_is_named(trained, wan, key):
    (base, run), (folder, other) = trained, OTHERS[key]
    shutil.rmtree(base)
    shutil.copytree(wan, base, ignore=shutil.ignore_patterns(folder))
    other().save_pretrained(base / folder)
    unrelated = "predictor" if key == "ae" else "ae"
    for more in ([], [f"{unrelated}.from_pretrained={base}"]):
        with pytest.raises(mm.UserError, match=f"not those that.*{key}.from_pretrained=PATH"):
            frames(run, *more)
    size = {"num_frames": 1, "height": 16, "width": 16, "num_inference_steps": 2}
    expected = pipelines.reference_frames(base, PROMPT, **size)
    for naming in (f"{key}.from_pretrained={base}", f"from_pretrained={base}"):
        np.testing.assert_allclose(frames(run, naming), expected, atol=2e-4, rtol=0)
