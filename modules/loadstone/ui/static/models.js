// The Models tab: the list of your models and the selected one's pane. models_hub.js has the other half.
const modelsTab = (() => {
  const PAGE = 30;
  const oneColumn = matchMedia("(max-width: 980px)");
  const layout = () => byId("models-layout");
  const form = () => byId("load-form");
  let [revision, selected, most, isEdited] = [null, "", PAGE, false];

  // Of overlapping requests for one purpose, only the last is answered.
  const turns = new Map();
  async function askLatest(purpose, path, body) {
    const turn = {};
    turns.set(purpose, turn);
    const answer = await ask(`models/${path}`, body).catch((error) => ({ error }));
    return turns.get(purpose) === turn ? answer : null;
  }

  const report = (id, error) => byId(id).replaceChildren(...(error ? [problem(error.message)] : []));

  // Tab stops at one row only. The arrow keys move among them.
  function mark(list, name) {
    const rows = [...list.querySelectorAll("[data-pick]")];
    const chosen = rows.find((row) => row.dataset.name === name);
    for (const row of rows) {
      row.toggleAttribute("data-selected", row === chosen);
      row.querySelector(".pick").setAttribute("aria-current", row === chosen);
      for (const button of row.querySelectorAll("button")) button.tabIndex = row === (chosen ?? rows[0]) ? 0 : -1;
    }
  }

  const pickOf = (list, name) => list.querySelector(`[data-pick][data-name="${CSS.escape(name)}"] .pick`);

  function draw(list, html, name) {
    const focused = list.contains(document.activeElement) && document.activeElement.closest("[data-pick]")?.dataset.name;
    patch(list, html);
    mark(list, name);
    if (focused && !list.contains(document.activeElement)) pickOf(list, focused)?.focus({ preventScroll: true });
  }

  async function showList() {
    const [words, show, order] = ["search", "show", "order"].map((part) => byId(`model-${part}`).value);
    const answer = await askLatest("list", `list?${new URLSearchParams({ words, show, order, most })}`);
    if (!answer) return;
    if (answer.error) return (revision = null), report("catalog", answer.error); // the next poll asks again
    if (!selected && answer.first) select(answer.first);
    draw(byId("catalog"), answer.html, selected);
    byId("catalog").setAttribute("aria-busy", !answer.is_complete);
    if (!answer.is_complete) await showList();
  }

  // Until it is edited, the form stands for what the server remembers.
  const choice = (name) => (name === selected && isEdited ? { name, loader: byId("loader").value, options: Object.fromEntries(new FormData(form())) } : { name });

  async function showPane(body = choice(selected), { afresh = !isEdited } = {}) {
    if (!selected) return;
    const answer = await askLatest("pane", "pane", body);
    if (!answer) return;
    if (answer.error?.status === 404) return select(""), showList();
    if (answer.error) return report("pane-notice", answer.error);
    for (const [id, html] of Object.entries(answer)) patch(byId(id), html);
    if (afresh) form().reset(); // to the values that have just come
    byId("model-pane").dataset.shows = body.name;
    form().inert = false;
  }

  function select(name) {
    [selected, isEdited] = [name, false];
    turns.delete("pane");
    form().inert = true; // it is still the last model's
    report("pane-notice");
    mark(byId("catalog"), name);
    if (!name) delete byId("model-pane").dataset.shows;
    return showPane();
  }

  function showView(view) {
    if (!layout()) return setTimeout(showView, 20, view); // the tab is built when it is first shown
    layout().dataset.half = view;
    delete layout().dataset.pane;
    for (const button of layout().querySelectorAll(".views button")) button.setAttribute("aria-pressed", button.dataset.modelView === view);
    if (view === "hub") modelsHub.open();
  }

  const pane = () => byId(layout().dataset.half === "hub" ? "hub-pane" : "model-pane");

  function enterPane() {
    layout().dataset.pane = "";
    pane().focus({ preventScroll: !oneColumn.matches });
    if (oneColumn.matches) byId("models-tab").scrollTo(0, 0);
  }

  function leavePane() {
    delete layout().dataset.pane;
    const list = layout().querySelector(`.list[data-of=${layout().dataset.half}]`);
    (list.querySelector("[data-selected] .pick") ?? list.querySelector("input")).focus();
  }

  const pick = (row) => (row.dataset.pick === "model" ? row.dataset.name !== selected && select(row.dataset.name) : modelsHub.select(row.dataset.name));

  // Runs `work` when the dialog's form is sent. The dialog stays open to show an error.
  function confirmWith(content, work) {
    openSheet(content);
    const dialog = byId("sheet").querySelector("form");
    dialog.querySelector("[autofocus]").focus();
    dialog.onsubmit = async (event) => {
      event.preventDefault();
      if (dialog.ariaBusy) return;
      dialog.ariaBusy = "true";
      try {
        await work(dialog);
        byId("sheet").close();
        await showList();
        if (!layout().contains(document.activeElement) || !selected) leavePane();
      } catch (error) {
        dialog.querySelector(".outcome").replaceChildren(problem(error.message));
      }
      dialog.ariaBusy = null;
      pollIn(0);
    };
    return dialog;
  }

  const actions = {
    async load(name) {
      await ask("models/load", choice(name));
      if (name !== selected) select(name);
    },
    unload: (name) => ask("models/unload", { name }),
    show: (name) => (showView("mine"), select(name), enterPane()),
    rename(name) {
      const input = confirmWith(fromTemplate("model-renaming"), async (dialog) => {
        select((await ask("models/rename", { name, new_name: dialog.querySelector("input").value })).name);
      }).querySelector("input");
      input.value = name;
      input.select();
    },
    async delete(name) {
      confirmWith((await ask("models/deletion", { name })).html, async () => {
        await ask("models/delete", { name });
        if (name === selected) select("");
        byId("announcer").textContent = `Deleted ${name}.`;
      });
    },
    defaults() {
      isEdited = true;
      return showPane({ name: selected, loader: "auto" }, { afresh: true });
    },
    cancel: () => byId("sheet").close(),
    back: leavePane,
    async "show-more"() {
      const count = byId("catalog").querySelectorAll(".pick").length;
      most += 3 * PAGE;
      await showList();
      byId("catalog").querySelectorAll(".pick")[count]?.focus({ preventScroll: true });
    },
    "search-hub"() {
      byId("hub-search").value = byId("model-search").value;
      showView("hub");
    },
  };

  // An error shows in the pane if the button was there, and else above the list.
  async function attempt(button, work) {
    const notice = { "model-pane": "pane-notice", "hub-pane": "hub-notice" }[button.closest(".pane")?.id] ?? "models-notice";
    for (const id of ["models-notice", notice]) report(id);
    try {
      await work();
    } catch (error) {
      report(notice, error);
      byId(notice).scrollIntoView({ block: "nearest" });
    }
    pollIn(0);
  }

  onClick("[data-model-do]", (button) => attempt(button, () => actions[button.dataset.modelDo](ownerOf(button, "[data-name]")?.dataset.name)));
  onClick("[data-draft]", ({ dataset }) => {
    const choice = byId("option-draft_model");
    [byId("options-fold").open, choice.value] = [true, dataset.draft];
    choice.focus();
    choice.dispatchEvent(new Event("input", { bubbles: true }));
  });
  onClick("[data-model-view]", ({ dataset }) => showView(dataset.modelView));
  onClick("[data-pick]", (row, event) => {
    if (event.target.closest("button:not(.pick)")) return;
    pick(row);
    if (oneColumn.matches || !event.detail) enterPane(); // a key makes a click with no count
  });

  document.addEventListener("input", ({ target }) => {
    if (target.matches?.("#model-search, #model-show, #model-order")) (most = PAGE), byId("catalog").scrollTo(0, 0), showList();
    if (target.closest?.("#load-form")) (isEdited = true), report("pane-notice"), showPane();
  });

  document.addEventListener("submit", (event) => event.target === form() && event.preventDefault());

  document.addEventListener("keydown", (event) => {
    const { key, target } = event;
    if (!target.closest?.("#models-layout") || event.altKey || event.ctrlKey || event.metaKey) return;
    if (key === "Escape" && target.closest(".pane")) return leavePane();
    if (key === "Enter" && target.matches("#load-form input")) return attempt(target, () => actions.load(selected));
    const [list, row] = [target.closest(".list"), target.closest("[data-pick]")];
    if (!list || !(row || (key === "ArrowDown" && target.matches("input")))) return;
    const rows = [...list.querySelectorAll("[data-pick]")];
    const to = { ArrowDown: rows.indexOf(row) + 1, ArrowUp: rows.indexOf(row) - 1, Home: 0, End: rows.length - 1 }[key];
    if (to === undefined) return;
    event.preventDefault();
    if (to < 0) list.querySelector("input").focus();
    else if (rows[to]) rows[to].querySelector(".pick").focus(), pick(rows[to]);
  });

  return {
    askLatest,
    attempt,
    draw,
    mark,
    look(now) {
      if (!layout() || now === revision) return;
      revision = now;
      showPane();
      showList();
      modelsHub.refresh();
    },
  };
})();
