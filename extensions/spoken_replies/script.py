"""Reads replies aloud in a Piper voice, on this machine: one at the press of a button, or each as it ends."""

import io
import re
import wave
from collections.abc import Callable
from pathlib import Path

from markdown_it import MarkdownIt

from loadstone.extension import Extension, HttpRequest, HttpResponse, Refusal

# The voice is a name in rhasspy/piper-voices, or the path of an .onnx file with its .onnx.json beside it.
extension = Extension("Spoken replies", settings={"voice": "en_US-ljspeech-medium"})
extension.requires("piper-tts", "1.8.0", module="piper")

LONGEST = 2000  # characters at a time. The memory that Piper takes grows with the square of a sentence's length
SENTENCE = re.compile(r"\S.{0,400}?(?:[.?!。]+[\"”')]*(?=\s)|$)|\S.{0,400}(?=\s)|\S{1,400}")


@extension.worker
def synthesize() -> Callable[[list[str]], bytes]:
    from piper import PiperVoice

    voice = PiperVoice.load(*voice_files(extension.settings["voice"]))

    def say(sentences: list[str]) -> bytes:
        with wave.open(written := io.BytesIO(), "wb") as sound:
            sound.setparams((1, 2, voice.config.sample_rate, 0, "NONE", ""))
            for chunk in (chunk for sentence in sentences for chunk in voice.synthesize(sentence)):
                sound.writeframes(chunk.audio_int16_bytes + bytes(voice.config.sample_rate // 5 * 2))
        return written.getvalue()

    return say


def voice_files(voice: str) -> tuple[str, str]:
    if (path := Path(voice).expanduser()).is_file():
        return str(path), f"{path}.json"
    if not (match := re.fullmatch(r"(([a-z]+)_[A-Z]+)-(\w+)-(\w+)", voice)):
        raise Refusal(f"There is no voice {voice}. Name one like en_US-ljspeech-medium, or give an .onnx file.")
    from huggingface_hub import hf_hub_download

    name = f"{match[2]}/{match[1]}/{match[3]}/{match[4]}/{voice}.onnx"
    return hf_hub_download("rhasspy/piper-voices", name), hf_hub_download("rhasspy/piper-voices", f"{name}.json")


@extension.route("POST", "sentences")
def sentences(request: HttpRequest) -> list[str]:
    """Of a reply in Markdown, without its marks and code blocks. The page plays one while the next is made."""
    blocks = [
        "".join(" " if part.type.endswith("break") else part.content for part in token.children or ())
        for token in MarkdownIt("js-default").parse(request.body.decode(errors="replace"))
    ]
    return [sentence for block in blocks for sentence in SENTENCE.findall(block) if re.search(r"\w", sentence)]


@extension.route("POST", "speak")
def speak(request: HttpRequest) -> HttpResponse:
    text = " ".join(request.body.decode(errors="replace").replace("\0", " ").split())
    if not 0 < len(text) <= LONGEST:
        raise Refusal(f"Send from 1 to {LONGEST:,} characters of text to speak.")
    return HttpResponse(synthesize(SENTENCE.findall(text)), "audio/wav")
