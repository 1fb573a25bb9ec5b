// Projects: their page, and moving chats in and out of them by the menu or by dragging.
const CHAT_DRAG = "application/x-loadstone-chat";
const moveChat = (id, project) => act({ do: "move_chat", id, project: project || null });

function showDates(item) {
  for (const time of item.querySelectorAll("time")) {
    const date = new Date(1000 * time.dataset.at);
    const year = date.getFullYear() === new Date().getFullYear() ? undefined : "numeric";
    time.textContent = date.toLocaleDateString(undefined, { day: "numeric", month: "short", year });
  }
}

function offerProjects(opener, { id, project }) {
  const entry = (textContent, onclick) => make("button", { type: "button", role: "menuitem", textContent, onclick });
  const others = [...byId("chat-list").querySelectorAll(".project")].filter((one) => one.dataset.id !== project);
  const menu = new DocumentFragment();
  menu.append(...others.map((one) => entry(one.querySelector(".chat-title").title, () => moveChat(id, one.dataset.id))));
  if (others.length) menu.append(make("hr"));
  menu.append(entry("New project…", () => askForText("Name the project", "", (text) => act({ do: "create_project", text, chat: id }))));
  openMenu(opener, menu);
}

// The notice belongs to that project's page, so nothing is said on another that is opened meanwhile.
async function addDocuments(files) {
  const notice = byId("document-notice");
  const progress = make("p", { className: "quiet" });
  notice.querySelectorAll(".problem, .remark").forEach((old) => old.remove());
  notice.append(progress);
  for (const [at, file] of files.entries()) {
    progress.textContent = `Reading ${file.name}${files.length > 1 ? `, ${at + 1} of ${files.length}` : ""}…`;
    try {
      const { remark } = await ask(`projects/${notice.dataset.project}/documents/${await uploadFiles([file])}`, {});
      if (remark) progress.before(make("p", { className: "remark", textContent: remark }));
    } catch ({ message }) {
      progress.before(problem(message.includes(file.name) ? message : `${file.name} was not added. ${message}`));
    }
  }
  progress.remove();
  whenAnswered(refreshView);
}

onSignal("project-page", (html) => {
  redraw(byId("project-page"), html, showDates);
  root.toggleAttribute("data-project-page", Boolean(html));
  draftBox().placeholder = html ? "Start a chat in this project" : "Write a message";
});
onClick("#new-project", () => askForText("Name the project", "", (text) => (act({ do: "create_project", text }), setTimeout(focusDraft))));
onClick("[data-move=in]", () => offerProjects(menuOwner, menuOwner.closest("[data-id]").dataset));
onClick("[data-move=out]", (button) => moveChat(ownerOf(button).dataset.id, null));
onClick("[data-new-chat]", (button) => {
  const place = `project:${ownerOf(button).dataset.id}`;
  showDraftOf(place);
  send("chat", place);
  if (!wide.matches) root.dataset.open = "";
  focusDraft();
});
onClick("#show-project-settings", (link) => {
  [root.dataset.open, drawerOpener] = ["settings", link];
  document.querySelector("#system-prompt textarea").focus();
});

onStart(() => {
  const page = byId("project-page");
  page.addEventListener("change", ({ target }) => (addDocuments([...target.files]), (target.value = "")));
  for (const kind of ["dragover", "dragleave", "drop"]) {
    byId("project-holder").addEventListener(kind, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      event.stopPropagation(); // or they would be attached to the next message
      page.classList.toggle("dropping", kind === "dragover");
      if (kind === "drop") addDocuments([...event.dataTransfer.files]);
    });
  }
});

onStart(() => {
  const layout = byId("chat-layout");
  const targetOf = (event) => event.dataTransfer.types.includes(CHAT_DRAG) && event.target.closest?.("[data-takes-chats]");
  // A chat that is dropped on a project's chat goes into that project, so it is the project's row that is marked.
  function mark(target) {
    const row = target && byId("chat-list").querySelector(`[data-takes-chats="${target.dataset.takesChats}"]:is(.project, h2)`);
    for (const old of layout.querySelectorAll(".taking")) if (old !== row) old.classList.remove("taking");
    if (row) row.classList.add("taking");
  }
  layout.addEventListener("dragstart", ({ target, dataTransfer }) => {
    const item = target.closest?.(".chat-item[draggable]");
    if (item) dataTransfer.setData(CHAT_DRAG, item.dataset.id), (dataTransfer.effectAllowed = "move");
  });
  layout.addEventListener("dragover", (event) => {
    mark(targetOf(event));
    if (targetOf(event)) event.preventDefault();
  });
  layout.addEventListener("dragend", () => mark(null));
  layout.addEventListener("drop", (event) => {
    mark(null);
    if (targetOf(event)) event.preventDefault(), moveChat(event.dataTransfer.getData(CHAT_DRAG), targetOf(event).dataset.takesChats);
  });
});
