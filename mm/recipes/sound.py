"""The loss on a clip's sound, which is logged apart from the video's."""

from collections.abc import Callable

from torch import Tensor

from mm.families.spec import ModelSpec
from mm.nn.features import AUDIO, Tensors
from mm.recipes.noising import NoisedBatch

FIGURES = ("video_loss", "audio_loss")


def with_sound(
    losses: Tensor,
    prediction: Tensors,
    batch: NoisedBatch,
    spec: ModelSpec,
    record: Callable[[str, Tensor, float], None] = lambda *_: None,
) -> Tensor:
    """From each sample's loss on its video to its whole loss."""
    if spec.audio_ae:
        record("video_loss", losses.sum(), batch.weight)
    if not (target := batch.audio_target):
        return losses
    audio, weight = target.squared_error(prediction[AUDIO]), spec.diffusion.audio_weight
    record("audio_loss", audio.sum(), batch.weight)
    return losses + (1.0 if weight is None else weight) * audio
