// The Notebook tab. The server keeps each notebook's text and steps, and merges what several tabs write.
const notebook = (() => {
  const STEP_SECONDS = 10; // typing after a longer pause is a new step to undo
  const part = (name) => byId(`notebook-${name}`);
  const controls = () => [...part("bar").querySelectorAll("[name]")];

  // `steps` wait to be saved, each as {text, writer}. The first was made from `base`. Both outlive a reload.
  let { base, steps } = JSON.parse(sessionStorage.getItem("notebook-steps")) ?? { base: "", steps: [] };
  sessionStorage.removeItem("notebook-steps"); // or a duplicate of this browser tab would save them again
  let id = sessionStorage.getItem("notebook") ?? ""; // of the one on show
  let shownTitles = "";
  let tooLarge = null; // a step that the server has refused for its size
  let lastEdit = null; // {writer, time, adds}, while the next edit may join its step
  let writing = false;
  let composing = false;
  let saveTimer = null;
  let shownChoices = "";
  let seenRevision = null; // of the text that the box shows
  let seenStatus = null;
  let failure = null; // the notice of a request that failed
  let turn = Promise.resolve();
  let waiting = 0;

  // One request at a time, so that they arrive in order.
  function inTurn(work) {
    waiting += 1;
    turn = turn
      .then(work)
      .catch((error) => part("notice").replaceChildren((failure = problem(error.message))))
      .finally(() => (waiting -= 1));
    return turn;
  }

  // What differs between two texts: from `start` to `end` of the old one gave way to `added`.
  function difference(old, text) {
    const most = Math.min(old.length, text.length);
    let [start, tail] = [0, 0];
    while (start < most && old[start] === text[start]) start += 1;
    while (tail < most - start && old.at(-1 - tail) === text.at(-1 - tail)) tail += 1;
    return { start, end: old.length - tail, added: text.slice(start, text.length - tail) };
  }

  // Only what differs is replaced, so the caret keeps its place.
  function showText(text) {
    const { start, end, added } = difference(part("text").value, text);
    if (added || end > start) part("text").setRangeText(added, start, end, part("text").value ? "preserve" : "end");
  }

  function showChoices(html) {
    const chosen = Object.fromEntries(controls().map(({ name, value }) => [name, value]));
    part("choices").innerHTML = shownChoices = html;
    for (const select of part("choices").querySelectorAll("select")) {
      select.value = chosen[select.name] ?? "";
      select.value ||= ""; // its choice has been removed
    }
  }

  const read = () => ask(`notebook?id=${id}`);

  function showTitles(titles) {
    if (JSON.stringify(titles) !== shownTitles) part("list").replaceChildren(...titles.map(([key, title]) => new Option(title, key)));
    shownTitles = JSON.stringify(titles);
    part("list").value = id;
  }

  function show(state) {
    const isAhead = steps.length > 0 || composing; // the box has more than the server, so the next save merges the two
    if (state.id !== id) {
      if (isAhead && id) return; // what has been typed belongs to the one on show
      sessionStorage.setItem("notebook", (id = state.id));
      if (!isAhead) [part("text").value, lastEdit] = ["", null];
    }
    if (state.titles) showTitles(state.titles);
    if (!isAhead) {
      seenRevision = state.revision;
      if ("text" in state && state.text !== base) [base, lastEdit] = [state.text, null];
    }
    if (!composing) showText(steps.at(-1)?.text ?? base);
    if (state.count) part("count").innerHTML = state.count;
    if (state.choices && state.choices !== shownChoices) showChoices(state.choices);
    const starts = state.writing && !writing;
    part("text").readOnly = part("continue").hidden = part("head").disabled = writing = state.writing;
    part("stop").hidden = !writing;
    part("undo").disabled = writing || !(state.undo || steps.length);
    part("redo").disabled = writing || !state.redo;
    if (starts) watch(state.text ?? base);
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
        const state = await read().finally(() => (writing = false));
        show(state);
        if (atEnd) box.scrollTop = box.scrollHeight;
      });
    };
  }

  async function saveSteps() {
    clearTimeout(saveTimer);
    while (steps.length && !writing) {
      if (steps[0] === tooLarge && steps.length > 1) steps.shift();
      const step = steps[0];
      const state = await ask("notebook/save", { ...step, base, id }).catch((error) => {
        if (error.status === 413) tooLarge = step;
        throw error;
      });
      base = step.text;
      if (steps[0] === step) steps.shift(); // or else more has been typed into it meanwhile
      failure?.remove();
      show(state);
    }
  }

  function change(action) {
    inTurn(async () => {
      await saveSteps();
      const state = await ask(`notebook/${action}`, { id, ...Object.fromEntries(controls().map(({ name, value }) => [name, value])) });
      lastEdit = null;
      part("notice").replaceChildren();
      show(state);
    });
  }

  // Opens, makes, renames, deletes or restores one. Nothing can be typed until the box has the text that it belongs to.
  function manage(action, order) {
    return inTurn(async () => {
      part("text").readOnly = true;
      try {
        await saveSteps();
        const state = await ask(`notebook/list/${action}`, { id, ...order });
        part("notice").innerHTML = state.notice;
        show(state);
      } finally {
        [part("text").readOnly, part("list").value] = [writing, id];
      }
    });
  }

  // Deleting what has just been typed starts a new step, so that Undo can bring it back.
  function edited() {
    const [text, before] = [part("text").value, steps.at(-1)?.text ?? base];
    if (composing || writing || text === before) return;
    const { start, end, added } = difference(before, text);
    const isRecent = lastEdit && Date.now() - lastEdit.time < STEP_SECONDS * 1000;
    const writer = isRecent && !(lastEdit.adds && end > start) ? lastEdit.writer : String(Math.random());
    if (steps.at(-1)?.writer === writer) steps.pop();
    steps.push({ text, writer });
    lastEdit = { writer, time: Date.now(), adds: added !== "" };
    part("undo").disabled = false;
    clearOldErrors();
    clearTimeout(saveTimer);
    saveTimer = setTimeout(save, 500);
  }

  // Why the model could not write is old news once the text or the model has changed.
  const clearOldErrors = () => part("notice").querySelectorAll(".problem").forEach((one) => one !== failure && one.remove());
  const save = () => inTurn(saveSteps);
  const onText = (kind, handler) => document.addEventListener(kind, ({ target }) => target === part("text") && handler());
  onText("input", edited);
  onText("compositionstart", () => (composing = true));
  onText("compositionend", () => ((composing = false), edited()));
  onText("focusout", save);
  for (const action of ["continue", "undo", "redo"]) onClick(`#notebook-${action}`, () => change(action));
  const thenWrite = (done) => done.then(() => part("text").focus());
  onClick("#notebook-new", () => thenWrite(manage("new")));
  onClick("#notebook-delete", () => manage("delete"));
  onClick("[data-restore-notebook]", ({ dataset }) => thenWrite(manage("restore", { id: dataset.restoreNotebook })));
  onClick("#notebook-rename", () => askForText("Rename the notebook", part("list").selectedOptions[0]?.text ?? "", (title) => manage("rename", { title })));
  document.addEventListener("change", ({ target }) => target === part("list") && manage("open", { id: target.value }));
  onClick("#notebook-stop", () => ask("notebook/stop", {}).catch(explain));
  document.addEventListener("input", ({ target }) => target.closest?.("#notebook-bar") && failure?.remove());
  document.addEventListener("visibilitychange", () => document.hidden && part("text") && save());
  addEventListener("pagehide", () => {
    if (composing) (composing = false), edited();
    if (steps.length) keep();
  });

  // The storage holds a few megabytes. If the steps do not fit, their outcome still may.
  function keep() {
    for (const kept of [{ base, steps }, { base, steps: steps.slice(-1) }, { base: null, steps: steps.slice(-1) }]) {
      try {
        return sessionStorage.setItem("notebook-steps", JSON.stringify(kept));
      } catch {
        sessionStorage.removeItem("notebook-steps");
      }
    }
  }

  // Reads it afresh when its tab is opened, when the model has changed, and when another tab has changed the text.
  function look(showing, status, revision) {
    if (!part("text") || writing || waiting) return; // Gradio builds a tab when it is first shown
    const isTyping = lastEdit && Date.now() - lastEdit.time < 500;
    const isOutdated = status !== seenStatus || (revision !== seenRevision && !steps.length);
    if (showing && isOutdated && !isTyping) {
      inTurn(async () => {
        show(await read());
        if (status !== seenStatus) clearOldErrors();
        seenStatus = status;
        await saveSteps();
      });
    } else if (steps.length && steps.at(-1) !== tooLarge && !isTyping) {
      save(); // again, after a failure
    }
    if (!showing) seenStatus = null;
  }

  return { look };
})();
