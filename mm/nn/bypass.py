"""How the tokens that routing picks leave the row of blocks, and return to it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from mm.nn.states import Hidden
from mm.nn.token_split import TokenSplit


def leave(hidden: Hidden, split: TokenSplit, aligned_streams: Sequence[str]) -> Hidden:
    """The kept tokens go on alone, and are shared out among the ranks anew."""
    assert hidden.kept is not None
    bypass = hidden.states(*aligned_streams)
    mine = split.mine(hidden.kept, 1)
    kept = {name: _rows(split.gather(x, hidden.tokens), mine) for name, x in bypass.items()}
    return hidden.with_states(kept)._replace(bypass=bypass)


def rejoin(hidden: Hidden, split: TokenSplit) -> Hidden:
    """The kept tokens return to their places among those that bypassed the route."""
    kept = hidden.kept
    assert kept is not None
    numbers = torch.arange(kept.shape[1], device=kept.device).expand_as(kept)
    places = split.mine(kept.new_full((len(kept), hidden.tokens), -1).scatter(1, kept, numbers), 1)
    states = {}
    for name, routed in hidden.states(*hidden.bypass).items():
        through = _rows(split.gather(routed, kept.shape[1]), places.clamp(min=0))
        states[name] = torch.where(places[..., None] < 0, hidden.bypass[name], through)
    return hidden.with_states(states)._replace(kept=None, bypass={})


def _rows(states: Tensor, rows: Tensor) -> Tensor:
    return states.gather(1, rows[..., None].expand(-1, -1, states.shape[2]))
