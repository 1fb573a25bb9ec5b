"""The extensions that come with Loadstone, on their real models."""

import io
import json
import re
import shutil
import wave
from pathlib import Path

import psutil
import pytest
from huggingface_hub import hf_hub_download

from scripts.harness import STARTER, Server, role_of
from tests.support.chats import pdf
from tests.support.client import complete, error_of, say

FILES = {
    "garden/plants.md": b"# Garden\n\nWater the tomatoes every morning in July, and feed them once a week.",
    "wifi.pdf": pdf("The password for the office wireless network is marmalade42."),
    "long.txt": ("The committee met and adjourned. " * 300 + "\n\nThe spare key is under the blue flowerpot.").encode(),
    "photo.jpg": b"\xff\xd8\0\0",
}


def steady_voice(folder):
    """The default voice without its noise, which makes Whisper mishear a word now and then."""
    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    weights, config = (Path(hf_hub_download("rhasspy/piper-voices", name + ending)) for ending in ("", ".json"))
    settings = json.loads(config.read_text("utf-8"))
    settings["inference"] |= {"noise_scale": 0, "noise_w": 0}
    (folder / "voice.onnx.json").write_text(json.dumps(settings))
    return str(shutil.copy(weights, folder / "voice.onnx"))


@pytest.fixture(scope="module")
def server(tmp_path_factory, starter_dir):
    home = tmp_path_factory.mktemp("bundled")
    for name, data in FILES.items():
        (path := home / "papers" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    settings = {"documents-folder": str(home / "papers"), "example-banned_word": "Paris"}
    settings["spoken_replies-voice"] = steady_voice(home)
    (home / "settings.json").write_text(json.dumps(settings))
    flags = f"--model-dir={starter_dir}", f"--model={STARTER}", f"--settings={home / 'settings.json'}"
    (home / "users.txt").write_text("ada:a\nbob:b")
    with Server(
        home,
        "--api-key=none",
        f"--gradio-auth-path={home / 'users.txt'}",
        "--no-spare-worker",
        "--no-ui",
        *flags,
        "--extensions",
        "documents",
        "voice_input",
        "spoken_replies",
        "example",
    ) as running:
        running.http.auth = ("ada", "a")
        yield running


def test_another_user_is_told_nothing_of_the_documents_or_of_everyones_replies(server):
    def asked_by(user):
        body = {"messages": [{"role": "user", "content": "How often are tomatoes watered?"}], "max_tokens": 1}
        return server.http.post("/v1/chat/completions", json=body, auth=user).json()

    own, other = asked_by(("ada", "a")), asked_by(("bob", "b"))
    assert ["plants.md" in str(reply) for reply in (own, other)] == [True, False]
    assert other["usage"]["prompt_tokens"] < own["usage"]["prompt_tokens"] - 20
    for route, words in {"documents/search?q=tomatoes": "not been shared", "example/counts": "administrator"}.items():
        assert words in error_of(server.http.get(f"/extensions/{route}", auth=("bob", "b")), 403)


def test_documents_are_found_by_meaning_and_named(server):
    def best(question):
        return [
            (one["file"], one["text"])
            for one in server.http.get("/extensions/documents/search", params={"q": question}).json()[:1]
        ]

    assert best("How often do my vegetables need fertiliser?")[0][0] == "garden/plants.md"
    assert "blue flowerpot" in best("I am locked out. Where is the other key hidden?")[0][1]
    assert best("Who composed Carmen?") == []
    reply = say(server, [{"role": "user", "content": "What is the wifi password?"}], max_tokens=30)
    assert re.search(r"\*\*Sources\*\*\n\n1\. wifi\.pdf: “The password", reply)
    assert "photo.jpg is not a kind of file" in server.log.read_text()
    (server.home / "papers" / "wifi.pdf").unlink()
    (server.home / "papers" / "new.txt").write_text("Carmen is an opera by Bizet.")
    assert (best("Who composed Carmen?")[0][0], best("wifi password")) == ("new.txt", [])


def test_whisper_writes_down_what_piper_says(server):
    markdown = "The **weather** is fine today. Let us walk to the [harbor](http://x).\n\n```\nx = 1\n```"
    sentences = server.http.post("/extensions/spoken_replies/sentences", content=markdown).json()
    assert sentences == ["The weather is fine today.", "Let us walk to the harbor."]
    sound = server.http.post("/extensions/spoken_replies/speak", content=" ".join(sentences)).content
    assert server.http.post("/extensions/spoken_replies/speak", content=" ".join(sentences)).content == sound

    def heard(before=0):
        with wave.open(io.BytesIO(sound)) as source, wave.open(written := io.BytesIO(), "wb") as target:
            target.setparams(source.getparams())
            frames = source.readframes(source.getnframes())
            target.writeframes(frames + bytes(2 * source.getframerate() * before) + frames * bool(before))
        return server.http.post("/extensions/voice_input/transcribe", content=written.getvalue()).json()["text"].lower()

    assert "is fine today" in heard()
    assert heard(before=30).count("fine today") >= 2  # nothing is cut at Whisper's 30 s
    assert "WAV" in error_of(server.http.post("/extensions/voice_input/transcribe", content=b"noise"))
    web = psutil.Process(server.process.pid)
    assert [role_of(child) for child in web.children()].count("extension") >= 2
    assert not any(Path(one.path).name.startswith(("libtorch", "onnxruntime", "libonnx")) for one in web.memory_maps())
    speakers = [one for one in web.children() if any("onnxruntime" in region.path for region in one.memory_maps())]
    assert speakers
    assert not [file for one in speakers for file in one.open_files() if "DeveloperTools" in file.path]  # its telemetry


def test_the_example(server):
    prompt = "The Eiffel Tower stands in the city of"
    before = server.http.get("/extensions/example/counts").json()["replies"]
    choice = complete(server, prompt, max_tokens=1, logprobs=1).choices[0]
    assert (next(iter(choice.logprobs.top_logprobs[0])), "Paris" in choice.text) == (" Paris", False)
    assert server.http.get("/extensions/example/counts").json()["replies"] == before + 1


def test_a_voice_is_fetched_by_its_name(start_server):
    server = start_server("--extensions", "spoken_replies", zoo=None)
    with wave.open(io.BytesIO(server.http.post("/extensions/spoken_replies/speak", content="Hello.").content)) as sound:
        assert (sound.getframerate(), sound.getnframes() > 22050 // 2) == (22050, True)
