"""`sampling.loras` and `sampling.refine_loras`: adapters that are on only while a video is sampled.

Previews, `mm sample` and `mm eval` all lay them over the weights in the same way.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from mm.common.errors import UserError
from mm.encoders.text.base import TextEncoder
from mm.loading.config import Config
from mm.loading.lora.reading import PREDICTOR
from mm.loading.lora.text_layers import text_modules
from mm.loading.sampling_loras import by_stage, is_on_hub, split_source
from mm.loading.source import ModelSource
from mm.sampling.adapters import Lora, ReadLoras, read_lora, with_their_settings
from mm.transforms.lora_overlay import Change, on_encoder


@dataclass(frozen=True)
class TextLoras:
    """Those of a stage's adapters that change the text encoders."""

    loras: Sequence[Lora]

    @property
    def key(self) -> Hashable:
        """The copies of an adapter that was read once share its `updates`."""
        return tuple((id(lora.updates), lora.strength) for lora in self.loras)

    @contextmanager
    def on(self, encoders: Sequence[TextEncoder]) -> Iterator[None]:
        with ExitStack() as stack:
            for part, module in text_modules(encoders).items():
                stack.enter_context(on_encoder(module, _changes(self.loras, part)))
            yield


class StageLoras:
    """The adapters of each stage, counted from 0. Their tensors stay on the host."""

    def __init__(
        self, source: ModelSource, known: ReadLoras | None = None, from_hub: bool = True
    ) -> None:
        """It reads those that are not `known`. Without `from_hub`, only those that are here."""
        known = ReadLoras() if known is None else known
        self._experts = source.config.spec.predictor.experts()
        self.stages: list[list[Lora]] = []
        for key, entries in by_stage(source.config):
            loras = []
            for entry in entries:
                if is_on_hub(split_source(entry, key)[0]) and not from_hub:
                    continue
                lora = read_lora(entry, source, key, known)
                _check_attention(lora, source.config)
                if lora.strength:
                    loras.append(lora)
            self.stages.append(loras)

    @property
    def loras(self) -> list[Lora]:
        return [lora for loras in self.stages for lora in loras]

    @property
    def adapts_text(self) -> bool:
        return any(map(adapts_text, self.loras))

    def with_their_settings(self, config: Config, stated: Collection[str] = ()) -> Config:
        """A student's adapter brings its few steps, but for the keys that a run has `stated`."""
        return with_their_settings(config, self.stages[0], stated)

    def digests(self) -> list[list[str]]:
        return [[lora.digest() for lora in loras] for loras in self.stages]

    @property
    def shared(self) -> list[Lora]:
        """Those that every stage has, at one strength."""
        return [lora for lora in self.stages[0] if all(_is_in(lora, s) for s in self.stages)]

    def by_expert(self, stage: int, merged: Sequence[Lora] = ()) -> list[list[Change]]:
        """For each of the predictor's networks, counted from high noise, but for the `merged`."""
        loras = [lora for lora in self.stages[stage] if not _is_in(lora, merged)]
        return [_changes(loras, expert.part) for expert in self._experts]

    def for_text(self) -> list[TextLoras | None]:
        """For each stage."""
        by_stage = (list(filter(adapts_text, loras)) for loras in self.stages)
        return [TextLoras(loras) if loras else None for loras in by_stage]


def _is_in(lora: Lora, others: Sequence[Lora]) -> bool:
    """The copies of an adapter that was read once share its `updates`."""
    return any(
        other.updates is lora.updates and other.strength == lora.strength for other in others
    )


def _changes(loras: Sequence[Lora], part: str) -> list[Change]:
    return [Change(lora.updates[part], lora.strength) for lora in loras if lora.updates.get(part)]


def adapts_text(lora: Lora) -> bool:
    return any(updates for part, updates in lora.updates.items() if PREDICTOR not in part)


def check_loras(config: Config, known: ReadLoras) -> None:
    """Before training, refuse a missing or unfitting adapter.

    Only previews download any, and have them kept in `known`.
    """
    if config.is_diffusion and config.predictor:
        previews = bool(config.preview)
        StageLoras(ModelSource(config), known if previews else None, from_hub=previews)


def _check_attention(lora: Lora, config: Config) -> None:
    """Training and the held-out loss share the predictor's keys, so these cannot bring any."""
    stated = config.stated_keys()
    for entry in lora.metadata:
        for name, value in entry.predictor.items():
            if f"predictor.{name}" not in stated and getattr(config.predictor, name) != value:
                raise UserError(
                    f"{lora.key}: {lora.name} was trained with predictor.{name}={value}. Set "
                    "that key, or give the adapter to --lora."
                )
