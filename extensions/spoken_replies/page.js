const SPEAKER = "M4 9v6h4l5 4V5L8 9zM16.5 9a4 4 0 0 1 0 6";
let speech = null; // what is being read, if anything

async function post(route, body) {
  const response = await fetch(`extensions/spoken_replies/${route}`, { method: "POST", body });
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

async function play(sound, signal) {
  const audio = new Audio(URL.createObjectURL(sound));
  try {
    signal.addEventListener("abort", () => audio.pause());
    await audio.play();
    await new Promise((resolve) => (audio.onpause = resolve)); // it pauses at its end too
  } finally {
    URL.revokeObjectURL(audio.src);
  }
}

async function read(text, button) {
  speech?.abort();
  const { signal } = (speech = new AbortController());
  const fetchSound = async (sentence) => sentence && (await post("speak", sentence)).blob();
  button?.setAttribute("aria-pressed", "true");
  try {
    const sentences = await (await post("sentences", text)).json();
    let sound = await fetchSound(sentences.shift());
    while (sound && !signal.aborted) [sound] = await Promise.all([fetchSound(sentences.shift()), play(sound, signal)]);
  } catch (error) {
    if (!signal.aborted) Loadstone.showProblem(error.message);
  } finally {
    button?.setAttribute("aria-pressed", "false");
  }
}

Loadstone.addReplyButton({
  label: "Read aloud",
  icon: SPEAKER,
  onClick: (button, text) => (button.ariaPressed === "true" ? speech.abort() : read(text, button)),
});

const always = Loadstone.addComposerButton({
  label: "Read each reply aloud",
  icon: `${SPEAKER}M19 6a8 8 0 0 1 0 12`,
  onClick(button) {
    localStorage.setItem("spoken_replies", (button.ariaPressed = String(button.ariaPressed !== "true")));
    speech?.abort();
  },
});
always.ariaPressed = localStorage.getItem("spoken_replies") ?? "false";
document.addEventListener("loadstone:reply", (event) => always.ariaPressed === "true" && read(event.detail.text));
