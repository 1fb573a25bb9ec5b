// The keyboard. The list that people see is in sheets.html.
const press = (selector) => document.querySelector(selector)?.click();
const showShortcuts = () => openSheet(fromTemplate("shortcuts"));

function focusSearch() {
  showTab("chat");
  if (!byId("chat-search").offsetParent && !wide.matches) setTimeout(() => (root.dataset.open = "chats"));
  setTimeout(() => byId("chat-search").select(), 50);
}

function actionFor(keys, target) {
  const anywhere = { "Ctrl+k": focusSearch, "Ctrl+Shift+o": () => (showTab("chat"), press("#new-chat")), "Ctrl+/": showShortcuts };
  const editor = target.closest?.(".editor");
  if (keys in anywhere) return anywhere[keys];
  if (byId("sheet").open || byId("menu").matches(":popover-open")) return null;
  if (editor) {
    const main = editor.closest(".user") ? "resend" : "edit";
    const finish = { escape: "cancel", "Ctrl+enter": main }[keys];
    return finish && (() => editor.querySelector(`[data-finish=${finish}]`).click());
  }
  if (isShowing("notebook")) {
    const id = { "Ctrl+enter": "continue", escape: "stop" }[keys];
    return id && (() => press(`#notebook-${id}:not([hidden])`));
  }
  if (!isShowing("chat")) return null;
  // Gradio's own Enter waits for a frame, and would send the letters that are typed meanwhile too.
  if (target === draftBox() && keys === "enter") return () => press("#send");
  const takesEscape = target.matches?.("[role=combobox][aria-expanded=true], #chat-search:not(:placeholder-shown)");
  if (keys === "escape" && coveringDrawer() && !takesEscape) return closeDrawer;
  if ("writing" in root.dataset) return keys === "escape" && target !== byId("chat-search") && (() => press("#stop"));
  if (target !== draftBox() || draftBox().value) return null;
  const mine = [...document.querySelectorAll("#history .user")].at(-1);
  return {
    arrowup: mine && (() => edit(mine)),
    "Ctrl+enter": () => press("#history .last [data-act=regenerate]"),
    "Alt+enter": () => press("#history .last [data-act=carry_on]"),
  }[keys];
}

function onKey(event) {
  if (!event.key) return;
  const held = [(event.ctrlKey || event.metaKey) && "Ctrl", event.altKey && "Alt", event.shiftKey && event.key !== "/" && "Shift"];
  const keys = [...held, event.key.toLowerCase()].filter(Boolean).join("+");
  const action = actionFor(keys, event.target);
  if (!action) return;
  event.preventDefault();
  action();
}

onClick("#show-shortcuts", showShortcuts);
onStart(() => document.addEventListener("keydown", onKey, true));
