// Gives Gradio's form controls one event, "commit", that is the same by mouse, keyboard and touch. See on_commit in controls.py.
const COMMITS = "commits-"; // the start of a class, which ends in the name of the signal to send
const shownOnFocus = new WeakMap();
let pickedIn = null; // the input of the list in which an option has just been picked

const committing = (element) => element.closest?.(`[class*="${COMMITS}"]`);
const isListInput = (element) => element.matches?.(".field [role=combobox], [class*=commits-] [role=combobox]");
const isSliderNumber = (element) => element.matches?.(".field-slider input[type=number]");

function commitControl(control) {
  for (const name of control.classList) if (name.startsWith(COMMITS)) send(name.slice(COMMITS.length), "");
}

function restoreInput(input) {
  input.value = shownOnFocus.get(input);
  input.dispatchEvent(new Event("input", { bubbles: true }));
}

// Gradio says nothing when Backspace or the clear button takes names out of a multiple choice. Each name has a button.
function commitIfNamesChange({ target }) {
  const control = committing(target);
  if (!control?.matches(".multiple-choice")) return;
  const count = () => control.querySelectorAll("[role=button]").length;
  const before = count();
  setTimeout(() => count() !== before && commitControl(control));
}

function onListKey(event) {
  const input = event.target;
  if (event.key === "Escape") restoreInput(input);
  if (event.key !== "Enter") return;
  if (input.value || input.getAttribute("aria-activedescendant")) pickedIn = input;
  else event.stopPropagation(); // Gradio would choose an empty name
}

function onListBlur(input) {
  const control = committing(input);
  const isChosen = pickedIn === input || input.value !== shownOnFocus.get(input);
  pickedIn = null;
  // Gradio takes a typed name after this listener has run.
  if (isChosen && control?.matches(":not(.multiple-choice)")) setTimeout(commitControl, 0, control);
}

// These run before Gradio's own listeners.
const beforeGradio = (kind, listener) => window.addEventListener(kind, listener, true);

for (const kind of ["mousedown", "click", "keydown", "blur"]) beforeGradio(kind, commitIfNamesChange);

beforeGradio("focus", ({ target }) => {
  if (isListInput(target) || isSliderNumber(target)) shownOnFocus.set(target, target.value);
  if (isListInput(target) && !target.readOnly) target.select(); // so that typing searches the list
});

beforeGradio("mousedown", ({ target }) => {
  if (target.matches?.("[role=option]")) pickedIn = document.activeElement;
});

beforeGradio("keydown", (event) => {
  // The keys of an input method are not for the page. Safari marks the last Enter only by its key code.
  if (event.isComposing || event.keyCode === 229) {
    event.stopImmediatePropagation();
  } else if (isListInput(event.target)) {
    onListKey(event);
  } else if (event.key === "Enter" && event.target.type === "checkbox") {
    event.stopPropagation(); // Gradio would tick the box without its input event
    event.target.click();
  } else if (event.key === "Enter" && event.target.type === "text" && committing(event.target)) {
    commitControl(committing(event.target)); // Gradio cancels the key, and the browser's change event with it
  }
});

beforeGradio("blur", (event) => {
  if (isListInput(event.target)) onListBlur(event.target);
  // Gradio would show 0 for an empty number, and move one that is past the slider's ends, without telling anyone.
  if (isSliderNumber(event.target)) event.stopPropagation();
});

// The browser's own event for a finished change: a key or a release on a slider, a tick, or leaving a text box.
document.addEventListener("change", ({ target }) => {
  if (isSliderNumber(target)) {
    if (target.value === "") restoreInput(target);
    shownOnFocus.set(target, target.value);
  }
  if (committing(target) && !isListInput(target)) commitControl(committing(target));
});
