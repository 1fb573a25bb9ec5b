// The Settings tab, and the folders that the Models tab offers. Each part is HTML from settings_routes.py.
class SettingsPart extends HTMLElement {
  #asked = 0;
  #isShown = false;
  #query = { address: location.origin };

  connectedCallback() {
    new ResizeObserver(() => {
      const wasShown = this.#isShown;
      this.#isShown = this.offsetWidth > 0;
      if (this.#isShown && !wasShown) this.refresh();
    }).observe(this);
  }

  async refresh(choices = {}) {
    const turn = ++this.#asked;
    const query = new URLSearchParams(Object.assign(this.#query, choices));
    const html = await ask(`settings/${this.dataset.part}?${query}`).catch((error) => problem(error.message).outerHTML);
    if (turn !== this.#asked) return;
    const focused = this.contains(document.activeElement) && document.activeElement;
    this.querySelectorAll(".outcome").forEach((one) => one.remove());
    // A template's content is no child of it, so patch would not see that change.
    const fresh = make("div", { innerHTML: html });
    const unsent = Object.fromEntries([...this.querySelectorAll(".adding select")].map(({ name, value }) => [name, value]));
    patch(this, html);
    // A list whose options have been replaced would be left on the last of them.
    for (const { name, value } of fresh.querySelectorAll("select")) {
      const list = this.querySelector(`select[name="${name}"]`);
      list.value = [...list.options].some((one) => one.value === unsent[name]) ? unsent[name] : value;
    }
    for (const template of fresh.querySelectorAll("template")) this.querySelector(`#${template.id}`).replaceWith(template);
    if (focused && !focused.isConnected) this.#focusInPlaceOf(focused);
  }

  // On the control that does the same to the same thing. Never on the next row's Remove, which a held key would press too.
  #focusInPlaceOf(gone) {
    const purpose = ({ form, name, type, value, dataset }) =>
      [form?.dataset.post, form?.querySelector("[type=hidden]")?.value, name, type === "radio" && value, dataset.sheetForm, dataset.copy].join();
    const controls = [...this.querySelectorAll("button, input:not([type=hidden]), select")];
    (controls.find((one) => purpose(one) === purpose(gone)) ?? this.querySelector("h2") ?? controls.at(-1))?.focus();
  }
}
customElements.define("settings-part", SettingsPart);

const refreshSettings = () => Promise.all([...document.querySelectorAll("settings-part")].filter((one) => one.offsetWidth).map((one) => one.refresh()));

function showRefusal(form, text) {
  const refusal = problem(text);
  refusal.classList.add("outcome");
  if (form.closest("#sheet")) form.lastElementChild.before(refusal);
  else (form.closest(".rows, header") ?? form).after(refusal);
}

async function postSettings(form) {
  (form.closest("settings-part") ?? form).querySelector(".outcome")?.remove();
  const repeated = form.querySelector("[data-repeats]");
  if (repeated && repeated.value !== form.elements.password.value) return showRefusal(form, "The two passwords differ.");
  if (form.dataset.ask && !confirm(form.dataset.ask)) return;
  let answer;
  try {
    form.ariaBusy = "true";
    // Who turns the sign-in on or off stays the same person, and keeps this tab's state through the reload.
    if (form.closest("[data-last-user]")) sessionStorage.setItem("user", "");
    if (form.matches("[data-first-user]")) sessionStorage.setItem("user", form.elements.name.value.trim());
    const values = Object.fromEntries(new FormData(form));
    answer = await ask(form.dataset.post, values).catch((error) => {
      const isFormerUser = form.dataset.post === "users/add" && error.status === 409;
      if (!isFormerUser || !confirm(`${error.message} Is this the same person?`)) throw error;
      return ask(form.dataset.post, { ...values, is_returning: true });
    });
  } catch (error) {
    if (form.matches("[data-at-once]")) form.reset();
    sessionStorage.setItem("user", builtFor.user);
    return showRefusal(form, error.message);
  } finally {
    form.ariaBusy = null;
  }
  if (form.closest("#sheet")) byId("sheet").close(), form.remove();
  else if (!form.matches("[data-at-once]")) form.reset();
  pollIn(0);
  await refreshSettings();
  byId("announcer").textContent = answer.said ?? "Saved.";
  if (answer.key) {
    const sheet = fromTemplate("new-key");
    sheet.querySelector("code").textContent = answer.key;
    openSheet(sheet);
  }
}

let settingsTurn = Promise.resolve(); // one change at a time, so the last choice is the one that stays
document.addEventListener("submit", (event) => {
  const form = event.target;
  if (!form.matches("settings-part [data-post], .settings-form[data-post]")) return;
  event.preventDefault();
  if (!form.ariaBusy || form.matches("[data-at-once]")) settingsTurn = settingsTurn.then(() => form.isConnected && postSettings(form));
});

document.addEventListener("change", ({ target }) => {
  const part = target.closest?.("settings-part");
  if (part && target.matches("[data-query]")) part.refresh({ [target.name]: target.value });
  else if (part) target.closest("[data-at-once]")?.requestSubmit();
});

onClick("[data-sheet-form]", (button) => {
  openSheet(fromTemplate(button.dataset.sheetForm));
  byId("sheet").querySelector("input:not([type=hidden])").focus();
});

// If that changes the page's panels or scripts, the next poll finds the page stale, and it reloads.
onClick("[data-extension]", async (button) => {
  const { extension: name, on } = button.dataset;
  const list = byId("extension-list");
  if (list.ariaBusy) return;
  list.ariaBusy = "true";
  byId("extension-problem").replaceChildren();
  try {
    await ask("extensions", { name, on });
    // As the poll will draw it, so that the switch stays and keeps the focus.
    if (button.role === "switch") (button.ariaChecked = on), (button.dataset.on = on !== "true");
  } catch (error) {
    byId("extension-problem").append(problem(error.message));
  }
  list.ariaBusy = null;
  pollIn(0);
});
