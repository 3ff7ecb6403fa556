"""A transformers model that a flag names. None may bring code of its own."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from mm.common.errors import UserError, first_line, some
from mm.device import current
from mm.weights.location import Location

_SETTINGS = ("*.json", "*.txt", "*.jinja", "*.model")


@contextmanager
def quietly() -> Iterator[None]:
    """transformers' notes are for programmers, and its bars would break up mm's own."""
    from transformers.utils import logging

    level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if had_bars:
            logging.enable_progress_bar()


class Pretrained:
    def __init__(self, name: str | None, flag: str) -> None:
        self.flag = flag
        self.location = Location.parse(name, flag)

    def error(self, problem: str) -> UserError:
        return UserError(f"{self.flag}: {self.location} {problem}.")

    @cached_property
    def _settings(self) -> Path:
        return self.location.folder(_SETTINGS)

    @cached_property
    def digest(self) -> str:
        """Of its weights and config, so that work outlives a move and not a change."""
        return self.location.digest()

    @cached_property
    def config(self) -> Any:
        from transformers import AutoConfig

        return self.load(AutoConfig)

    @quietly()
    def load(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self._settings, trust_remote_code=False, **options)
        except (OSError, ValueError, ImportError, KeyError, SafetensorError) as error:
            raise UserError(
                f"{self.flag}: cannot load {self.location}: {first_line(error)}"
            ) from None

    def model(self, kind: Any, dtype: torch.dtype | str = torch.float32, **options: Any) -> Any:
        """On the job's device. Absent weights are refused, since they would be random."""
        self.location.weight_files()
        model, loaded = self.load(
            kind,
            use_safetensors=True,
            dtype=dtype,
            output_loading_info=True,
            **options,
        )
        if missing := sorted(loaded["missing_keys"]):
            raise self.error(f"lacks the weights {some(missing, 3)}")
        return model if "device_map" in options else model.to(current().torch_device)
