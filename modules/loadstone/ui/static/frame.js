// The theme, the drawers, the one menu and the one dialog.
const wide = matchMedia("(min-width: 1200px)");
let menuOwner = null;
let drawerOpener = null;

function showTab(name) {
  // On a narrow screen the last tabs are in a menu, where their buttons have no ids.
  const inMenu = () => [...byId("tabs").firstElementChild.querySelectorAll("button")].findLast((one) => one.textContent.trim().toLowerCase() === name);
  (byId(`${name}-tab-button`) ?? inMenu())?.click();
}

// What a button stands in or, for one in the menu, what the menu was opened on.
const ownerOf = (button, selector = "[data-id]") => (button.closest("#menu") ? menuOwner : button).closest(selector);

const coveringDrawer = () => !wide.matches && root.dataset.open;

function closeDrawer() {
  root.dataset.open = "";
  drawerOpener?.focus();
}

function openMenu(opener, content) {
  const menu = byId("menu");
  menu.hidePopover();
  menuOwner = opener;
  opener.focus({ preventScroll: true }); // where the focus returns. Safari does not give it to a clicked button
  menu.replaceChildren(content);
  menu.showPopover();
  const at = opener.getBoundingClientRect();
  const fitsBelow = at.bottom + menu.offsetHeight + 12 < innerHeight;
  menu.style.top = `${fitsBelow ? at.bottom + 4 : Math.max(8, at.top - menu.offsetHeight - 4)}px`;
  menu.style.left = `${Math.max(8, Math.min(at.left, innerWidth - menu.offsetWidth - 8))}px`;
  menu.querySelector("button:enabled")?.focus({ preventScroll: true });
}

function openSheet(content) {
  if (typeof content === "string") byId("sheet-body").innerHTML = content;
  else byId("sheet-body").replaceChildren(content);
  byId("sheet").returnValue = "";
  if (!byId("sheet").open) byId("sheet").showModal();
}

function askForText(title, value, then) {
  const form = fromTemplate("question");
  const input = Object.assign(form.querySelector("input"), { value });
  form.querySelector("h2").textContent = title;
  form.querySelector("form").onsubmit = () => void then(input.value);
  openSheet(form);
  input.select();
}

async function copy(button) {
  const { answer, text } = button.closest(".message")?.dataset ?? {};
  const copied = button.dataset.copy === "message" ? answer || text : button.closest(".code").querySelector("code").textContent;
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(copied);
  } else {
    // There is no clipboard API over plain HTTP from another machine.
    const put = (event) => (event.clipboardData.setData("text/plain", copied), event.preventDefault());
    document.addEventListener("copy", put, { once: true });
    document.execCommand("copy");
  }
  button.classList.add("copied");
  byId("announcer").textContent = "Copied.";
  setTimeout(() => button.classList.remove("copied"), 1200);
}

onClick("*", (target) => {
  const drawer = target.closest("[data-drawer]")?.dataset.drawer;
  const stays = target.closest("#chat-settings, #chat-search, #overlays, #show-deleted, #new-project, [data-menu]") && !target.closest("#menu [data-act], #deleted [data-signal]");
  if (drawer) {
    root.dataset.open = root.dataset.open === drawer ? "" : drawer;
    drawerOpener = target.closest("[data-drawer]");
  } else if (!wide.matches && target.isConnected && !stays) {
    root.dataset.open = "";
  }
  // Selecting a form's text by dragging can end outside the dialog, which counts as a click there.
  const isOutside = target === byId("sheet") && !target.querySelector("form");
  if (isOutside || target.closest("#close-sheet")) byId("sheet").close();
});
onClick("[data-close-drawer]", closeDrawer);
onClick("#menu button", () => byId("menu").hidePopover());
onClick("[data-menu]", (opener) => {
  const content = fromTemplate(`${opener.dataset.menu}-menu`);
  if (opener.closest("[data-pinned]")) content.querySelector("[data-pin]").textContent = "Unpin";
  if (opener.closest('[data-project=""]')) content.querySelector("[data-move=out]").remove();
  openMenu(opener, content);
});
onClick("[data-copy]", copy);
onClick("[data-theme]", () => localStorage.setItem("theme", document.body.classList.toggle("dark") ? "dark" : "light"));
onClick("#save-preset", () => {
  const chosen = document.querySelector("#preset input").value;
  askForText("Name the preset", chosen === "None" ? "" : chosen, (text) => send("preset", JSON.stringify({ do: "save", text })));
});

onStart(() => {
  const theme = localStorage.getItem("theme");
  if (theme) document.body.classList.toggle("dark", theme === "dark");
  root.dataset.open = wide.matches ? "settings" : "";
  wide.addEventListener("change", () => (root.dataset.open = ""));
  byId("menu").addEventListener("keydown", (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const items = [...byId("menu").querySelectorAll("button:enabled")];
    if (step) items.at((items.indexOf(event.target) + step) % items.length).focus(), event.preventDefault();
    if (event.key === "Escape") menuOwner.focus({ preventScroll: true });
  });
});
