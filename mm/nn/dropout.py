"""`lora.dropout` in an adapted layer. `mm.transforms.dropout` hands out the masks."""

from torch import Tensor


class Droppable:
    """Is mixed into a layer whose update passes through channels that a sample may do without."""

    keep: Tensor | None = None  # [B, rank] in fp32: 0, or 1 / (1 - dropout)

    def dropped(self, middle: Tensor) -> Tensor:
        """`middle` is [B, ..., channels], or the same as rows. Channel c has the mask c % rank."""
        if self.keep is None or not middle.numel():
            return middle
        samples, rank = self.keep.shape
        channels = middle.shape[-1]
        keep = self.keep
        if channels != rank:
            keep = keep.repeat(1, -(-channels // rank))[:, :channels]
        masked = middle.reshape(samples, -1, channels) * keep[:, None]
        return masked.to(middle.dtype).reshape(middle.shape)
