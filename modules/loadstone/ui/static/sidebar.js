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

onSignal("list", (html) => redraw(byId("chat-list"), html));
onClick("#new-chat", () => draftBox().focus());
onClick("#show-deleted", () => ask("deleted").then(openSheet, explain));
onClick("#deleted button", () => (byId("sheet").close(), focusDraft()));
onClick("#import-chats", () => byId("chat-files").click());
onClick("[data-found]", ({ dataset }) => {
  sought = dataset.origin;
  act({ do: "find", chat: dataset.chat, id: dataset.found });
  if (dataset.chat === valueOf("chat")) showSought();
});
onClick("[data-rename]", (button) => {
  const item = ownerOf(button);
  askForText("Rename the chat", item.querySelector(".chat-title").title, (text) => act({ do: "rename", id: item.dataset.id, text }));
});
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
