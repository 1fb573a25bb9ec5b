const RATE = 16000;
let recorder = null;

async function toWav(recording) {
  const sound = await new OfflineAudioContext(1, 1, RATE).decodeAudioData(await recording.arrayBuffer());
  const samples = Int16Array.from(sound.getChannelData(0), (value) => 32767 * Math.max(-1, Math.min(1, value)));
  const size = samples.byteLength;
  const numbers = (...values) => new Uint32Array(values);
  const format = [numbers(16), new Uint16Array([1, 1]), numbers(RATE, 2 * RATE), new Uint16Array([2, 16])];
  return new Blob(["RIFF", numbers(36 + size), "WAVEfmt ", ...format, "data", numbers(size), samples]);
}

// Resolves when the button is pressed again.
async function record(button) {
  if (!navigator.mediaDevices) throw new Error("A browser lends its microphone only to localhost and to HTTPS pages.");
  const stream = await navigator.mediaDevices.getUserMedia({ audio: true }).catch((error) => {
    throw new Error(`The microphone cannot be used: ${error.message}. Allow it in the browser's settings for this page.`);
  });
  try {
    recorder = new MediaRecorder(stream);
    recorder.start();
    button.ariaPressed = "true";
    return await new Promise((resolve) => (recorder.ondataavailable = (event) => resolve(event.data)));
  } finally {
    stream.getTracks().forEach((track) => track.stop());
    [recorder, button.ariaPressed] = [null, "false"];
  }
}

Loadstone.addComposerButton({
  label: "Dictate a message",
  icon: "M9 6a3 3 0 0 1 6 0v5a3 3 0 0 1-6 0zM5.5 11a6.5 6.5 0 0 0 13 0M12 18v3",
  async onClick(button) {
    if (recorder) return recorder.stop();
    const recording = await record(button);
    button.disabled = true;
    try {
      const response = await fetch("extensions/voice_input/transcribe", { method: "POST", body: await toWav(recording) });
      const { text, error } = await response.json();
      if (error) throw new Error(error.message);
      Loadstone.setDraft([Loadstone.getDraft().trimEnd(), text].filter(Boolean).join(" "));
    } finally {
      button.disabled = false;
    }
  },
});
