"""Peak memory a rank of a 200 M-parameter model: one process, four shards, and `mm plan`.

Figures are resident memory above the idle process, which has its libraries imported. Load
covers reading published weights, and later a checkpoint. Linux only.

    python benchmarks/memory.py [LAYERS]
"""

import json
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import harness
from diffusers import WanTransformer3DModel
from transformers import T5EncoderModel  # noqa: F401  (part of the idle process)

import mm
from mm import device
from mm.checkpoint.saver import Saver
from mm.common.progress import silent
from mm.data.splits import Clips
from mm.distributed.layout import Layout
from mm.distributed.mesh import Mesh
from mm.distributed.world import connect
from mm.job import Job
from mm.loading.config import Config
from mm.parallel.layouts import layout_for
from mm.planning.memory import TrainingMemory
from mm.planning.settings import Settings
from mm.planning.workload import Workload
from mm.recipes.sora import SoraRecipe
from mm.weights import tensors
from mm.weights.checkpoint import Manifest

MODEL = {"num_attention_heads": 12, "attention_head_dim": 64, "ffn_dim": 2304}
PHASES = ("load", "step", "save")
SHARED = {"in_channels", "out_channels", "patch_size", "text_dim", "freq_dim"}


def measure(root: Path, settings: list[str]) -> None:
    """On every rank: the trainer's own parts, one phase at a time."""
    import_module("torch.distributed.fsdp")
    config, here = mm.load_config(settings), device.select("cpu")
    config = config.for_device(here)
    peaks = dict.fromkeys(PHASES, 0)

    def phase_ends(name: str) -> None:
        peaks[name] = max(peaks[name], here.peak_memory() - idle)
        here.release_memory()
        here.reset_peak_memory()

    with connect(here) as world:
        data, run = Clips(config, world, silent), root / f"run{world.size}"
        mesh = Mesh(layout_for(config, world.size), 600)
        here.reset_peak_memory()
        idle = here.peak_memory()
        recipe = SoraRecipe(Job(config, world, mesh, silent, {}, 0), data)
        phase_ends("load")
        for step in (1, 2):
            recipe.train_step(step, 1e-4)
        phase_ends("step")
        saver = Saver(run, config.checkpoint, world)
        manifest = Manifest(step=2, config=config.as_tree(), shape=(1, 1, 1), data="", weights={})
        saver.save(recipe.state(), manifest, final=False)  # in the background, which needs a copy
        saver.wait()
        phase_ends("save")
        tensors.read(run / "checkpoints/step-000002", recipe.state())
        phase_ends("load")
        worst = world.largest(list(peaks.values()))
        if world.is_main:
            (root / "peaks.json").write_text(json.dumps(worst))


def estimates(config: Config, ranks: int) -> tuple[float, float, float]:
    config = config.for_device(device.select("cpu"))
    job = TrainingMemory(config, Workload.assumed(config), on_host=True)
    parts = job(Layout(shard=ranks), Settings()).phases["step"]
    resting, copy = parts["weights"] + parts["optimizer"] + parts["encoders"], parts["checkpoint"]
    return resting, sum(parts.values()) - copy, resting + copy


def main(layers: int = 24) -> None:
    sizes = MODEL | {"num_layers": layers}
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        model = WanTransformer3DModel(
            **mm.load_config("demo").predictor.model_dump(include=SHARED) | sizes
        )
        model.save_pretrained(root / "model")
        print(f"{model.num_parameters() / 1e6:.0f} M parameters; MiB a rank, measured (planned)")
        del model
        settings = [
            *harness.BASE,
            *(f"predictor.{key}={value}" for key, value in sizes.items()),
            f"predictor.from_pretrained={root}/model",
            harness.clips(root / "clips", (6, 64, 64)),
            "train.global_batch_size=4",
            "train.micro_batch_size=1",
        ]
        config, measured, planned = mm.load_config(settings), [], []
        for ranks in (1, 4):
            harness.launch(ranks, __file__, "measure", root, *settings)
            measured.append(json.loads((root / "peaks.json").read_text()))
            planned.append(estimates(config, ranks))
    for index, phase in enumerate(PHASES):
        cells = [
            f"{m[index] / 2**20:5.0f} ({p[index] / 2**20:5.0f}, {p[index] / m[index] - 1:+4.0%})"
            for m, p in zip(measured, planned, strict=True)
        ]
        share = measured[1][index] / measured[0][index]
        print(f"{phase}  one process {cells[0]}  four shards {cells[1]}  share {share:.0%}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["measure"]:
        measure(Path(sys.argv[2]), sys.argv[3:])
    else:
        main(*map(int, sys.argv[1:]))
