"""An adapter from a model's full form on its pruned form, or the reverse.

All layers but the AdaLN ones are the same in both. Those take a curve over the timestep, so the
curve that the adapter was trained on is fitted as a linear map of this model's, and the map is
folded into the adapter.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from mm.common.errors import UserError, some
from mm.common.runs import names_checkpoint
from mm.device.cpu import HOST
from mm.families.base import PredictorConfig
from mm.families.forms import Forms
from mm.loading.lora.locate import Say
from mm.loading.lora.names import Target, own_layers
from mm.loading.lora.updates import Delta, Difference, Update
from mm.loading.trained import Trained
from mm.nn.lora import Adapter, Factors
from mm.weights.location import Location

MOST_ERROR = 0.1  # of a layer's change. A fit that is worse is not of these two models
_MEASURED_ROWS = 256  # of each layer


class Origin(NamedTuple):
    """What is known of an adapter beside its tensors."""

    name: str
    model: PredictorConfig | None = None  # that it was trained on, if it is a run's
    lacking: Sequence[str] = ()  # its layers that only the other form has


class _Fit(NamedTuple):
    """The other form's curve is close to this one's @ matrix.T + offset."""

    matrix: Tensor
    offset: Tensor | None
    wanted: Tensor  # that curve
    residual: Tensor


class _NotCarried(Exception):
    """Its text is the cause."""


def run_updates(
    adapter: Adapter, config: PredictorConfig, origin: Origin, say: Say, plain: bool = False
) -> list[Update]:
    """A run's adapter as updates to this model."""
    layers = own_layers(config.build())
    updates = [
        Update.of(with_inputs(layers[name]["weight"], change.shape[1]), change)
        for name, change in adapter.items()
        if name in layers
    ]
    lacking = [name for name in adapter if name not in layers]
    return carried(updates, config, origin._replace(lacking=lacking), say, plain)


def with_inputs(target: Target, inputs: int) -> Target:
    return tuple(piece._replace(row_shape=(inputs,)) for piece in target)


def carried(
    updates: list[Update], config: PredictorConfig, origin: Origin, say: Say, plain: bool = False
) -> list[Update]:
    """Updates that all fit this model. What cannot be carried is left out, with the cause.

    The targets of `updates` have the input widths of the model that they were trained on. With
    `plain`, a LoRA stays one that can be trained further, and so changes no bias.
    """
    if not (forms := config.forms()):
        return updates
    shapes = config.tensor_shapes()
    foreign = [u for u in updates if u.target[0].row_shape != shapes[u.target[0].name][1:]]
    causes = []
    if origin.lacking:
        causes.append(
            f"{origin.name} changes {some(sorted(origin.lacking), 2)}, which only the other form "
            "of this model, full or pruned, has. That part is not applied."
        )
    if foreign:
        weight = foreign[0].target[0]
        theirs, ours = weight.row_shape[0], shapes[weight.name][1]
        trained_on = (
            f"{origin.name} was trained on {'a pruned' if theirs < ours else 'the full'} model: "
            f"its AdaLN layers have {theirs} inputs, and this one's have {ours}."
        )
        layers = {_layer(update) for update in foreign}
        others = [update for update in updates if _layer(update) not in layers]
        try:
            fitted, error = _fitted(foreign, forms, config, origin, plain)
        except _NotCarried as cause:
            causes.append(f"{trained_on} Its AdaLN part is not applied, because {cause}")
            updates = others
        else:
            say("%s Its AdaLN part is carried across, with an error of %.1e.", trained_on, error)
            targets = {update.target for update in foreign}
            updates = [update for update in updates if update.target not in targets] + fitted
    if causes and not updates:
        raise UserError(f"{' '.join(causes)} It changes nothing else.")
    for text in causes:
        say("%s", text)
    return updates


def _layer(update: Update) -> str:
    return update.target[0].name.rpartition(".")[0]


