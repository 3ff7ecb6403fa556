"""HunyuanVideo 1.5's first frame."""

from mm.conditioning.base import Conditioner, Names
from mm.conditioning.given import Given
from mm.encoders.frozen import Encoders
from mm.nn.features import Tensors


class FirstLatent(Conditioner):
    """The first frame's own latents, and SigLIP's states of it as it is cropped for the video."""

    model_id: str = "first_latent"
    kinds: Names = ("first_frame",)
    published: Names = kinds
    required: Names = kinds

    def encode_given(self, given: Given, encoders: Encoders) -> Tensors:
        frame = given.media["first_frame"]
        return {"first": encoders.encode_clip(frame)["mean"], "image": encoders.encode_image(frame)}
