"""The seam at which context parallelism shares out the video's tokens."""

from torch import Tensor


class TokenSplit:
    """Which video tokens this rank computes. On one device, that is all of them."""

    def mine(self, tensor: Tensor, dim: int) -> Tensor:
        """This rank's share along that dimension."""
        return tensor

    def gather(self, tokens: Tensor, total: int) -> Tensor:
        """All shares, for ranks that go on with different work, so that gradients add up."""
        return tokens

    def whole(self, tokens: Tensor, total: int) -> Tensor:
        """All shares, for a loss that every rank computes alike."""
        return tokens

    def once(self, tensor: Tensor) -> Tensor:
        """What every rank has whole, for such a loss. Its gradient counts once in all."""
        return tensor
