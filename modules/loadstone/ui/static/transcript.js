// Draws the history and the live replies, and keeps the reader's place.
let following = true; // at the end as it grows, until the reader scrolls up
let sought = null; // the origin of a message to scroll to once it is drawn
let leaping = false; // to the end of a long chat, whose last messages have been asked for
const drawnFrom = new WeakMap();

// Children that have not changed stay as they are, with what is unfolded or being edited in them.
function redraw(element, html, decorate) {
  const fresh = [...make("template", { innerHTML: html }).content.children];
  const old = new Map([...element.children].map((child) => [drawnFrom.get(child), child]));
  const wanted = fresh.map((child) => {
    const source = child.outerHTML;
    if (old.has(source)) return old.get(source);
    drawnFrom.set(child, source);
    decorate?.(child);
    return child;
  });
  const staying = new Set(wanted);
  const restoreFocus = noteFocusIn(element);
  for (const child of [...element.children]) if (!staying.has(child)) child.remove();
  wanted.forEach((child, at) => element.children[at] === child || element.insertBefore(child, element.children[at] ?? null));
  restoreFocus();
}

// Returns what puts the focus back after a redraw: on the same control of the same item, or of the one in its place.
function noteFocusIn(element) {
  const focused = document.activeElement;
  const place = [...element.children].findIndex((child) => child.contains(focused));
  if (place < 0) return () => {};
  const isVersion = focused.dataset.act === "version";
  const { id } = (isVersion ? focused : element.children[place]).dataset;
  const { selectionStart, selectionEnd } = focused;
  return () => {
    if (document.activeElement === focused) return;
    const item = [...element.children].find((child) => id && child.dataset.id === id) ?? element.children[place];
    const controls = [...(item?.querySelectorAll("button:enabled, textarea") ?? [])];
    const twin = controls.find((one) => one.ariaLabel === focused.ariaLabel && one.className === focused.className);
    const next = twin ?? (isVersion && controls.find((one) => one.dataset.act === "version"));
    if (!next) return focusDraft();
    next.focus({ preventScroll: true });
    next.setSelectionRange?.(selectionStart, selectionEnd);
  };
}

function showHistory(html) {
  const [view, history] = [byId("transcript"), byId("history")];
  const tops = [...history.querySelectorAll(":scope > article")].map((one) => [one, one.getBoundingClientRect().top]);
  redraw(history, html, (article) => (addReplyButtons(article), resumeEdit(article)));
  history.querySelectorAll(".editor textarea:not([style])").forEach(fitEditor);
  const [anchor, top] = tops.find(([one]) => one.isConnected) ?? [];
  if (byId("later")) following = false;
  else if (leaping) [following, leaping] = [true, false];
  if (anchor && !following) view.scrollTop += anchor.getBoundingClientRect().top - top;
  showSought();
  if (following) view.scrollTop = view.scrollHeight;
}

function showSought() {
  const found = sought && byId("history").querySelector(`article[data-origin="${sought}"]`);
  if (!found) return;
  [sought, following, leaping] = [null, false, false];
  found.scrollIntoView({ block: "center" });
  found.animate({ background: ["color-mix(in srgb, teal 18%, transparent)", "transparent"] }, 2000);
}

function grow(element, [settled, rest]) {
  element.firstChild.insertAdjacentHTML("beforeend", settled);
  element.lastChild.innerHTML = rest;
}

// The round that was being written has ended in a tool call, and is among the steps now.
function showSteps(article, thought, html) {
  redraw(article.querySelector(".steps"), html);
  for (const part of article.querySelectorAll(":scope > .reasoning > .prose > div, .body > div")) part.replaceChildren();
  [thought.hidden, thought.open, thought.dataset.ended, thought.firstChild.textContent] = [true, true, "", "Thinking…"];
  const approval = article.querySelector(".approval");
  if (approval) byId("announcer").textContent = `${approval.ariaLabel} Press Control and Enter to allow it once.`;
}

function showUpdate(article, update) {
  const thought = article.querySelector(":scope > .reasoning");
  if (update.steps) showSteps(article, thought, update.steps);
  if (update.thought) {
    grow(thought.querySelector(".prose"), update.thought);
    thought.hidden = false;
    if (!update.thinking && !thought.dataset.ended) {
      [thought.open, thought.dataset.ended] = [false, "yes"];
      thought.firstChild.textContent = "Reasoning";
    }
  }
  grow(article.querySelector(".body"), update.answer);
  article.querySelector(".stage").textContent = update.stage;
}

let liveSource = null;
function showLive(ids) {
  liveSource?.close();
  byId("live").replaceChildren();
  root.toggleAttribute("data-writing", Boolean(ids));
  if (!ids) return;
  byId("composer-notice").replaceChildren();
  const stream = (liveSource = new EventSource(`ui/replies/${ids}`));
  stream.onmessage = (event) => {
    const update = JSON.parse(event.data);
    const article = byId("live").querySelector(`[data-id="${update.id}"]`);
    if (update.frames) byId("live").innerHTML = update.frames; // the server starts from the top on every connection
    else if (update.whole) article.outerHTML = update.whole;
    else if (article) showUpdate(article, update);
    if (!update.ended) return;
    stream.close();
    root.removeAttribute("data-writing");
    announceReply(ids.includes(",") ? null : byId("live").querySelector("article"));
    // Only after the last words have been drawn: moving them into the history takes the browser a while.
    whenAnswered(() => send("ended", ids));
  };
}

function announceReply(article) {
  const { answer, text, status } = article?.dataset ?? {};
  byId("announcer").textContent = article ? `Reply: ${answer ?? text}` : "The replies have ended.";
  if (status === "done") document.dispatchEvent(new CustomEvent("loadstone:reply", { detail: { text: answer ?? text } }));
}

function follow() {
  following = true;
  leaping = Boolean(byId("later"));
  if (leaping) send("window", "");
  byId("transcript").scrollTop = byId("transcript").scrollHeight;
}

onSignal("history", showHistory);
onSignal("live", showLive);
onClick("#to-the-end", follow);
onClick("#send, [data-signal=chat], [data-act=greet], [data-act=branch], [data-act=restore_chat]", () => (following = true));
onClick("#transcript summary, #transcript [data-act=version]", () => (following &&= "writing" in root.dataset));

onStart(() => {
  const view = byId("transcript");
  let lastTop = 0;
  view.addEventListener("scroll", () => {
    const below = view.scrollHeight - view.scrollTop - view.clientHeight;
    following = !byId("later") && (below < 8 || (following && view.scrollTop >= lastTop));
    byId("to-the-end").hidden = following || (below < 200 && !byId("later"));
    const further = view.scrollTop < Math.min(400, lastTop) ? "earlier" : below < 400 && view.scrollTop > lastTop ? "later" : "";
    const wanted = !following && !leaping && byId(further)?.querySelector("button").dataset.value;
    if (wanted && wanted !== valueOf("window")) send("window", wanted);
    lastTop = view.scrollTop;
  });
  const observer = new ResizeObserver(() => {
    if (following) view.scrollTop = view.scrollHeight;
  });
  [view, byId("history"), byId("live")].forEach((element) => observer.observe(element));
});
