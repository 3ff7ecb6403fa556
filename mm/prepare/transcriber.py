"""What is said in a clip, from Whisper, without what it makes up where nobody speaks."""

import re
import zlib
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np
import torch

from mm.common.errors import UserError, did_you_mean
from mm.media.audio import read_track
from mm.media.base import Media
from mm.prepare.options import Options
from mm.prepare.pretrained import Pretrained, quietly

_RATE, _WINDOW = 16000, 30  # Whisper hears this many samples a second, and seconds at once
_QUIETEST = 1e-3  # the peak below which nobody is heard
# The first two limits are those of Whisper's authors.
_MOST_NO_SPEECH = 0.6
_MOST_COMPRESSION = 2.4
_LEAST_LOG_PROB = -1.5  # Real speech with a few misheard words can be as low as -1.2.
_LEAST_GAIN = 0.7  # in the mean log-probability of a token, over that in silence
_NOT_SPEECH = re.compile(r"\[.*?\]|\(.*?\)|\*.*?\*|[♪♫]")  # as subtitles describe sounds


class Transcriber:
    def __init__(self, options: Options) -> None:
        self.source = Pretrained(options.transcriber, "--transcriber")
        self._language = options.language

    def check(self) -> None:
        if self.source.config.model_type != "whisper":
            raise self.source.error("is not a Whisper model")
        _ = self._processor, self.source.digest
        if self.language and self.language not in (self._language_tokens or ["en"]):
            raise self.source.error(f"does not know the language {self._language}")

    @cached_property
    def language(self) -> str | None:
        """The code of the language that the user gave."""
        from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

        if self._language is None:
            return None
        name = self._language.strip().lower()
        if (code := TO_LANGUAGE_CODE.get(name, name)) not in LANGUAGES:
            raise UserError(
                f"--language {self._language} is neither a name such as German nor a code such as "
                f"de.{did_you_mean(name, TO_LANGUAGE_CODE)}"
            )
        return code

    @cached_property
    def _language_tokens(self) -> dict[str, int]:
        """By code. A model for English alone has none."""
        from transformers import GenerationConfig

        known = getattr(self.source.load(GenerationConfig), "lang_to_id", {})
        return {token.strip("<|>"): number for token, number in known.items()}

    @cached_property
    def _processor(self) -> Any:
        from transformers import WhisperProcessor

        return self.source.load(WhisperProcessor)

    @cached_property
    def _model(self) -> Any:
        from transformers import WhisperForConditionalGeneration

        return self.source.model(WhisperForConditionalGeneration)

    def __call__(self, media: Media, start: float, seconds: float) -> list[str]:
        """The language's name and the words, or nothing."""
        from transformers.models.whisper.tokenization_whisper import LANGUAGES

        heard = [self._hear(samples) for samples in _windows(media, start, seconds)]
        if not (heard := [(code, words) for code, words in heard if words]):
            return []
        code, _ = max(heard, key=lambda part: len(part[1]))
        return [LANGUAGES[code].title(), " ".join(words for _, words in heard)]

    def _encode(self, samples: np.ndarray) -> Any:
        inputs = self._processor.feature_extractor(
            samples, sampling_rate=_RATE, return_tensors="pt"
        )
        return self._model.get_encoder()(inputs.input_features.to(self._model.device))

    @cached_property
    def _silence(self) -> Any:
        return self._encode(np.zeros(_RATE, np.float32))

    def _log_probs(self, sound: Any, tokens: list[int]) -> torch.Tensor:
        """[tokens, vocabulary], of what follows each."""
        given = torch.tensor([tokens], device=self._model.device)
        return self._model(encoder_outputs=sound, decoder_input_ids=given).logits[0].log_softmax(-1)

    @quietly()
    @torch.inference_mode()
    def _hear(self, samples: np.ndarray) -> tuple[str, str]:
        """The language's code and the words."""
        if np.abs(samples).max() < _QUIETEST:
            return "", ""
        model, languages = self._model, self._language_tokens
        sound, settings = self._encode(samples), model.generation_config
        prompt = [settings.decoder_start_token_id]
        first = self._log_probs(sound, prompt)[0].exp().cpu()
        if first[settings.no_timestamps_token_id - 1] > _MOST_NO_SPEECH:  # the token for no speech
            return "", ""
        code, task = "en", {}
        if languages:
            code = self.language or max(languages, key=lambda code: float(first[languages[code]]))
            task = {"language": code, "task": "transcribe"}
            prompt += [languages[code], settings.task_to_id["transcribe"]]
        prompt.append(settings.no_timestamps_token_id)
        tokens = model.generate(encoder_outputs=sound, return_timestamps=False, **task)[0].tolist()
        tokens = [token for token in tokens if token < settings.eos_token_id]
        text = self._processor.tokenizer.decode(tokens)
        words = " ".join(_NOT_SPEECH.sub(" ", text).split())
        repeats = len(text.encode()) > _MOST_COMPRESSION * len(zlib.compress(text.encode()))
        if repeats or not any(map(str.isalnum, words)):
            return "", ""

        def likelihood(encoded: Any) -> float:
            log_probs = self._log_probs(encoded, prompt + tokens[:-1])[len(prompt) - 1 :]
            return float(log_probs[range(len(tokens)), tokens].mean())

        # Stock phrases such as "Thank you." are about as likely where there is no sound at all.
        is_heard = likelihood(sound) > max(_LEAST_LOG_PROB, likelihood(self._silence) + _LEAST_GAIN)
        return code, words if is_heard else ""


def _windows(media: Media, start: float, seconds: float) -> Iterator[np.ndarray]:
    """Mono sound in pieces that Whisper can take, each ending at a quiet moment."""
    while seconds > 0.05:
        length = min(seconds, _WINDOW)
        if (track := read_track(media, start, length, _RATE)) is not None:
            samples = track.mean(axis=0)
            if seconds > _WINDOW and len(samples) == _WINDOW * _RATE:
                fifths = np.square(samples).reshape(-1, _RATE // 5).sum(axis=1)
                length = (100 + fifths[100:].argmin() + 0.5) / 5  # in its last 10 seconds
            yield samples[: round(length * _RATE)]
        start += length
        seconds -= length
