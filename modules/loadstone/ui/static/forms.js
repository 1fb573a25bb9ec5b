// What the forms of the Soft prompts and Lab tabs add to controls.js.

// The arrow keys move through a group of our radio buttons, as they do through the browser's own.
document.addEventListener("keydown", (event) => {
  const step = { ArrowRight: 1, ArrowDown: 1, ArrowLeft: -1, ArrowUp: -1 }[event.key];
  if (!step || event.altKey || !event.target.matches?.(".choices [role=radio]")) return;
  const buttons = [...event.target.parentElement.querySelectorAll("[role=radio]:enabled")];
  const next = buttons.at((buttons.indexOf(event.target) + step) % buttons.length);
  event.preventDefault();
  next.focus();
  next.click();
});

// A system prompt to train on is long, and is stored nowhere until the run starts. So it outlives a reload.
const trainingPrompt = () => document.querySelector("#train-system-prompt textarea");
document.addEventListener("input", ({ target }) => target === trainingPrompt() && sessionStorage.setItem("training-prompt", target.value));
Loadstone._trainingPrompt = () => sessionStorage.getItem("training-prompt") ?? "";
