"""`mm.SoRAModel`: the parts of the `sora` recipe as one module, for a loop of the user's own."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mm import device
from mm.common.errors import UserError
from mm.conditioning.given import PICTURES
from mm.data.store import recorded_digests, with_ae_dtype
from mm.device import current
from mm.distributed.packing import pack, unpack
from mm.encoders.frozen import Encoders
from mm.families.base import Expert
from mm.loading.config import Config
from mm.loading.stages import check_parts
from mm.media.audio import LEAST_COVERED
from mm.media.mixing import in_range, resampled
from mm.nn.features import AUDIO, VIDEO, Features, Tensors, by_name
from mm.nn.predictor import Predictor
from mm.nn.states import Hidden
from mm.parallel.experts import build_predictor
from mm.recipes.guidance import guided_targets, keep_guidance, without_prompt
from mm.recipes.losses import stream_losses, total_loss
from mm.recipes.noising import NoisedBatch, Target, add_noise
from mm.weights.shards import Shard


@dataclass
class Prediction:
    """What the predictor returned for B samples, and what it should have returned.

    Attributes:
        outputs: Each stream's prediction by name: `"video"`, and `"audio"` if any clip has sound.
        targets: Each stream's target. A sample that lacks the stream has the weight 0 in it.
    """

    outputs: Tensors
    targets: Mapping[str, Target]

    @property
    def output(self) -> Tensor:
        """The video's prediction, [B, C, T, H, W]."""
        return self.outputs[VIDEO]

    @property
    def target(self) -> Target:
        """The video's target."""
        return self.targets[VIDEO]


class _Pass(NamedTuple):
    """Samples that share a forward pass, on their way through the pipeline stages."""

    states: Any  # `Inputs`, then `Hidden` between stages, and at last the prediction
    unprompted: Any  # the same for the empty prompt, if the targets keep a distilled guidance
    targets: Mapping[str, Target]


