"""Adds a microphone button. Whisper writes down what you say, on this machine, for you to check and send."""

import io
import wave
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from loadstone.extension import Extension, HttpRequest, Refusal

extension = Extension("Voice input", settings={"model": "openai/whisper-tiny", "language": ""})

RATE = 16_000
QUIETEST = 0.004  # of full scale. Given silence, Whisper makes words up
Samples = NDArray[np.float32]


@extension.worker
def transcribe() -> Callable[[Samples], str]:
    from transformers import WhisperForConditionalGeneration, WhisperProcessor

    processor = WhisperProcessor.from_pretrained(extension.settings["model"])
    model = WhisperForConditionalGeneration.from_pretrained(extension.settings["model"]).eval()

    def listen(samples: Samples) -> str:
        is_long = len(samples) > 30 * RATE  # Whisper hears 30 s at a time, and needs timestamps to go on from there
        whole = {"truncation": False, "padding": "longest"} if is_long else {}
        heard = processor(samples, sampling_rate=RATE, return_tensors="pt", return_attention_mask=True, **whole)
        tokens = model.generate(**heard, return_timestamps=is_long, language=extension.settings["language"] or None)
        return str(processor.batch_decode(tokens, skip_special_tokens=True)[0]).strip()

    return listen


@extension.route("POST", "transcribe")
def write_down(request: HttpRequest) -> dict[str, str]:
    samples = read_wav(request.body)
    if len(samples) < RATE // 10 or np.abs(samples - samples.mean()).max() < QUIETEST:
        raise Refusal("Nothing was heard. Check which microphone the browser uses, and speak up.")
    return {"text": transcribe(samples)}


def read_wav(data: bytes) -> Samples:
    try:
        with wave.open(io.BytesIO(data)) as sound:
            channels, rate, frames = sound.getnchannels(), sound.getframerate(), sound.readframes(sound.getnframes())
            if sound.getsampwidth() != 2 or not 8000 <= rate <= 384_000:
                raise wave.Error
    except (wave.Error, EOFError, RuntimeError):
        raise Refusal("Send a WAV file of 16-bit samples, at 8 kHz or more.") from None
    whole = np.frombuffer(frames, "<i2", len(frames) // (2 * channels) * channels)
    samples = whole.reshape(-1, channels).mean(1) / 32768
    if rate != RATE and (count := len(samples) * RATE // rate) > 1:
        samples = np.fft.irfft(np.fft.rfft(samples), count) * (count / len(samples))
    return np.asarray(samples, np.float32)
