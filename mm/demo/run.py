"""Make the data, train through the ordinary trainer, sample, and score."""

import logging
from collections.abc import Sequence
from pathlib import Path

from mm.checkpoint.settings import load_job
from mm.common.errors import UserError, some
from mm.common.files import make_folder, write_json
from mm.common.outputs import Ledger
from mm.common.progress import Progress, silent, working
from mm.common.runs import recorded_config
from mm.data.sources.sidecars import is_litter
from mm.demo import balls
from mm.media.sheets import grid
from mm.media.writing import write_video
from mm.sampling.pipeline import load
from mm.training.run import run_job

log = logging.getLogger(__name__)

_VARIANTS = 24
_SAMPLES_PER_PROMPT = 2


def demo(output: Path, overrides: Sequence[str] = (), progress: Progress = silent) -> None:
    clips = output / "clips"
    _check_folder(output, clips)
    config = load_job("demo", {"data": {"path": clips}, "train": {"output_dir": output}}, overrides)

    @working("Making the clips")
    def make_data() -> None:
        make_folder(clips, "--output")
        balls.write_clips(clips, config.data.shapes[0], config.data.rate, _VARIANTS)

    run = run_job(config, progress, make_data)

    pipeline = load(run, f"train.device={config.train.device}")
    cases = balls.CASES * _SAMPLES_PER_PROMPT
    videos = []
    for seed, case in enumerate(cases):
        progress("sample", seed, len(cases))
        videos.append(pipeline.generate(balls.caption(*case), seed=seed))
    progress("sample", len(cases), len(cases))
    right = [balls.judge(video) == case for video, case in zip(videos, cases, strict=True)]
    ledger, score = Ledger(run, "--output"), {"right": sum(right), "samples": len(right)}
    write_json(ledger.place_for(run / "score.json"), score, ledger.replacing)

    shown = range(len(balls.CASES))
    labels = [balls.caption(*cases[i]) + ("" if right[i] else "\n(wrong)") for i in shown]
    sheet = grid(videos[: len(shown)], labels, len(balls.DIRECTIONS), cell=(144, 144))
    write_video(path := ledger.place_for(run / "samples.gif"), sheet, pipeline.fps, ledger)
    log.info("%d of %d samples have the right colour and direction.", sum(right), len(right))
    log.info("See %s.", path)


def _check_folder(output: Path, clips: Path) -> None:
    """The demo would train on whatever is in `clips`."""
    written = {f"{stem}{suffix}" for stem in balls.stems(_VARIANTS) for suffix in (".mp4", ".txt")}
    others = [p.name for p in clips.glob("*") if p.name not in written and not is_litter(p.name)]
    if others:
        raise UserError(f"--output: {clips} holds {some(others)}. Choose another folder.")
    recorded = recorded_config(output)
    if (
        recorded
        and recorded["data"]["path"] != f"{recorded['train']['output_dir']}/clips"
        and not clips.exists()
    ):
        raise UserError(f"--output: {output} is a run on other data. Choose another folder.")
