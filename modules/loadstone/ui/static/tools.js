// MCP tools: the approval of a call, a chat's choice of them, and the administrator's list of servers.
const serverOf = (element) => element.closest("[data-server]").dataset.server;

async function answerCall(button) {
  const approval = button.closest(".approval");
  approval.querySelector(".problem")?.remove();
  const path = messagePath(button.closest("article"), `calls/${button.closest("[data-call]").dataset.call}`);
  focusDraft();
  following = true;
  await ask(path, { answer: button.dataset.approve }).catch((error) => approval.append(problem(error.message)));
  if (button.dataset.approve === "always") loadToolChoice();
}

// The second click of a double click could land on the next call's button.
onClick("[data-approve]", (button, event) => event.detail < 2 && answerCall(button));
document.addEventListener("keydown", (event) => {
  const isMeant = (event.ctrlKey || event.metaKey) && event.key === "Enter" && !event.repeat && !event.defaultPrevented;
  const isWriting = draftBox()?.value || (event.target !== draftBox() && event.target.matches?.(":read-write"));
  const button = isMeant && isShowing("chat") && !(byId("sheet").open || coveringDrawer() || isWriting) && byId("live").querySelector("[data-approve=once]");
  if (button && following) answerCall(button);
  else if (button) follow(); // nothing is approved unseen
});

// Draws what a route gives. An answer that comes late is dropped, and the focus stays on its control.
const lastAsked = new WeakMap();
async function fillFrom(element, path) {
  const asked = ask(path).catch(() => null);
  lastAsked.set(element, asked);
  const html = await asked;
  if (lastAsked.get(element) !== asked || html === null || drawnFrom.get(element) === html) return;
  const keyOf = (one) => [one.closest("[data-server]")?.dataset.server, one.tagName, one.name || one.value].join();
  const focused = element.contains(document.activeElement) && keyOf(document.activeElement);
  drawnFrom.set(element, html);
  element.innerHTML = html;
  return () => focused && [...element.querySelectorAll("input, button, summary, pre")].find((one) => keyOf(one) === focused)?.focus();
}

// For an element that fills itself whenever it comes into view. Gradio may build it long after the page has started.
function defineLoading(name, load) {
  const observer = new IntersectionObserver((entries) => entries.some((entry) => entry.isIntersecting) && load());
  customElements.define(name, class extends HTMLElement {
    connectedCallback() {
      observer.observe(this.closest("#chat-settings") ?? this);
    }
  });
}

// A chat's tools are servers' names, and single tools as "server/tool".
const chosenTools = () => (signals.has("chosen-tools") ? JSON.parse(valueOf("chosen-tools") || "[]") : []);
const toolRows = () => [...document.querySelectorAll("tool-choice .server")];
const unfoldedServers = new Set();
const listingServers = new Set();

function rowOfEntry(entry) {
  const owners = toolRows().filter((row) => `${entry}/`.startsWith(`${row.dataset.server}/`));
  return owners.sort((a, b) => b.dataset.server.length - a.dataset.server.length)[0];
}

// Beside the message box, since the settings may be closed while tools run without asking.
function showToolsInUse(chosen) {
  const button = byId("tools-in-use");
  if (!button) return;
  const names = [...new Set(chosen.map((entry) => rowOfEntry(entry)?.dataset.server ?? entry.split("/")[0]))].sort().join(", ");
  [button.hidden, button.ariaLabel, button.lastChild.textContent] = [!names, `This chat's tools: ${names}`, names];
}

function showToolChoice() {
  const chosen = chosenTools();
  showToolsInUse(chosen);
  for (const row of toolRows()) {
    const [name, [whole, ...singles]] = [row.dataset.server, row.querySelectorAll("input")];
    whole.checked = chosen.includes(name);
    whole.indeterminate = !whole.checked && chosen.some((entry) => rowOfEntry(entry) === row);
    for (const single of singles) single.checked = whole.checked || chosen.includes(single.value);
    const unfold = row.querySelector("[data-unfold]");
    unfold.ariaExpanded = unfoldedServers.has(name);
    unfold.dataset.some = whole.indeterminate && singles.length ? `${singles.filter((one) => one.checked).length} of` : "";
    row.querySelector(".tools").hidden = !unfoldedServers.has(name);
    row.ariaBusy = listingServers.has(name);
  }
  const offered = [...document.querySelectorAll("tool-choice .server input")].map((input) => input.value);
  const hasGone = (entry) => !offered.includes(entry) && (!rowOfEntry(entry) || "listed" in rowOfEntry(entry).dataset);
  document.querySelector("tool-choice .gone")?.replaceChildren(...chosen.filter(hasGone).map((value) => {
    const label = make("label");
    label.append(make("input", { type: "checkbox", checked: true, value }), make("span", { textContent: `${value} (not available)` }));
    return label;
  }));
}

