// Asks the server once a second for what changes by itself.
const shown = {};
const revisions = {}; // by tab, of what its controls show
let panelsRevision = null;
let timer = null;
let showRun = false;
async function poll() {
  let delay = 1000;
  try {
    if (!document.hidden) {
      const [tab, wasQuiet, eventsBefore] = [showingTab(), !lanes.has("page"), pageEvents];
      const status = await ask(`status?tab=${tab}`);
      showPerson(status);
      for (const [id, html] of Object.entries(status.html)) {
        if (byId(id) && (shown[id] !== html || !byId(id).hasChildNodes())) patch(byId(id), (shown[id] = html));
      }
      // A hidden tab is brought up to date when it is next shown. The chat always is, as other tabs lead into it.
      const outdated = [...new Set(["chat", tab])].filter((name) => signals.has(`${name}-outdated`) && revisions[name] !== status.revision);
      // An event that overlapped the question may have made the revision, or the values in the page, out of date.
      const isReliable = wasQuiet && pageEvents === eventsBefore;
      for (const name of outdated) {
        if (isReliable || !revisions[name]) send(`${name}-outdated`, (revisions[name] = status.revision));
        else delay = 250;
      }
      if (status.is_admin && status.panels !== panelsRevision && !isTypingInPanel()) send("panels", (panelsRevision = status.panels));
      if (tab === "models") modelsTab.look(status.revision);
      notebook.look(tab === "notebook", status.revision, status.notebook);
      if (showRun && document.querySelector("#runs [data-signal=cancel-job]")) {
        byId("runs").scrollIntoView({ behavior: "smooth", block: "start" });
        showRun = false;
      }
      if (document.querySelector(tab === "models" ? "#models-layout progress" : "#model-line .task")) delay = Math.min(delay, 400);
    }
  } catch (error) {
    if (error.status === 403) showTab("chat"); // the tab from before a reload is no longer this person's to see
    delete shown["model-line"];
    patch(byId("model-line"), '<p class="problem">Loadstone is not answering. Start it again: this page will carry on.</p>');
  }
  pollIn(delay);
}

const isTypingInPanel = () =>
  document.hasFocus() && document.activeElement.matches(":is(.extension-panel, .extension-tab) :read-write");

function showPerson({ user, is_admin, has_session }) {
  if (!is_admin && root.dataset.role !== "user") hideAdminTabs();
  root.dataset.role = is_admin ? "admin" : "user";
  root.toggleAttribute("data-session", has_session);
  const name = user || (has_session ? "Administrator" : "");
  if (byId("signed-in").textContent === name) return;
  byId("signed-in").textContent = name;
  byId("sign-out").title = `Signed in as ${name}`;
}

async function dismiss(button) {
  await ask(`dismissed/${button.dataset.dismiss}`, {}).catch(() => {}); // the poll reports a server that is down
  pollIn(0);
}

// An error has done its work once the person who saw it goes on to something else in that tab.
function dismissErrorsIn(tab) {
  for (const button of tab?.querySelectorAll(".problem + [data-dismiss]") ?? []) if (button.offsetParent) dismiss(button);
}

// Only for the eye: the server refuses what is in them. Gradio makes its buttons anew as the window's width changes.
function hideAdminTabs() {
  const bar = byId("tabs").firstElementChild;
  const hide = () => bar.querySelectorAll("button").forEach((one) => (one.hidden = !/^(|Chat|Notebook|Characters|Settings)$/.test(one.textContent.trim())));
  new MutationObserver(hide).observe(bar, { childList: true, characterData: true, subtree: true });
  hide();
}

function pollIn(delay) {
  clearTimeout(timer);
  timer = setTimeout(poll, delay);
}

// Keeps what has not changed, so that a button stays under the pointer, and keeps the focus, while its words change.
function patch(element, html) {
  const next = element.cloneNode(false);
  next.innerHTML = html;
  for (const fold of next.querySelectorAll("details[id]")) fold.open = byId(fold.id)?.open ?? fold.open;
  const identity = (node) => [node.nodeName, node.id, node.name, node.dataset?.name].join();
  (function merge(old, fresh) {
    if (old.isEqualNode(fresh)) return;
    if (old.nodeType !== Node.ELEMENT_NODE || identity(old) !== identity(fresh)) return old.replaceWith(fresh);
    for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) old.setAttribute(name, value);
    const [olds, news] = [[...old.childNodes], [...fresh.childNodes]];
    news.forEach((child, index) => (olds[index] ? merge(olds[index], child) : old.append(child)));
    olds.slice(news.length).forEach((child) => child.remove());
  })(element, next);
}

onClick("[data-dismiss]", dismiss);
onClick("[data-signal], #new-chat, [data-model-do], [data-pick]", (control) => dismissErrorsIn(control.closest("[role=tabpanel]")));
document.addEventListener("loadstone:reply", () => dismissErrorsIn(byId("chat-tab")));
onClick("[data-signal=train-further]", () => byId("train-form").scrollIntoView({ behavior: "smooth", block: "nearest" }));
onClick("#lab-start", () => send("lab-table", ""));
onClick("[data-signal=lab-table]", () => byId("lab-results").scrollIntoView({ behavior: "smooth", block: "start" }));
onClick("#train", () => (showRun = true));
onClick("button, [role=option]", (control) => pollIn(control.role === "tab" ? 50 : 250));
onStart(poll);
