// The list of chats, and the search.
let searches = 0;

async function searchChats() {
  const [words, number] = [byId("chat-search").value.trim(), ++searches];
  const html = words && (await ask(`search?${new URLSearchParams({ q: words })}`).catch((error) => problem(error.message).outerHTML));
  if (number !== searches) return;
  byId("chat-hits").innerHTML = html;
  byId("chat-hits").hidden = !words;
  byId("chat-list").hidden = Boolean(words);
}

// Draws the list and what is open again, as the server now has them.
const refreshView = () => send("listed", valueOf("listed"));

async function erase(button) {
  const items = button.dataset.erase === "all" ? [...byId("deleted").querySelectorAll("[data-kind]")] : [button.closest("li")];
  const what = items.length > 1 ? `all ${items.length}` : `“${items[0].querySelector("strong").textContent}”`;
  if (!confirm(`Erase ${what} for good? This cannot be undone.`)) return;
  const place = [...byId("deleted").children].indexOf(items[0]);
  openSheet(await ask("deleted/erase", { entries: items.map(({ dataset }) => [dataset.kind, dataset.key]) }));
  (byId("deleted").children[place]?.querySelector("[data-erase]") ?? byId("close-sheet")).focus();
  refreshView();
}

onSignal("list", (html) => redraw(byId("chat-list"), html));
onClick("#new-chat", () => draftBox().focus());
onClick("#show-deleted", () => ask("deleted").then(openSheet, explain));
onClick("[data-erase]", (button) => erase(button).catch(explain));
onClick("#deleted [data-signal]", () => (byId("sheet").close(), focusDraft()));
onClick("[data-found]", ({ dataset }) => {
  sought = dataset.origin;
  act({ do: "find", chat: dataset.chat, id: dataset.found });
  if (dataset.chat === valueOf("chat")) showSought();
});
onClick("[data-rename]", (button) => {
  const [item, kind] = [ownerOf(button), button.dataset.rename];
  const rename = (text) => act({ do: `rename_${kind}`, id: item.dataset.id, text });
  askForText(`Rename the ${kind}`, item.querySelector(".chat-title, h2").title, rename);
});
// Its buttons are about to be replaced, and the focus would go with them.
onClick("#settings-source button", () => Object.assign(byId("settings-source"), { tabIndex: -1 }).focus());
onClick("[data-pin]", (button) => {
  const { dataset } = ownerOf(button);
  act({ do: "pin", id: dataset.id, pinned: !("pinned" in dataset) });
});
onClick("[data-export]", (button) => {
  const query = new URLSearchParams({ chat: ownerOf(button, ".chat-item")?.dataset.id ?? "", format: button.dataset.export });
  make("a", { href: `ui/export?${query}`, download: "" }).click();
});

onStart(() => {
  byId("chat-search").addEventListener("input", searchChats);
  byId("chat-search").addEventListener("keydown", async (event) => {
    if (event.key !== "Enter") return;
    await searchChats(); // the hits on show may be for fewer letters
    byId("chat-hits").querySelector(".hit")?.click();
  });
});
