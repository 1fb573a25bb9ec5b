// What goes with the next message: its draft, its files, and the choices to compare.
let pendingFiles = [];

function setDraft(text) {
  draftBox().value = text;
  draftBox().dispatchEvent(new Event("input", { bubbles: true }));
}

function tellOfFiles() {
  const listed = JSON.stringify(pendingFiles);
  signals.get("files").props.value = pendingFiles.length ? listed : "";
  sessionStorage.setItem("files", JSON.stringify(pendingFiles.filter((file) => file.id)));
}

function addChip(file) {
  const chip = fromTemplate("pending-file").firstElementChild;
  chip.querySelector("strong").textContent = file.name;
  chip.querySelector("span").textContent = file.cost ?? "Reading…";
  chip.querySelector("button").onclick = () => {
    pendingFiles = pendingFiles.filter((other) => other !== file);
    chip.remove();
    tellOfFiles();
  };
  pendingFiles.push(file);
  tellOfFiles();
  return byId("attachments").appendChild(chip);
}

async function attach(sources) {
  byId("composer-notice").replaceChildren();
  const queue = [...sources].map((source) => ({ source, file: { name: source.name } }));
  for (const { source, file, chip } of queue.map((one) => ({ ...one, chip: addChip(one.file) }))) {
    try {
      const { id, cost, remark } = await ask(`attachments/${await uploadFiles([source])}`, {});
      Object.assign(file, { id, cost });
      chip.querySelector("span").textContent = cost;
      if (remark) byId("composer-notice").append(make("p", { className: "remark", textContent: remark }));
      tellOfFiles();
    } catch (error) {
      chip.querySelector("button").onclick();
      byId("composer-notice").append(problem(error.message));
    }
  }
}

const contenderRows = () => [...byId("contenders").querySelectorAll(".contender")];
const choicesIn = (row) => Object.fromEntries([...row.querySelectorAll("select")].map(({ name, value }) => [name, value]));
let lastContenders = null;

function tellOfContenders() {
  const [rows, open] = [contenderRows(), !byId("contenders").hidden];
  const listed = rows.map(choicesIn).map((one) => ({ ...one, soft_prompt: one.soft_prompt === "/" ? null : one.soft_prompt }));
  signals.get("contenders").props.value = open ? JSON.stringify(listed) : "";
  byId("compare-button").ariaPressed = open;
  if (!open) return;
  lastContenders = rows.map(choicesIn);
  byId("add-contender").disabled = rows.length >= byId("add-contender").dataset.most;
  for (const row of rows) row.querySelector("button").disabled = rows.length <= 2;
}

function addContender(choices) {
  const row = byId("contenders").querySelector("template").content.firstElementChild.cloneNode(true);
  for (const select of row.querySelectorAll("select")) {
    if ([...select.options].some((option) => option.value === choices[select.name])) select.value = choices[select.name];
  }
  byId("contenders").append(row);
}

async function showCompare(open) {
  if (open) {
    byId("contenders").innerHTML = await ask("contenders");
    const other = byId("contenders").querySelector("template").content.querySelector("[name=model] :not([selected])");
    (lastContenders ?? [{}, { model: other?.value }]).forEach(addContender);
  }
  byId("contenders").hidden = !open;
  tellOfContenders();
}

// The server empties these signals once the message has been taken.
onSignal("files", (value) => {
  if (value || !pendingFiles.length) return;
  pendingFiles = [];
  byId("attachments").replaceChildren();
  byId("composer-notice").replaceChildren();
  tellOfFiles();
});
onSignal("contenders", (value) => value || byId("contenders").hidden || showCompare(false));
onClick("[data-act=greet], [data-signal=chat]", () => byId("composer-notice").replaceChildren());
onClick("#attach", () => byId("attach-input").click());
onClick("#compare-button", () => showCompare(byId("contenders").hidden).catch(explain));
onClick("#add-contender", () => (addContender({}), tellOfContenders()));
onClick(".contender button", (button) => (button.closest(".contender").remove(), tellOfContenders()));

onStart(() => {
  // Gradio reloads the page when it finds that the server has restarted.
  setDraft(draftBox().value || (sessionStorage.getItem("draft") ?? ""));
  JSON.parse(sessionStorage.getItem("files") ?? "[]").forEach(addChip);
  draftBox().setAttribute("aria-label", "Message");
  draftBox().addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData; // an office program puts a picture beside its text
    if (files.length && !types.includes("text/plain")) event.preventDefault(), attach(files);
  });
  byId("contenders").addEventListener("change", tellOfContenders);
  byId("attach-input").addEventListener("change", ({ target }) => (attach(target.files), (target.value = "")));
  for (const kind of ["dragover", "dragleave", "drop"]) {
    byId("chat-main").addEventListener(kind, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      byId("composer").classList.toggle("dropping", kind === "dragover");
      if (kind === "drop") attach(event.dataTransfer.files);
    });
  }
});

Loadstone._keepDraft = (text) => void (started && sessionStorage.setItem("draft", text ?? ""));
