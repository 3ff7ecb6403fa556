"""HunyuanVideo 1.5's first frame."""

from mm.conditioning.given import Given, MediaConditioner
from mm.encoders.frozen import Encoders
from mm.nn.features import Tensors


class FirstLatent(MediaConditioner):
    """The first frame's own latents, and SigLIP's states of it as it is cropped for the video."""

    model_id: str = "first_latent"
    kinds: tuple[str, ...] = ("first_frame",)
    published: tuple[str, ...] = kinds
    required: tuple[str, ...] = kinds

    def encode_given(self, given: Given, encoders: Encoders) -> Tensors:
        frame = given.media["first_frame"]
        return {"first": encoders.encode_clip(frame)["mean"], "image": encoders.encode_image(frame)}
