"""A pass that perturbs a late block equals the prompt's own until there, so it starts there."""

from collections.abc import Hashable, Sequence

from mm.nn.block import Block, TextKeys, run_block
from mm.nn.features import Tensors
from mm.nn.states import Context, Hidden

Row = Sequence[tuple[Block, TextKeys | None]]


class SharedBlocks:
    """Runs the blocks of one batch's passes.

    A step's first unperturbed pass must begin with the rows that its perturbed pass has. The first
    step shows which block that pass perturbs, and so runs all of them.
    """

    def __init__(self) -> None:
        self._first_perturbed = 0
        self._samples = 0
        self._states: dict[Hashable, Tensors] = {}  # before that block, by pipeline stage

    def start_step(self) -> None:
        self._states = {}

    def run(self, stage: Hashable, row: Row, hidden: Hidden, context: Context) -> Hidden:
        if hidden.isolated:
            return run_row(row, hidden, context)
        shared = self._leading(row)
        if hidden.perturbed_blocks:
            wanted = (min(hidden.perturbed_blocks), len(hidden.video))
            if wanted != (self._first_perturbed, self._samples):
                self._first_perturbed, self._samples = wanted
                self._states = {}
            if stage in self._states:
                hidden = hidden.with_states(self._states.pop(stage))
                row = row[shared:]
        elif shared and stage not in self._states:
            for place, (block, keys) in enumerate(row, start=1):
                hidden = run_block(block, hidden, context, keys)
                if place == shared:
                    self._states[stage] = self._first_samples(hidden)
            return hidden
        return run_row(row, hidden, context)

    def _first_samples(self, hidden: Hidden) -> Tensors:
        """Copies, since a view would keep the negative prompts' rows too."""
        states = hidden.states(*hidden.streams)
        return {name: rows[: self._samples].clone() for name, rows in states.items()}

    def _leading(self, row: Row) -> int:
        """How many of these blocks come before the first perturbed one."""
        indices = [block.index for block, _ in row if block.index is not None]
        return len([index for index in indices if index < self._first_perturbed])


def run_row(row: Row, hidden: Hidden, context: Context) -> Hidden:
    for block, keys in row:
        hidden = run_block(block, hidden, context, keys)
    return hidden
