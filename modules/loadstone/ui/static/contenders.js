// The choices that the next message is compared on.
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

// The server empties the signal once the message has been taken.
onSignal("contenders", (value) => value || byId("contenders").hidden || showCompare(false));
onClick("#compare-button", () => showCompare(byId("contenders").hidden).catch(explain));
onClick("#add-contender", () => (addContender({}), tellOfContenders()));
onClick(".contender button", (button) => (button.closest(".contender").remove(), tellOfContenders()));
onStart(() => byId("contenders").addEventListener("change", tellOfContenders));
