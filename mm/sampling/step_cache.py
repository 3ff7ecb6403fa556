"""What the denoising steps of one prompt share."""

from collections.abc import Sequence

from mm.nn.block import Block, TextKeys, run_block
from mm.nn.features import VIDEO, Tensors
from mm.nn.states import Context, Hidden


class StepCache:
    """A `BlockRunner` for passes that differ only in their step.

    Cross-attention's keys and values are computed once, which changes nothing. With an `interval`
    above 1, the steps in between run only the first block, and add to every stream what the other
    blocks added to it last.
    """

    def __init__(self, interval: int, keep_keys: bool = True) -> None:
        """The keys need every block's weights at once, which a streamed model does not have."""
        self.step = (0, 1)  # those that are done, and all
        self._interval = interval
        self._keep_keys = keep_keys
        self._keys: list[TextKeys | None] = []
        self._added: Tensors = {}

    def __call__(self, blocks: Sequence[Block], hidden: Hidden, context: Context) -> Hidden:
        self._keys = self._keys or [
            block.text_keys(hidden.text, context) if self._keep_keys else None for block in blocks
        ]
        hidden = run_block(blocks[0], hidden, context, self._keys[0])
        first = _states(hidden) if self._interval > 1 else {}
        if self._added and self._is_skipped():
            states = {name: first.get(name, 0) + added for name, added in self._added.items()}
            return hidden._replace(video=states.pop(VIDEO), streams=states)
        for block, keys in zip(blocks[1:], self._keys[1:], strict=True):
            hidden = run_block(block, hidden, context, keys)
        if first:
            self._added = {name: x - first.get(name, 0) for name, x in _states(hidden).items()}
        return hidden

    def _is_skipped(self) -> bool:
        """The first fifth lays out the picture and the last step sharpens it, so both run whole."""
        done, steps = self.step
        start = steps // 5
        return start < done < steps - 1 and (done - start) % self._interval > 0


def _states(hidden: Hidden) -> Tensors:
    return {VIDEO: hidden.video, **hidden.streams}
