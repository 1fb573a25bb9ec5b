// Asks the server once a second for what changes by itself.
const shown = {};
let revision = null;
let timer = null;
let showRun = false;
async function poll() {
  let delay = 1000;
  try {
    if (!document.hidden) {
      const tab = ["models", "studio", "lab", "extensions", "notebook"].find(isShowing) ?? "chat";
      const status = await (await fetch(new URL(`ui/status?tab=${tab}`, location.origin))).json();
      for (const [id, html] of Object.entries(status.html)) {
        if (byId(id) && (shown[id] !== html || !byId(id).hasChildNodes())) patch(byId(id), (shown[id] = html));
      }
      if (status.revision !== revision) {
        if (!status.is_admin && root.dataset.role !== "user") hideAdminTabs();
        [root.dataset.role, byId("signed-in").textContent] = [status.is_admin ? "admin" : "user", status.user];
        send("changed", (revision = status.revision));
        if (status.is_admin) send("changed-for-admins", revision);
      }
      notebook.look(tab === "notebook", revision);
      if (showRun && byId("run")?.dataset.state === "running") {
        byId("run").scrollIntoView({ behavior: "smooth", block: "start" });
        showRun = false;
      }
      if (document.querySelector("#model-line .task, #download-state progress")) delay = 400;
    }
  } catch {
    delete shown["model-line"];
    patch(byId("model-line"), '<p class="problem">Loadstone is not answering. Start it again: this page will carry on.</p>');
  }
  pollIn(delay);
}

// Only for the eye: the server refuses what is in them. Gradio makes its buttons anew as the window's width changes.
function hideAdminTabs() {
  const bar = byId("tabs").firstElementChild;
  const hide = () => bar.querySelectorAll("button").forEach((one) => (one.hidden = !/^(|Chat|Notebook|Characters)$/.test(one.textContent.trim())));
  new MutationObserver(hide).observe(bar, { childList: true, characterData: true, subtree: true });
  hide();
}

function pollIn(delay) {
  clearTimeout(timer);
  timer = setTimeout(poll, delay);
}

// Keeps what has not changed, so that a button stays under the pointer while the figures beside it move.
function patch(element, html) {
  const next = element.cloneNode(false);
  next.innerHTML = html;
  (function merge(old, fresh) {
    if (old.isEqualNode(fresh)) return;
    const sameShape = old.cloneNode(false).isEqualNode(fresh.cloneNode(false));
    if (!sameShape) old.replaceWith(fresh);
    else if (old.childNodes.length !== fresh.childNodes.length) old.replaceChildren(...fresh.childNodes);
    else [...fresh.childNodes].forEach((child, index) => merge(old.childNodes[index], child));
  })(element, next);
}

onClick("#load", () => byId("model-card").scrollIntoView({ behavior: "smooth", block: "nearest" }));
onClick("[data-signal=train-further]", () => byId("train-form").scrollIntoView({ behavior: "smooth", block: "nearest" }));
onClick("#lab-start", () => send("lab-table", ""));
onClick("[data-signal=lab-table]", () => byId("lab-results").scrollIntoView({ behavior: "smooth", block: "start" }));
onClick("#train", () => (showRun = true));
onClick("button, [role=option]", () => pollIn(250));
onStart(poll);
