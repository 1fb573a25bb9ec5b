// The Models tab: searching Hugging Face, and starting downloads.
const modelsHub = (() => {
  const TYPING_PAUSE = 400; // the hub limits how often it is asked
  const token = () => byId("hub-token").value;
  let [selected, searched, typing] = ["", null, null];

  async function search() {
    clearTimeout(typing);
    const [words, format, order] = ["search", "format", "order"].map((part) => byId(`hub-${part}`).value.trim());
    const results = byId("hub-results");
    searched = words;
    results.ariaBusy = Boolean(words);
    const answer = await modelsTab.askLatest("search", "hub/search", { words, format, order, token: token() });
    if (!answer) return;
    results.ariaBusy = false;
    if (answer.error) return results.replaceChildren(problem(answer.error.message));
    modelsTab.draw(results, answer.html, selected);
    if (words) results.scrollTo(0, 0);
    if (answer.open) select(answer.open, { again: true });
  }

  async function select(repository, { again = false } = {}) {
    const pane = byId("hub-repository");
    if (repository !== selected) byId("hub-notice").replaceChildren(), (pane.inert = true);
    selected = repository;
    modelsTab.mark(byId("hub-results"), repository);
    const answer = await modelsTab.askLatest("repository", "hub/repository", { repository, again, token: token() });
    if (!answer) return;
    pane.inert = false;
    if (answer.error) pane.replaceChildren(make("h2", { textContent: repository }), problem(answer.error.message));
    else patch(pane, answer.html);
  }

  onClick("[data-download]", (button) =>
    modelsTab.attempt(button, () => ask("models/hub/download", { repository: button.dataset.download, file: button.dataset.file, token: token() })),
  );

  document.addEventListener("input", ({ target }) => {
    if (!target.matches?.("#hub-search, #hub-format, #hub-order")) return;
    clearTimeout(typing);
    typing = setTimeout(search, target.id === "hub-search" ? TYPING_PAUSE : 0);
  });
  document.addEventListener("keydown", ({ key, target }) => key === "Enter" && target.matches?.("#hub-search, #hub-token") && search());

  return {
    select,
    open() {
      if (searched !== byId("hub-search").value.trim()) search();
    },
    // What is on this machine has changed. The hub is not asked again.
    refresh() {
      if (!searched && !byId("hub-search").value) search();
      if (byId("hub-repository").querySelector(".hub-file") && !byId("hub-repository").inert) select(selected, { again: true });
    },
  };
})();
