// The choices that the next message is compared on.
const variantRows = () => [...byId("variants").querySelectorAll(".variant")];
const choicesIn = (row) => Object.fromEntries([...row.querySelectorAll("select")].map(({ name, value }) => [name, value]));
let lastVariants = null;

function tellOfVariants() {
  const [rows, open] = [variantRows(), !byId("variants").hidden];
  const listed = rows.map(choicesIn).map((one) => ({ ...one, soft_prompt: one.soft_prompt === "/" ? null : one.soft_prompt }));
  signals.get("variants").props.value = open ? JSON.stringify(listed) : "";
  byId("compare-button").ariaPressed = open;
  if (!open) return;
  lastVariants = rows.map(choicesIn);
  byId("add-variant").disabled = rows.length >= byId("add-variant").dataset.most;
  for (const row of rows) row.querySelector("button").disabled = rows.length <= 2;
}

function addVariant(choices) {
  const row = byId("variants").querySelector("template").content.firstElementChild.cloneNode(true);
  for (const select of row.querySelectorAll("select")) {
    if ([...select.options].some((option) => option.value === choices[select.name])) select.value = choices[select.name];
  }
  byId("variants").append(row);
}

async function showCompare(open) {
  if (open) {
    byId("variants").innerHTML = await ask("variants");
    const other = byId("variants").querySelector("template").content.querySelector("[name=model] :not([selected])");
    (lastVariants ?? [{}, { model: other?.value }]).forEach(addVariant);
  }
  byId("variants").hidden = !open;
  tellOfVariants();
}

// The server empties the signal once the message has been taken.
onSignal("variants", (value) => value || byId("variants").hidden || showCompare(false));
onClick("#compare-button", () => showCompare(byId("variants").hidden).catch(explain));
onClick("#add-variant", () => (addVariant({}), tellOfVariants()));
onClick(".variant button", (button) => (button.closest(".variant").remove(), tellOfVariants()));
onStart(() => byId("variants").addEventListener("change", tellOfVariants));
