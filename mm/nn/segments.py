"""Packing: batches of different shapes as the segments of one sequence.

All that treats tokens alone sees one sample. Attention takes the sequence apart again, so it needs
no mask, and each segment can be dense, sparse or split over ranks as it would be alone.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mm.nn.layers import Rotary
from mm.nn.states import Context, Hidden


class Segments:
    """Not a tuple, so that the compiler does not depend on how many there are."""

    def __init__(self, batches: Sequence[Hidden], contexts: Sequence[Context]) -> None:
        self._contexts = contexts
        self._video = [batch.video.shape[:2] for batch in batches]
        self._text = [batch.text.shape[:2] for batch in batches]
        self._time = [batch.time.shape[:2] for batch in batches]
        self.has_dropout = any(context.lora_masks is not None for context in contexts)

    def join(self, batches: Sequence[Hidden]) -> tuple[Hidden, Context]:
        """Each of the states becomes [1, all rows, ...]."""
        names = ("video", "text", "time")
        video, text, time = (_joined([getattr(batch, name) for batch in batches]) for name in names)
        time_rows = []
        text_time_rows = []
        tables = []
        start = 0
        for batch, context in zip(batches, self._contexts, strict=True):
            samples, rows = batch.time.shape[:2]
            firsts = torch.arange(start, start + samples * rows, rows, device=video.device)[:, None]
            inner = firsts if context.time_rows is None else firsts + context.time_rows
            time_rows.append(inner.expand(-1, batch.video.shape[1]))
            text_time_rows.append((firsts + rows - 1).expand(-1, batch.text.shape[1]))
            tables.append([table.expand(samples, -1, -1, -1) for table in context.rotary or ()])
            start += samples * rows
        joined = [_joined(axis)[0] for axis in zip(*tables, strict=True)]
        return batches[0]._replace(video=video, text=text, time=time), Context(
            tokens=0,  # each segment has its own count
            rotary=Rotary(*joined) if joined else None,
            time_rows=_joined(time_rows),
            text_time_rows=_joined(text_time_rows),
            segments=self,
        )

    def split(self, hidden: Hidden, batches: Sequence[Hidden]) -> list[Hidden]:
        states = _apart(hidden.video, self._video), _apart(hidden.text, self._text)
        return [
            batch._replace(video=v, text=t) for batch, v, t in zip(batches, *states, strict=True)
        ]

    def in_turn(
        self, block: Callable[..., Any], video: Tensor, text: Tensor, time: Tensor
    ) -> tuple[Tensor | None, ...]:
        states = _apart(video, self._video), _apart(text, self._text), _apart(time, self._time)
        results = map(block, *states, self._contexts)
        return tuple(
            None if pieces[0] is None else _joined(pieces) for pieces in zip(*results, strict=True)
        )

    @torch.compiler.disable
    def each(
        self,
        attend: Callable[[Sequence[Tensor], Sequence[Tensor], Context], Sequence[Tensor]],
        video: Sequence[Tensor],
        text: Sequence[Tensor],
    ) -> list[Tensor]:
        videos = [_apart(x, self._video) for x in video]
        texts = [_apart(x, self._text) for x in text]
        results = [
            attend([x[index] for x in videos], [x[index] for x in texts], context)
            for index, context in enumerate(self._contexts)
        ]
        return [_joined(pieces) for pieces in zip(*results, strict=True)]


def _joined(batches: Sequence[Tensor]) -> Tensor:
    return torch.cat([batch.flatten(0, 1) for batch in batches])[None]


def _apart(rows: Tensor, sizes: Sequence[torch.Size]) -> list[Tensor]:
    pieces = rows.squeeze(0).split([size.numel() for size in sizes])
    return [piece.unflatten(0, size) for piece, size in zip(pieces, sizes, strict=True)]