async function loadToolChoice() {
  const element = document.querySelector("tool-choice");
  const restoreFocus = element && (await fillFrom(element, "tools"));
  showToolChoice();
  restoreFocus?.();
}

// That starts the server, so that a fault shows before a message is sent.
async function listTools(server) {
  listingServers.add(server);
  showToolChoice();
  await ask("tools/list", { server }).catch(() => {});
  listingServers.delete(server);
  await loadToolChoice();
}

function tickTool(input) {
  const row = input.closest(".server");
  const others = chosenTools().filter((entry) => (row ? rowOfEntry(entry) !== row : entry !== input.value));
  const [whole, ...singles] = row?.querySelectorAll("input") ?? [];
  const ticked = singles.filter((single) => single.checked).map((single) => single.value);
  const isWhole = row && (input === whole ? whole.checked : ticked.length === singles.length);
  send("chosen-tools", JSON.stringify([...others, ...(isWhole ? [whole.value] : input === whole ? [] : ticked)]));
  if (input === whole && whole.checked) listTools(whole.value);
  else showToolChoice();
}

onSignal("chosen-tools", showToolChoice);
onClick("tool-choice [data-unfold]", (button) => {
  if (unfoldedServers.delete(serverOf(button))) return showToolChoice();
  unfoldedServers.add(serverOf(button));
  listTools(serverOf(button));
});
onClick("#tools-in-use", async () => {
  root.dataset.open = "settings";
  await loadToolChoice();
  document.querySelector("tool-choice :is(:checked, :indeterminate)")?.focus();
});
onClick("[data-ask-again]", (button) => {
  button.closest("div").querySelector("input").focus();
  ask("tools/ask-again", { server: serverOf(button), tool: button.dataset.askAgain }).then(loadToolChoice, explain);
});
function showInSettings(find, tries = 40) {
  const found = find();
  if (found?.offsetParent) found.focus();
  else if (tries) setTimeout(showInSettings, 50, find, tries - 1);
}

onClick("[data-add-tools]", () => (showTab("settings"), showInSettings(() => byId("pasted-servers"))));
onClick("[data-show-servers]", (button) => {
  const printed = `tool-servers [data-server="${CSS.escape(serverOf(button))}"] pre`;
  showTab("settings");
  showInSettings(() => {
    byId("mcp-servers")?.scrollIntoView(); // its list is fetched once it is in view
    return document.querySelector(printed);
  });
});
defineLoading("tool-choice", loadToolChoice);

async function loadToolServers() {
  (await fillFrom(document.querySelector("tool-servers"), "tool-servers"))?.();
}

// Resolves to the answer, or to undefined if it was a refusal, which is then shown.
async function changeServers(path, body) {
  byId("servers-notice").replaceChildren();
  const answer = await ask(path, body).catch((error) => byId("servers-notice").append(problem(error.message)));
  await Promise.all([loadToolServers(), loadToolChoice()]);
  return answer;
}

async function actOnServer(button) {
  const [server, action] = [serverOf(button), button.dataset.serverDo];
  if (action === "remove" && !confirm(`Remove ${server}, with any keys in its settings?`)) return;
  if (action === "restart") button.textContent = "Starting…";
  drawnFrom.delete(button.closest("tool-servers"));
  await changeServers(`tool-servers/${action}`, { server });
  if (action === "remove") byId("pasted-servers").focus();
}

let settingUsers = Promise.resolve(); // one at a time, so that the last tick stands
function setUsers(box) {
  const [everyone, ...people] = box.closest(".audience").querySelectorAll("input");
  const body = { server: serverOf(box), users: everyone.checked ? "everyone" : people.filter((one) => one.checked).map((one) => one.value) };
  drawnFrom.delete(box.closest("tool-servers"));
  settingUsers = settingUsers.then(() => changeServers("tool-servers/users", body));
}

async function addServers() {
  const added = await changeServers("tool-servers", { text: byId("pasted-servers").value });
  if (!added) return;
  byId("pasted-servers").value = "";
  byId("servers-notice").append(make("p", { className: "remark", textContent: `Added ${added.join(", ")}. Tick ${added[1] ? "them" : "it"} in a chat's settings.` }));
}

onClick("[data-server-do]", actOnServer);
document.addEventListener("submit", (event) => event.target.id === "add-servers" && (event.preventDefault(), addServers()));
document.addEventListener("change", ({ target }) => {
  if (target.matches?.("tool-choice input")) tickTool(target);
  if (target.matches?.("tool-servers .audience input")) setUsers(target);
});
defineLoading("tool-servers", loadToolServers);
