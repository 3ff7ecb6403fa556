"""Intervals that another trainer counts in epochs, as our steps."""

import math

from mm.common.errors import UserError
from mm.common.progress import Progress
from mm.config.schema import RawConfig
from mm.data.scanning import scan
from mm.importing.imported import Imported


def count_epochs(imported: Imported, config: RawConfig | None, progress: Progress) -> None:
    """`config` is the import so far, or None if that does not load."""
    steps = 0
    if config:
        try:
            samples = scan(config.data, progress=progress).epoch_samples
            steps = math.ceil(samples / config.train.global_batch_size)
        except UserError:
            steps = 0  # Training and mm check say what is wrong with the data.
    for key, epochs in imported.in_epochs.items():
        if steps:
            imported.settings[key] = max(1, round(epochs * steps))
        else:
            imported.leave_out(
                f"{key} of {epochs:g} epoch(s): it counts steps, and the data could not be read "
                "to count them. mm check prints the steps of an epoch."
            )
    if steps:
        keys = ", ".join(imported.in_epochs)
        imported.advice.append(
            f"Epochs were turned into steps for {keys}. With the files that are there now, an "
            f"epoch has {steps} step(s)."
        )
