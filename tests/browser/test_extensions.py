"""Extensions in the page, in Chromium."""

import io
import re
import wave

import numpy as np
import pytest
from playwright.sync_api import expect

from scripts.harness import system_chromium
from tests.support.chats import write_extension
from tests.support.client import wait_until
from tests.support.models import GREETING
from tests.support.page import App

pytestmark = [pytest.mark.browser, pytest.mark.no_torch]
CLASSIC = """
    import gradio as gr
    params = {"display_name": "Shouting", "is_tab": True, "mark": "1"}
    def custom_css():
        return "#masthead .brand { color: rgb(1, 2, 3) }"
    def custom_js():
        return "document.body.dataset.ran = '</script>';"
    def ui():
        box = gr.Textbox(params["mark"], label="Divide by")
        box.change(lambda text: params.update(mark=text) or f"Now {text}", box, gr.Markdown())
        gr.Button("Break").click(lambda: params["<nothing>"])
    def output_modifier(string, state, is_chat=False):
        return f"{string.upper()} {6 // int(params['mark'])}"
"""


def test_panels_styles_and_a_failure(start_server, open_app, tmp_path):
    write_extension(tmp_path, "shout", CLASSIC)
    write_extension(tmp_path, "ugly", "def ui(): raise KeyError('lost')")
    app = open_app(start_server("--model=greeter", "--extensions", "shout", "ugly", "example"))
    page = app.page
    expect(page.locator("#masthead .brand")).to_have_css("color", "rgb(1, 2, 3)")
    expect(page.get_by_role("button", name="Sign out")).to_be_hidden()  # there is no sign-in
    expect(page.locator("body")).to_have_attribute("data-ran", "</script>")
    page.get_by_role("button", name="Example").click()
    page.get_by_label("Sign each reply with").fill("Yours")
    page.keyboard.press("Enter")
    wait_until((tmp_path / "data" / "extensions" / "example" / "remembered.json").exists)
    expect(app.ask("Hi").locator(".body")).to_have_text(f"{GREETING.upper()} 6\nYours")

    page.get_by_role("tab", name="Shouting").click()
    page.get_by_label("Divide by").fill("0")
    expect(page.get_by_text("Now 0")).to_be_visible()
    page.click("#chat-tab-button")
    expect(app.ask("Hi")).to_contain_text(
        re.compile(f"{GREETING}.*shout failed in output_modifier.*switched off", re.S)
    )
    page.click("#extensions-tab-button")
    expect(page.locator("[data-name=ugly]")).to_contain_text("failed in its panel")
    page.locator("[data-name=shout]").get_by_role("button", name="Switch on again").click()
    expect(page.locator("[data-name=shout] h2")).to_have_text("Shouting on")
    page.get_by_role("tab", name="Shouting").click()
    page.get_by_role("button", name="Break").click()
    expect(page.get_by_text(re.compile("shout failed in its panel.*KeyError: '<nothing>'"))).to_be_visible()


def test_speak_to_it_and_hear_the_reply(start_server, browser, tmp_path):
    """A busy machine drops bits of a recording. So the microphone hears a tone, whose pitch survives that, and Whisper
    is given a spoken question in its place."""
    server = start_server("--model=greeter", "--extensions", "voice_input", "spoken_replies")
    said = server.http.post("/extensions/spoken_replies/speak", content="What is the capital of France?").content
    with wave.open(str(tone := tmp_path / "tone.wav"), "wb") as sound:
        sound.setparams((1, 2, 48_000, 0, "NONE", ""))
        sound.writeframes((9000 * np.sin(np.arange(48_000) * 2 * np.pi * 440 / 48_000)).astype("<i2"))
    microphone = ["--use-fake-device-for-media-stream", f"--use-file-for-fake-audio-capture={tone}"]
    with browser.browser_type.launch(executable_path=system_chromium(), args=microphone) as listening:
        app, recorded = App(listening.new_page(permissions=["microphone"]), server), []

        def swap(route):
            recorded.append(route.request.post_data_buffer)
            route.fallback(post_data=said)

        app.page.route("**/transcribe", swap)
        app.page.evaluate("""() => {
          const start = MediaRecorder.prototype.start;
          MediaRecorder.prototype.start = function () {
            window.microphone = this.stream.getAudioTracks()[0];
            return start.call(this);
          };
        }""")
        button = app.page.get_by_label("Dictate a message")
        button.click()
        expect(button).to_have_attribute("aria-pressed", "true")
        app.page.wait_for_function("microphone.stats.deliveredFramesDuration > 1000")
        button.click()
        expect(app.draft).to_have_value(re.compile("capital of france", re.I))
        with wave.open(io.BytesIO(recorded[0])) as sound:
            samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2")
            pitches = np.fft.rfftfreq(len(samples), 1 / sound.getframerate())
        assert pitches[np.abs(np.fft.rfft(samples)).argmax()] == pytest.approx(440, rel=0.1)

        app.page.evaluate("""() => {
          const play = Audio.prototype.play;
          Audio.prototype.play = function () {
            this.onended = () => (window.played = this.duration);
            return play.call(this);
          };
        }""")
        app.page.get_by_label("Read each reply aloud").click()
        app.draft.press("Enter")
        assert app.page.wait_for_function("window.played", timeout=60_000).json_value() > 0.5
        assert app.faults == []
