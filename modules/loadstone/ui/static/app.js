// What all of the page's scripts use. They share one scope, and this one comes first.
const root = document.documentElement;
const byId = (id) => document.getElementById(id);
const isShowing = (tab) => Boolean(byId(`${tab}-tab`)?.offsetParent);
const showingTab = () => ["models", "studio", "lab", "notebook", "characters", "extensions", "settings"].find(isShowing) ?? "chat";
const draftBox = () => document.querySelector("#draft textarea");
const fromTemplate = (id) => byId(id).content.cloneNode(true);
const make = (tag, properties) => Object.assign(document.createElement(tag), properties);
const problem = (text) => make("p", { className: "problem", role: "alert", textContent: text });

// Drafts wait in sessionStorage, which outlives a sign-in. The next person must not find them.
const builtFor = window.gradio_config.loadstone;
if ((sessionStorage.getItem("user") ?? builtFor.user) !== builtFor.user) sessionStorage.clear();
sessionStorage.setItem("user", builtFor.user);

// A signal is a string that Python handlers read and write, with an event that calls them.
const signals = new Map();
const watchers = new Map();
const valueOf = (name) => signals.get(name).props.value ?? "";
const onSignal = (name, watcher) => watchers.set(name, watcher);
const act = (order) => send("act", JSON.stringify(order));

function register(name, signal) {
  signals.set(name, signal);
  signal.watch("value", () => watchers.get(name)?.(valueOf(name)));
}

function send(name, value) {
  signals.get(name).props.value = value;
  if (name === "chat") sessionStorage.setItem("chat", value);
  signals.get(name).trigger("select");
  document.dispatchEvent(new CustomEvent("loadstone:sent", { detail: name }));
}

const clicks = [];
const starts = [];
const onClick = (selector, handler) => clicks.push([selector, handler]);
const onStart = (step) => starts.push(step);
let started = false;

// Gradio builds a tab when it is first shown, so the page always opens on the chat, and goes on from there.
function start(firstTab) {
  if (!(["chat", "live", "cancel-job"].every((name) => signals.has(name)) && byId("live") && byId("menu") && draftBox())) {
    setTimeout(start, 20, firstTab);
    return;
  }
  document.addEventListener("click", (event) => {
    // All are found first, as a handler may take the target off the page.
    const found = clicks.map(([selector, handler]) => [event.target.closest?.(selector), handler]);
    for (const [element, handler] of found) if (element) handler(element, event);
  });
  starts.forEach((step) => step());
  started = true;
  send("chat", sessionStorage.getItem("chat") ?? "latest");
  const tab = sessionStorage.getItem("tab") ?? firstTab;
  if (tab !== "chat") showTab(tab);
}

// Resolves to the answer's JSON or text. Throws the server's own words.
async function ask(path, body) {
  const json = body && !(body instanceof FormData);
  const options = { method: "POST", body: json ? JSON.stringify(body) : body, headers: json ? { "Content-Type": "application/json" } : {} };
  const answer = await fetch(new URL(`ui/${path}`, location.origin), body ? options : {}).catch(() => {
    throw new Error(
      body instanceof FormData
        ? "The upload broke off. The file may be unreadable, or larger than upload_bytes allows."
        : "Loadstone is not answering. Start it again.",
    );
  });
  const value = await (answer.headers.get("Content-Type")?.includes("json") ? answer.json() : answer.text());
  if (answer.ok) return value;
  const message = value.error?.message ?? "Loadstone did not understand this page. Reload it.";
  throw Object.assign(new Error(message), { status: answer.status });
}

async function uploadFiles(files) {
  const body = new FormData();
  for (const file of files) body.append("file", file);
  return (await ask("uploads", body)).id;
}

// The signal gets the upload's id, or "!" and why it failed.
document.addEventListener("change", async ({ target: input }) => {
  if (!input.dataset?.upload || !input.files.length) return;
  const uploading = uploadFiles(input.files);
  input.value = "";
  send(input.dataset.upload, await uploading.catch((error) => `!${error.message}`));
});

onClick("[data-signal]", ({ dataset }) => (!dataset.confirm || confirm(dataset.confirm)) && send(dataset.signal, dataset.value));
onClick("[data-tab]", ({ dataset }) => showTab(dataset.tab));
onSignal("chat", (id) => sessionStorage.setItem("chat", id));

window.Loadstone = { _register: register, _start: start };