class SoRAModel(nn.Module):
    """A frozen autoencoder and text encoders, a diffusion objective and a trainable predictor.

    Only the predictor's weights are among its parameters. A step of training is
    `model.compute_loss(model([model.encode(clip, caption, seed)])).backward()`.

    Args:
        config: From `mm.load_config`. The parts are loaded onto its device.
        predictor: One that is used as it is, in place of the config's.
        encoders: The same for the frozen encoders.
        expert: Of a model with two, the one to train. It defaults to the first that the config
            trains.

    Attributes:
        predictor: The network that trains.
        diffusion: The objective, which draws timesteps and noise.
    """

    def __init__(
        self,
        config: Config,
        *,
        predictor: Predictor | None = None,
        encoders: Encoders | None = None,
        expert: Expert | None = None,
    ) -> None:
        super().__init__()
        chosen = current() if predictor else device.select(config.train.device)
        config = config.with_values({"train": chosen.with_defaults(config.train)})
        self.config = config = with_ae_dtype(config, type(chosen))
        self.spec = config.spec
        self.precision = config.dtype
        self.diffusion = self.spec.diffusion
        self.expert = expert or next(e for e in self.spec.predictor.experts() if e.chosen)
        if predictor is None:
            check_parts(config, recorded_digests(config))
            predictor = build_predictor(config, self.expert)
        self.predictor = predictor
        self.encoders = encoders or self.spec.build_encoders(
            self.precision, video=not config.load_video_features, text=not config.load_text_features
        )
        self._received: Tensor | None = None

    @property
    def ae(self) -> nn.Module | None:
        """The frozen video autoencoder, or None with `load_video_features`."""
        return self.encoders.ae

    @property
    def text_encoder(self) -> Sequence[nn.Module]:
        """The frozen text encoders. There are none with `load_text_features`."""
        return self.encoders.text

    @property
    def pre_process(self) -> bool:
        """Whether this is the first pipeline stage, which takes the batch."""
        return self.predictor.pre_process

    @property
    def post_process(self) -> bool:
        """Whether this is the last pipeline stage, which returns a prediction."""
        return self.predictor.post_process

    def encode(
        self,
        clip: Tensor,
        caption: str,
        seed: int,
        mask: Tensor | None = None,
        sound: tuple[Tensor | np.ndarray, int] | None = None,
        start: float = 0.0,
        **inputs: Any,
    ) -> Features:
        """Encode one sample, without gradients.

        Args:
            clip: Float frames, [3, T, H, W] in -1..1, at `data.fps`.
            caption: Its text.
            seed: Decides its conditions, latent sample, timestep and noise.
            mask: Weights for the video's loss, which broadcast to its latents [C, T', H', W'].
            sound: For a model with sound, `(samples, rate)` as `generate` returns them: float
                [channels, N] in -1..1, from the clip's start. It is resampled and cut to the
                clip. Without it, the sample trains the video alone.
            start: The time of its first frame in its file, in seconds, for the conditioners.
            **inputs: What its manifest row would hold for the conditioners, such as `actions`.
        """
        files = {} if sound is None else {AUDIO: self._fitted(*sound, frames=clip.shape[1])}
        conditioning = self.spec.conditioning
        row = conditioning.checked_row(inputs)
        kinds = conditioning.draw(seed, clip.shape[1], row)
        encoded = self.spec.encode(clip, self.encoders, [kinds], files, row, start)
        video = conditioning.select(encoded, kinds)
        text = self.encoders.encode_caption(caption, video.get(PICTURES))
        return Features(video, text, seed, mask=mask)

    def set_input_tensor(self, packed: Tensor | Sequence[Tensor | None] | None) -> None:
        """Give a later stage the tensor that the stage before it returned, or a list of that."""
        self._received = packed[0] if isinstance(packed, Sequence) else packed

    def add_noise(self, batch: Sequence[Features]) -> NoisedBatch:
        """The predictor's inputs and each stream's target, for samples that can share a pass."""
        noised = add_noise(batch, self.config, self.spec, self.expert.noise)
        if not self.diffusion.keeps_guidance:
            return noised
        if not (self.pre_process and self.post_process):
            raise UserError("With diffusion.distilled_guidance, only the last stage has targets.")
        with current().autocast(self.precision):
            return keep_guidance(noised, self.spec, self.predictor, self._empty_prompt())

    def forward(self, batch: Sequence[Features] = ()) -> Prediction | Tensor:
        """Noise the samples and run the predictor.

        Args:
            batch: B samples of one shape, from `encode`. A later pipeline stage needs none.

        Returns:
            A prediction for `compute_loss`. Before the last stage, it returns the next stage's
            input: one tensor [1, 1, N] that holds the states and the targets, and that must
            arrive unchanged.
        """
        waiting = self._noised_passes(batch) if self.pre_process else self._received_passes()
        passes = [self._run(forward_pass) for forward_pass in waiting]
        if not self.post_process:
            return pack(passes)
        predictions = []
        for output, unprompted, targets in passes:
            if unprompted is not None:
                targets = guided_targets(targets, unprompted, self.spec)
            predictions.append(Prediction(by_name(output), targets))
        return _joined(predictions)

    def compute_loss(self, prediction: Prediction) -> Tensor:
        """The scalar mean over the samples of each one's masked mean squared error.

        As in `mm train`, the sound's error is added with the weight `diffusion.audio_weight`.
        """
        losses = stream_losses(prediction.outputs, prediction.targets)
        return total_loss(losses, self.diffusion).mean()

    def sharded_state_dict(self) -> dict[str, Shard]:
        """The pieces of the trainable weights that are held here, by their checkpoint names."""
        weights = self.predictor.named_weights().items()
        return {self.expert.prefix + n: Shard.of(w) for n, w in weights if w.requires_grad}

    def _noised_passes(self, batch: Sequence[Features]) -> Iterator[_Pass]:
        empty = self._empty_prompt() if self.diffusion.keeps_guidance else None
        for samples in [[sample] for sample in batch] if self.spec.one_at_a_time else [batch]:
            noised = add_noise(samples, self.config, self.spec, self.expert.noise)
            unprompted = without_prompt(noised.inputs, self.spec, empty) if empty else None
            yield _Pass(noised.inputs, unprompted, noised.targets)

    def _received_passes(self) -> Iterator[_Pass]:
        if self._received is None:
            raise UserError("A later pipeline stage needs set_input_tensor before each call.")
        passes = unpack(self._received)
        self._received = None
        for hidden, unprompted, plain_targets in passes:
            targets = {name: Target(*fields) for name, fields in plain_targets.items()}
            yield _Pass(Hidden(*hidden), unprompted and Hidden(*unprompted), targets)

    def _run(self, forward_pass: _Pass) -> _Pass:
        states, unprompted, targets = forward_pass
        # The passes cannot share an autocast, whose copies of the weights would have no gradients.
        if unprompted is not None:
            with torch.no_grad(), current().autocast(self.precision):
                unprompted = self.predictor(unprompted)
        with current().autocast(self.precision):
            return _Pass(self.predictor(states), unprompted, targets)

    def _empty_prompt(self) -> tuple[Tensor, ...]:
        if not self.encoders.text:
            raise UserError(
                "In SoRAModel, diffusion.distilled_guidance needs the text encoders. Set "
                "load_text_features=false, or use mm train."
            )
        return self.encoders.encode_caption("")

    def _fitted(self, samples: Tensor | np.ndarray, rate: int, frames: int) -> Tensor:
        """The sound as the audio autoencoder takes it, for a clip of that many frames."""
        ae = self.spec.audio_ae
        if not ae or frames == 1:
            what = "a still" if ae else f"predictor.model_id={self.spec.predictor.model_id}"
            raise UserError(f"encode got a sound, and {what} has none.")
        samples = torch.as_tensor(samples)
        if not samples.is_floating_point() or samples.ndim != 2 or len(samples) > 2 or rate < 1:
            raise UserError(
                "sound must be (samples, rate), with float samples [channels, N] of one or two "
                f"channels. It has {samples.dtype} {list(samples.shape)} at {rate} Hz."
            )
        samples = samples.float().mean(0, keepdim=True) if ae.channels == 1 else samples.float()
        stream = resampled(samples.expand(ae.channels, -1).numpy(force=True), rate, ae.sample_rate)
        seconds = frames / self.spec.fps
        length = round(seconds * ae.sample_rate)
        if stream.shape[1] < LEAST_COVERED * length:
            raise UserError(
                f"The sound lasts {samples.shape[1] / rate:.2f} s, and the clip {seconds:.2f} s at "
                f"data.fps={self.spec.fps:g}."
            )
        return F.pad(torch.from_numpy(in_range(stream)), (0, length - stream.shape[1]))


def _joined(parts: Sequence[Prediction]) -> Prediction:
    """One prediction from those of several passes, of which some may lack a stream."""
    if len(parts) == 1:
        return parts[0]
    outputs = {}
    targets = {}
    for name in dict.fromkeys(name for part in parts for name in part.targets):
        example = next(part.targets[name] for part in parts if name in part.targets)
        absent = Target(torch.zeros_like(example.values), torch.zeros_like(example.weight), None)
        found = [part.targets.get(name, absent) for part in parts]
        masks = [torch.ones_like(t.values) if t.mask is None else t.mask for t in found]
        values = torch.cat([target.values for target in found])
        weights = torch.cat([target.weight for target in found])
        targets[name] = Target(values, weights, torch.cat(masks))
        outputs[name] = torch.cat([part.outputs.get(name, absent.values) for part in parts])
    return Prediction(outputs, targets)
