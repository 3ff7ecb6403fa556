"""What one video's denoising steps share."""

from collections.abc import Sequence

from torch import Tensor

from mm.nn.predictor import Block, Context, Hidden, TextKeys


class StepCache:
    """A `BlockRunner` for one video.

    Cross-attention's keys and values are computed once, which changes nothing. With an `interval`
    above 1, the steps in between run only the first block, and add what the others added last.
    """

    def __init__(self, interval: int, keep_keys: bool = True) -> None:
        """The keys need every block's weights at once, which a streamed model does not have."""
        self._interval, self._keep_keys = interval, keep_keys
        self._keys: list[TextKeys | None] = []
        self._added: Tensor | None = None
        self.step = (0, 1)  # done, and in all

    def _is_skipped(self) -> bool:
        """The first fifth lays out the picture and the last step sharpens it, so both run whole."""
        done, steps = self.step
        start = steps // 5
        return start < done < steps - 1 and (done - start) % self._interval > 0

    def __call__(self, blocks: Sequence[Block], hidden: Hidden, context: Context) -> Hidden:
        self._keys = self._keys or [
            block.text_keys(hidden.text, context) if self._keep_keys else None for block in blocks
        ]
        video, text, first = hidden.video, hidden.text, None
        for block, keys in zip(blocks, self._keys, strict=True):
            video, changed = block(video, text if keys is None else keys, hidden.time, context)
            text = text if changed is None else changed
            if first is None:
                first = video
                if self._added is not None and self._is_skipped():
                    return hidden._replace(video=video + self._added)
        if self._interval > 1 and first is not None:
            self._added = video - first
        return hidden._replace(video=video)
