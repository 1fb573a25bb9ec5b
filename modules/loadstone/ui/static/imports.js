// Importing chats. The files go up in pieces, so that neither side holds an export in memory.
(() => {
  let current = null; // the id of the import on show
  let wasRunning = false;
  let uploading = false;
  let lookTimer = null;

  const complain = (error) => byId("composer-notice").replaceChildren(problem(error.message));

  async function look() {
    const state = await ask("import").catch(() => null); // the status line tells of a server that is down
    clearTimeout(lookTimer);
    if (state ? state.running : wasRunning) lookTimer = setTimeout(look, 400);
    if (!state) return;
    const [hasEnded, hadFocus] = [wasRunning && !state.running, byId("import-state").contains(document.activeElement)];
    [current, wasRunning] = [state.id, Boolean(state.running)];
    patch(byId("import-state"), state.html);
    if (hadFocus && !byId("import-state").contains(document.activeElement)) focusDraft();
    if (hasEnded) whenAnswered(() => (state.chat ? send("chat", state.chat) : send("ended", "")));
  }

  async function upload(files) {
    byId("composer-notice").replaceChildren();
    const { id, piece } = await ask("import", { files: files.map(({ name, size }) => [name, size]) });
    const whole = new Blob(files);
    [current, wasRunning] = [id, true];
    look();
    try {
      uploading = true;
      for (let at = 0; at < whole.size && current === id && wasRunning; at += piece) {
        const answer = await fetch(`ui/import/${id}/piece?at=${at}`, { method: "POST", body: whole.slice(at, at + piece) }).catch(() => {
          throw new Error("The upload broke off. Loadstone is not answering, or a file has changed. Choose the files again.");
        });
        if (!answer.ok) throw new Error((await answer.json()).error.message);
      }
    } catch (error) {
      if (current !== id || !wasRunning) return;
      complain(error);
      await ask(`import/${id}/cancel`, {});
    } finally {
      uploading = false;
    }
  }

  onClick("#import-chats", () => openSheet(fromTemplate("import-guide")));
  onClick("#choose-imports", () => byId("import-files").click());
  onClick("[data-import]", async ({ dataset }) => {
    const id = current;
    current = null; // no more pieces are sent
    await ask(`import/${id}/${dataset.import}`, {}).catch(() => {}); // it has ended meanwhile
    look();
  });
  addEventListener("beforeunload", (event) => uploading && !leaving && event.preventDefault());
  onStart(() => {
    byId("import-files").addEventListener("change", ({ target }) => {
      if (!target.files.length) return;
      byId("sheet").close();
      if (!wide.matches) root.dataset.open = "";
      upload([...target.files]).catch(complain);
      target.value = "";
    });
    look();
  });
})();
