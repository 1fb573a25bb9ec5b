// Keeps a form's unsaved edits for each record that it shows, and puts them back. See unsaved.py.
const shownRecords = new Map(); // by the form's name: the record's key, and its stored values by field id
const unsavedIn = (form, key) => keptDraft(`${form}/${key}`) ?? {};
const hasUnsaved = (form, key) => Object.keys(unsavedIn(form, key)).length > 0;

function noteEdits(form, edits) {
  const { key, stored } = shownRecords.get(form);
  const unsaved = Object.entries({ ...unsavedIn(form, key), ...edits }).filter(([id, value]) => value !== stored[id]);
  keepDraft(`${form}/${key}`, unsaved.length ? Object.fromEntries(unsaved) : null);
  markUnsavedCharacters();
}

function hearOfForm(form, { did, key, values, newKey }) {
  if (did === "show" || did === "discard") {
    shownRecords.set(form, { key, stored: values });
    noteEdits(form, did === "discard" ? values : {});
    // Once Gradio has filled all of the fields.
    if (hasUnsaved(form, key)) setTimeout(() => signals.get(`${form}-form`).trigger("select"));
    return;
  }
  const record = shownRecords.get(form);
  if (record?.key !== key) return; // an answer that another record has overtaken
  if (did === "edit") return noteEdits(form, values);
  const unsaved = unsavedIn(form, key);
  keepDraft(`${form}/${key}`, null);
  shownRecords.set(form, { key: newKey, stored: { ...record.stored, ...values } });
  noteEdits(form, unsaved);
}

function markUnsavedCharacters() {
  const key = shownRecords.get("character")?.key;
  root.toggleAttribute("data-unsaved-character", key !== undefined && hasUnsaved("character", key));
  for (const button of document.querySelectorAll("[data-signal=character]")) {
    button.toggleAttribute("data-unsaved", hasUnsaved("character", button.dataset.value));
  }
}

Loadstone._unsavedValues = (form, ids) => {
  const unsaved = unsavedIn(form, shownRecords.get(form).key);
  return ids.map((id) => unsaved[id] ?? { __type__: "update" });
};
Loadstone._watchCharacters = (watch) => {
  markUnsavedCharacters();
  watch("value", markUnsavedCharacters);
};

onSignal("settings-form", (news) => hearOfForm("settings", JSON.parse(news)));
onSignal("character-form", (news) => {
  hearOfForm("character", JSON.parse(news));
  sessionStorage.setItem("character", shownRecords.get("character")?.key ?? "");
});

document.addEventListener("input", ({ target }) => {
  if (target.getAttribute("role") === "combobox") return; // its text is only a search
  for (const [form, { stored }] of shownRecords) {
    const id = Object.keys(stored).find((one) => byId(one)?.contains(target));
    if (id) noteEdits(form, { [id]: target.value });
  }
});

// After a reload, the form is on the character that was being edited.
onStart(() => send("reopen-character", sessionStorage.getItem("character") ?? ""));
