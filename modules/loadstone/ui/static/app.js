// What Gradio does not do: clicks in our own HTML, the live reply, and the status poll.
window.Loadstone = (() => {
  const root = document.documentElement;
  const signals = new Map();
  const byId = (id) => document.getElementById(id);
  const wide = matchMedia("(min-width: 1200px)");
  let started = false;

  // A signal is a string that Python handlers read, with an event that calls them.
  function register(name, signal) {
    signals.set(name, signal);
    if (name === "chat") signal.watch("value", () => sessionStorage.setItem("chat", signal.props.value));
  }

  function send(name, value) {
    const signal = signals.get(name);
    signal.props.value = value;
    if (name === "chat") sessionStorage.setItem("chat", value);
    signal.trigger("select");
  }

  function showLive(element, props, watch) {
    let source = null;
    const follow = () => {
      source?.close();
      element.replaceChildren();
      root.toggleAttribute("data-writing", Boolean(props.value));
      if (!props.value) return;
      const stream = (source = new EventSource(`ui/replies/${props.value}`));
      // The server starts from the top on every connection.
      stream.onopen = () => {
        element.innerHTML =
          '<article class="message assistant" data-status="streaming" aria-busy="true">' +
          '<div class="body" dir="auto"><div></div><div></div></div><p class="stage"></p></article>';
      };
      stream.onmessage = (event) => {
        const update = JSON.parse(event.data);
        if ("whole" in update) {
          stream.close();
          element.innerHTML = update.whole;
          root.removeAttribute("data-writing");
          // Only after the last words have been drawn: moving them into the history takes the browser a while.
          setTimeout(() => send("ended", props.value), 50);
          return;
        }
        const [settled, rest] = element.querySelector(".body").children;
        settled.insertAdjacentHTML("beforeend", update.settled);
        rest.innerHTML = update.rest;
        element.querySelector(".stage").textContent = update.stage;
      };
    };
    watch("value", follow);
    follow();
  }

  // Stays at the end of the transcript as it grows, until the reader scrolls up.
  let following = true;
  function followTranscript() {
    const view = byId("transcript");
    let lastTop = 0;
    view.addEventListener("scroll", () => {
      const atEnd = view.scrollHeight - view.scrollTop - view.clientHeight < 8;
      following = atEnd || (following && view.scrollTop >= lastTop);
      lastTop = view.scrollTop;
    });
    const observer = new ResizeObserver(() => {
      if (following) view.scrollTop = view.scrollHeight;
    });
    [view, byId("history"), byId("live")].forEach((element) => observer.observe(element));
  }

  const shown = {};
  let revision = null;
  let timer = null;
  let showRun = false;
  async function poll() {
    let delay = 1000;
    try {
      if (!document.hidden) {
        const tab = ["models", "studio"].find((name) => byId(`${name}-tab`)?.offsetParent) ?? "chat";
        const status = await (await fetch(new URL(`ui/status?tab=${tab}`, location.origin))).json();
        for (const [id, html] of Object.entries(status.html)) {
          if (byId(id) && (shown[id] !== html || !byId(id).hasChildNodes())) patch(byId(id), (shown[id] = html));
        }
        if (status.revision !== revision) send("changed", (revision = status.revision));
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

  async function copy(button) {
    const text = button.dataset.text ?? button.closest(".code").querySelector("code").textContent;
    if (navigator.clipboard) {
      await navigator.clipboard.writeText(text);
    } else {
      // There is no clipboard API over plain HTTP from another machine.
      const put = (event) => (event.clipboardData.setData("text/plain", text), event.preventDefault());
      document.addEventListener("copy", put, { once: true });
      document.execCommand("copy");
    }
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = "Copy"), 1200);
  }

  function onClick(event) {
    const found = (selector) => event.target.closest?.(selector);
    const drawer = found("[data-drawer]")?.dataset.drawer;
    if (drawer) root.dataset.open = root.dataset.open === drawer ? "" : drawer;
    else if (!wide.matches && event.target.isConnected && !found("#chat-settings")) root.dataset.open = "";
    if (found("[data-copy]")) copy(found("[data-copy]"));
    if (found("[data-theme]")) localStorage.setItem("theme", document.body.classList.toggle("dark") ? "dark" : "light");
    if (found("[data-tab]")) byId(`${found("[data-tab]").dataset.tab}-tab-button`).click();
    if (found("#load")) byId("model-card").scrollIntoView({ behavior: "smooth", block: "nearest" });
    if (found("[data-signal=train-further]")) byId("train-form").scrollIntoView({ behavior: "smooth", block: "nearest" });
    if (found("#train")) showRun = true;
    const source = found("[data-signal]")?.dataset;
    if (source && (!source.confirm || confirm(source.confirm))) send(source.signal, source.value);
    if (found("#send") || ["chat", "regenerate"].includes(source?.signal)) following = true;
    if (found("#new-chat")) draftBox().focus();
    if (found("button, [role=option]")) pollIn(250);
  }

  // The signal gets the upload's id, or "!" and why it failed.
  async function upload({ target: input }) {
    if (!input.dataset?.upload || !input.files.length) return;
    const body = new FormData();
    for (const file of input.files) body.append("file", file);
    input.value = "";
    try {
      const answer = await (await fetch(new URL("ui/uploads", location.origin), { method: "POST", body })).json();
      send(input.dataset.upload, answer.id ?? `!${answer.error.message}`);
    } catch {
      send(input.dataset.upload, "!The upload broke off. The file may be unreadable, or larger than upload_bytes allows.");
    }
  }

  const draftBox = () => document.querySelector("#draft textarea");

  // Gradio reloads the page when it finds that the server has restarted.
  function keepDraft(text) {
    if (started) sessionStorage.setItem("draft", text ?? "");
  }

  function start() {
    if (!(signals.has("chat") && signals.has("changed") && byId("live") && draftBox())) {
      setTimeout(start, 20);
      return;
    }
    const theme = localStorage.getItem("theme");
    if (theme) document.body.classList.toggle("dark", theme === "dark");
    root.dataset.open = wide.matches ? "settings" : "";
    wide.addEventListener("change", () => (root.dataset.open = ""));
    draftBox().value ||= sessionStorage.getItem("draft") ?? "";
    draftBox().dispatchEvent(new Event("input", { bubbles: true }));
    draftBox().setAttribute("aria-label", "Message");
    draftBox().addEventListener("keydown", (event) => (following ||= event.key === "Enter"));
    document.addEventListener("click", onClick);
    document.addEventListener("change", upload);
    followTranscript();
    started = true;
    send("chat", sessionStorage.getItem("chat") ?? "latest");
    poll();
  }

  return { register, showLive, keepDraft, start };
})();