def _fitted(
    updates: Sequence[Update], forms: Forms, config: PredictorConfig, origin: Origin, plain: bool
) -> tuple[list[Update], float]:
    """Also returns the largest relative error of any layer's change, over all times."""
    widths = sorted({update.target[0].row_shape[0] for update in updates})
    if len(widths) > 1:
        raise UserError(f"{origin.name} has AdaLN layers of both {some(list(map(str, widths)))}.")
    if any(update.magnitude is not None for update in updates):
        raise _NotCarried("DoRA's magnitudes hold only for the weights that they were trained on.")
    ours, theirs = _curves(forms, config, origin, widths[0])
    is_pruned = ours.shape[1] < theirs.shape[1]
    # A pruned model's AdaLN layers run in fp32. A full one's run in half precision, where a large
    # offset would cancel badly, and its wide curve can make a constant by itself.
    fit = _fit(ours, theirs, is_pruned and not plain, 2**-24 if is_pruned else 2**-9)
    fitted: list[Update] = []
    errors = []
    for target, delta, _ in updates:
        factors = _as_factors(delta)
        errors.append(_error(factors, fit))
        down = factors.down.float()
        product = factors._replace(down=down @ fit.matrix)
        is_wide_matrix = is_pruned and not isinstance(delta, Factors)  # too large to keep
        moved = Difference(product.dense(HOST)) if is_wide_matrix else product
        fitted.append(Update(with_inputs(target, ours.shape[1]), moved))
        if fit.offset is not None:
            bias = tuple(
                piece._replace(name=f"{piece.name.removesuffix('weight')}bias", row_shape=())
                for piece in target
            )
            change = factors.scale * factors.up.float() @ (down @ fit.offset)
            fitted.append(Update(bias, Difference(change)))
    if (error := max(errors)) > MOST_ERROR:
        if is_pruned and plain:
            raise _NotCarried(
                "it needs a change of their biases here, which a LoRA that trains cannot hold. "
                "Sampling with --lora carries it."
            )
        raise _NotCarried(
            f"the best fit over the timesteps is {error:.0%} off. The two may not be forms of one "
            "model."
        )
    return fitted, error


def _curves(
    forms: Forms, config: PredictorConfig, origin: Origin, width: int
) -> tuple[Tensor, Tensor]:
    """This model's, and that of the model that the adapter was trained on."""
    if not (weights := published_files(config)):
        raise _NotCarried("this model starts from random weights.")
    trained_on = origin.model and published_files(origin.model, cached=True)
    theirs = forms.curve(trained_on) if trained_on else forms.other_curve(weights, width)
    if theirs is None:
        raise _NotCarried(
            "carrying it across needs what that model makes of the timestep. Set "
            f"{forms.other_key} to its file or folder."
        )
    return forms.curve(weights), theirs


def published_files(config: PredictorConfig, cached: bool = False) -> Location | None:
    """The published weights that it began with, before any run."""
    while names_checkpoint(config.from_pretrained) and config.is_cached():
        config = Trained.open(str(config.from_pretrained)).predictor
    if names_checkpoint(config.from_pretrained) or (cached and not config.is_cached()):
        return None
    return config.location


def _fit(ours: Tensor, theirs: Tensor, with_offset: bool, rounding: float) -> _Fit:
    """Ridge regression, whose penalty is what rounding `ours` by that share would cost."""
    ours, theirs = ours.double(), theirs.double()
    our_mean = ours.mean(0) if with_offset else torch.zeros_like(ours[0])
    their_mean = theirs.mean(0) if with_offset else torch.zeros_like(theirs[0])
    penalty = len(ours) * rounding**2 * ours.square().mean() / 3
    left, values, right = torch.linalg.svd(ours - our_mean, full_matrices=False)
    gains = (values / (values.square() + penalty)).nan_to_num()
    matrix = ((theirs - their_mean).T @ left * gains) @ right
    offset = their_mean - matrix @ our_mean
    residual = theirs - ours @ matrix.T - offset
    return _Fit(
        matrix.float(), offset.float() if with_offset else None, theirs.float(), residual.float()
    )


def _as_factors(delta: Delta) -> Factors:
    """A whole matrix is its own product with the identity."""
    if isinstance(delta, Factors):
        return delta
    matrix = delta.dense(HOST)
    return Factors(torch.eye(matrix.shape[1]), matrix, 1.0)


def _error(factors: Factors, fit: _Fit) -> float:
    """On evenly spaced rows of the layer's output."""
    rows = factors.up[:: math.ceil(len(factors.up) / _MEASURED_ROWS)].float()
    missed, wanted = (
        (rows @ (factors.down.float() @ curve.T)).norm() for curve in (fit.residual, fit.wanted)
    )
    return float(missed / wanted) if wanted else 0.0
