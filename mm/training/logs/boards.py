"""TensorBoard and wandb."""

import html
import os
import time
import uuid
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol

from mm.common.errors import UserError
from mm.common.files import replacing
from mm.common.text import read_text
from mm.common.urls import redact_config, redact_url
from mm.loading.config import Config
from mm.media.writing import gif_bytes
from mm.training.logs.pictures import Written


class Board(Protocol):
    def scalars(self, step: int, values: Mapping[str, float]) -> None: ...
    def preview(self, step: int, written: Written) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    """Writes events directly: SummaryWriter's thread would report a full disk as a traceback."""

    def __init__(self, run: Path, resumed_step: int, config: Config) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        (folder := run / "tensorboard").mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        name = f"events.out.tfevents.{time.time():017.6f}.{os.getpid()}"
        self._writer: Any = RecordWriter((folder / name).open("xb", buffering=0))
        self._event(0, file_version="brain.Event:2")
        self._event(resumed_step + 1, session_log=SessionLog(status=SessionLog.START))

    def _event(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._writer.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        items = [{"tag": key, "simple_value": value} for key, value in values.items()]
        self._event(step, summary={"value": items})

    def preview(self, step: int, written: Written) -> None:
        from torch.utils.tensorboard.summary import text as text_summary

        name = written.panel.name
        files = {"sheet": written.sheet.read_bytes()}
        if written.video:  # torch's add_video needs moviepy, only to make such a GIF
            files["video"] = gif_bytes(written.frames, written.fps)
        for kind, data in files.items():
            value = {"tag": f"{name}/{kind}", "image": {"encoded_image_string": data}}
            self._event(step, summary={"value": [value]})
        # TensorBoard renders Markdown, except inside this element.
        lines = (html.escape(" ".join(caption.split())) for caption in written.panel.captions)
        text = "\n".join(lines).encode(errors="replace").decode()
        self._event(step, summary=text_summary(f"{name}/captions", f"<pre>{text}</pre>"))

    def close(self) -> None:
        self._writer.close()


def require_wandb(config: Config) -> None:
    if config.logging.wandb_project and not find_spec("wandb"):
        raise UserError("logging.wandb_project needs the wandb extra: pip install wandb.")


class Wandb:
    def __init__(self, run: Path, resumed_step: int, config: Config) -> None:
        import wandb

        if not (known := run / "wandb-id").exists():  # so that a resumed job continues its charts
            with replacing(known) as scratch:
                scratch.write_text(uuid.uuid4().hex[:16])
        url = config.logging.mirror or ""
        # wandb's metadata holds the command line, where a secret in that URL may stand.
        private = wandb.Settings(x_disable_meta=True) if redact_url(url) != url else None
        self._run: Any = wandb.init(
            project=config.logging.wandb_project,
            name=run.name,
            id=read_text(known, 1024).strip(),
            resume="allow",
            dir=run,
            config=redact_config(config.model_dump(mode="json")),
            settings=private,
        )
        # wandb's own step cannot go back, as ours does after a resume.
        self._run.define_metric("*", step_metric="step")

    def scalars(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({"step": step, **values})

    def preview(self, step: int, written: Written) -> None:
        import wandb

        name = written.panel.name
        caption = "\n".join(written.panel.captions)
        media: dict[str, Any] = {f"{name}/sheet": wandb.Image(str(written.sheet), caption=caption)}
        if written.video:
            media[f"{name}/video"] = wandb.Video(str(written.video), caption=caption, format="mp4")
        self._run.log({"step": step, **media})

    def close(self) -> None:
        self._run.finish()
