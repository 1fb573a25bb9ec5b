// The Notebook tab. The server keeps the text and its steps.
const notebook = (() => {
  const STEP_SECONDS = 10; // typing after a longer pause is a new step to undo
  const part = (name) => byId(`notebook-${name}`);
  const controls = () => [...part("bar").querySelectorAll("[name]")];
  let [unsaved, writing, typedAt, writer, saveTimer, seen] = [false, false, 0, "", null, null];
  let turn = Promise.resolve();

  // One request at a time, so that they arrive in order.
  const inTurn = (work) => (turn = turn.then(work).catch((error) => part("notice").replaceChildren(problem(error.message))));

  function show(state) {
    if ("text" in state && !unsaved && part("text").value !== state.text) part("text").value = state.text;
    if (state.count) part("count").innerHTML = state.count;
    if (state.choices) {
      const chosen = controls().map(({ value }) => value);
      part("choices").innerHTML = state.choices;
      controls().forEach((control, at) => ((control.value = chosen[at] ?? ""), (control.value ||= "")));
    }
    const starts = state.writing && !writing;
    part("text").readOnly = part("continue").hidden = writing = state.writing;
    part("stop").hidden = !writing;
    part("undo").disabled = writing || !state.undo;
    part("redo").disabled = writing || !state.redo;
    if (starts) watch(state.text ?? part("text").value);
  }

  function watch(given) {
    const [stream, box] = [new EventSource("ui/notebook/live"), part("text")];
    stream.onopen = () => ((box.value = given), (box.scrollTop = box.scrollHeight));
    stream.onmessage = (event) => {
      const { added, notice } = JSON.parse(event.data);
      const atEnd = box.scrollHeight - box.scrollTop - box.clientHeight < 8;
      if (added) box.setRangeText(added, box.value.length, box.value.length);
      if (added && atEnd) box.scrollTop = box.scrollHeight;
      if (added) return;
      stream.close();
      part("notice").innerHTML = notice;
      inTurn(async () => {
        show(await ask("notebook"));
        if (atEnd) box.scrollTop = box.scrollHeight;
      });
    };
  }

  function change(action) {
    clearTimeout(saveTimer);
    inTurn(async () => {
      const text = unsaved ? part("text").value : null;
      const order = { text, writer, ...Object.fromEntries(controls().map(({ name, value }) => [name, value])) };
      const state = await ask(`notebook/${action}`, order);
      unsaved &&= text !== part("text").value;
      if (!unsaved) sessionStorage.removeItem("notebook");
      if (action !== "save") (typedAt = 0), part("notice").replaceChildren();
      show(state);
    });
  }

  function typed() {
    if (Date.now() - typedAt > STEP_SECONDS * 1000) writer = String(Math.random());
    [unsaved, typedAt, part("undo").disabled] = [true, Date.now(), false];
    clearTimeout(saveTimer);
    saveTimer = setTimeout(() => change("save"), 500);
  }

  for (const action of ["continue", "undo", "redo"]) onClick(`#notebook-${action}`, () => change(action));
  onClick("#notebook-stop", () => ask("notebook/stop", {}).catch(explain));
  document.addEventListener("input", ({ target }) => target === part("text") && typed());
  addEventListener("pagehide", () => unsaved && sessionStorage.setItem("notebook", part("text").value));

  // Reads it afresh when its tab is opened, and when the model has changed.
  function look(showing, revision) {
    showing &&= part("text"); // Gradio builds a tab when it is first shown
    if (showing && seen !== revision && !writing) {
      const kept = sessionStorage.getItem("notebook");
      if (kept !== null && !unsaved) (part("text").value = kept), typed();
      if (unsaved) change("save");
      inTurn(async () => show(await ask("notebook")));
    }
    seen = showing ? revision : null;
  }

  return { look };
})();
