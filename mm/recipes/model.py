"""`mm.SoRAModel`: the parts of the `sora` recipe as one module, for a loop of the user's own."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from mm import device
from mm.common.errors import UserError
from mm.conditioning.given import PICTURES
from mm.data.store import recorded_digests
from mm.device import current
from mm.distributed.packing import pack, unpack
from mm.encoders.frozen import Encoders
from mm.families.base import Expert
from mm.loading.config import Config
from mm.loading.quantized import formats_of
from mm.loading.stages import check_parts
from mm.loading.weights import fill_adapters, fill_base
from mm.nn.features import VIDEO, Features, by_name
from mm.nn.predictor import Hidden, Inputs, Predictor
from mm.nn.quantized import quantize
from mm.recipes.guidance import keep_guidance
from mm.recipes.noising import NoisedBatch, Target, add_noise
from mm.transforms.lora import inject
from mm.weights.shards import Shard


@dataclass
class Prediction:
    output: Tensor
    target: Target


class SoRAModel(nn.Module):
    """A frozen autoencoder and text encoders, a diffusion objective and a trainable predictor,
    loaded onto the config's device. Parts that are passed in are used as they are."""

    def __init__(
        self,
        config: Config,
        *,
        predictor: Predictor | None = None,
        encoders: Encoders | None = None,
        expert: Expert | None = None,
    ) -> None:
        super().__init__()
        here = current() if predictor else device.select(config.train.device)
        self.config = config = config.with_values({"train": here.with_defaults(config.train)})
        self.spec, self.precision = config.spec, config.dtype
        self.expert = expert or next(e for e in self.spec.predictor.experts() if e.chosen)
        if predictor is None:
            check_parts(config, recorded_digests(config))
            predictor = self.expert.config.build()
            if config.lora:
                quantize(predictor, formats_of(predictor, self.expert.config))
                inject(predictor, config.lora, self.precision)
            fill_base(predictor.to_empty(device=here.torch_device), self.expert, config.train.seed)
            if config.lora:
                fill_adapters(predictor, self.expert, config)
        self.predictor, self.diffusion = predictor, self.spec.diffusion
        self.encoders = encoders or self.spec.build_encoders(
            self.precision, video=not config.load_video_features, text=not config.load_text_features
        )
        self._input: Tensor | None = None

    @property
    def ae(self) -> nn.Module | None:
        return self.encoders.ae

    @property
    def text_encoder(self) -> Sequence[nn.Module]:
        return self.encoders.text

    def encode(self, clip: Tensor, caption: str, seed: int, mask: Tensor | None = None) -> Features:
        """One clip, [3, T, H, W] in -1..1. `mask` weighs its loss and broadcasts to its latents."""
        conditioning = self.spec.conditioning
        kinds = conditioning.draw(seed, clip.shape[1])
        video = conditioning.select(self.spec.encode(clip, self.encoders, [kinds]), kinds)
        text = self.encoders.encode_caption(caption, video.get(PICTURES))
        return Features(video, text, seed, mask=mask)

    @property
    def pre_process(self) -> bool:
        """Whether this is the first pipeline stage, which takes the batch."""
        return self.predictor.pre_process

    @property
    def post_process(self) -> bool:
        """Whether this is the last pipeline stage, which returns a prediction."""
        return self.predictor.post_process

    def set_input_tensor(self, packed: Tensor | Sequence[Tensor | None] | None) -> None:
        """Give a later stage what the one before it returned."""
        self._input = packed[0] if isinstance(packed, Sequence) else packed

    def add_noise(self, batch: Sequence[Features]) -> NoisedBatch:
        noised = add_noise(batch, self.config, self.spec, self.expert.noise)
        if not self.diffusion.keeps_guidance:
            return noised
        if not (self.encoders.text and self.post_process):
            raise UserError(
                "In SoRAModel, diffusion.distilled_guidance needs the text encoders and a whole "
                "predictor. Use mm train, or set it to 1."
            )
        empty = self.encoders.encode_caption("")
        with current().autocast(self.precision):
            return keep_guidance(noised, self.spec, self.predictor, empty)

    def forward(self, batch: Sequence[Features] = ()) -> Prediction | Tensor:
        """A prediction for `compute_loss`; or, before the last stage, the next stage's input.

        That is one tensor, with the target in it, so later stages need no data.
        """
        inputs: Inputs | Hidden
        if len(batch) > 1 and self.spec.one_at_a_time:
            return _joined([self([sample]) for sample in batch])
        if self.pre_process:
            inputs, target, *_ = self.add_noise(batch)
        else:
            assert self._input is not None, "a later stage needs set_input_tensor before forward"
            (hidden, rest), self._input = unpack(self._input), None
            inputs, target = Hidden(*hidden), Target(*rest)
        with current().autocast(self.precision):
            output = self.predictor(inputs)
        if not self.post_process:
            return pack((output, target))
        return Prediction(by_name(output)[VIDEO], target)

    def compute_loss(self, prediction: Prediction) -> Tensor:
        """The mean over samples of each one's masked mean squared error."""
        return prediction.target.squared_error(prediction.output).mean()

    def sharded_state_dict(self) -> dict[str, Shard]:
        """The pieces of the trainable weights that are held here: what a checkpoint saves."""
        weights = self.predictor.named_weights().items()
        return {self.expert.prefix + n: Shard.of(w) for n, w in weights if w.requires_grad}


def _joined(parts: Sequence[Prediction]) -> Prediction:
    values, weights, masks = zip(*(part.target for part in parts), strict=True)
    whole = [
        torch.ones_like(v) if mask is None else mask for v, mask in zip(values, masks, strict=True)
    ]
    target = Target(torch.cat(values), torch.cat(weights), torch.cat(whole))
    return Prediction(torch.cat([part.output for part in parts]), target)
