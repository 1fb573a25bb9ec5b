// The next message. Each chat has a draft of its own, with its files.
const chatDrafts = new Map(); // by the chat's id, which is "" for a new chat
// `sending` holds the text and files that are on their way to the server. They come back if they are not taken.
let draft = { chat: null, text: "", files: [], sending: null };
let lastOpened = "";

const joinTexts = (...texts) => texts.filter(Boolean).join("\n");

function focusDraft() {
  // On a touch screen, that would bring the keyboard up over the reply.
  if (matchMedia("(pointer: fine)").matches) draftBox().focus({ preventScroll: true });
}

function setDraft(text) {
  draftBox().value = text;
  draftBox().dispatchEvent(new Event("input", { bubbles: true }));
}

function draftOf(chat) {
  if (!chatDrafts.has(chat)) chatDrafts.set(chat, { chat, text: "", files: [], sending: null, ...keptDraft(`chat/${chat}`) });
  return chatDrafts.get(chat);
}

function storeDraft({ chat, text, files, sending }) {
  if (chat === null) return;
  const whole = { text: joinTexts(sending?.text, text), files: [...(sending?.files ?? []), ...files].filter((file) => file.id) };
  keepDraft(`chat/${chat}`, whole.text || whole.files.length ? whole : null);
}

// `view` is where the server shows the file in full.
function fileChip({ name, cost, picture, view }, remove) {
  const chip = fromTemplate("pending-file").firstElementChild;
  const [open, close] = chip.querySelectorAll("button");
  chip.querySelector("strong").textContent = open.title = name;
  chip.querySelector("span").textContent = cost ?? "Reading…";
  if (picture) open.querySelector("svg").replaceWith(make("img", { src: `ui/pictures/${picture}?small=1`, alt: "" }));
  if (view) open.dataset.view = view;
  open.disabled = !view;
  close.onclick = remove;
  return chip;
}

// Stores a draft, and draws it if it is the one on show.
function updateDraft(one) {
  storeDraft(one);
  if (one !== draft) return;
  readAhead();
  if (draftBox().value !== draft.text) setDraft(draft.text);
  signals.get("files").props.value = JSON.stringify(draft.files);
  const chip = (file) => fileChip({ ...file, view: file.id && `draft-files/${file.id}` }, () => (removeFile(file), focusDraft()));
  byId("attachments").replaceChildren(...draft.files.map(chip));
  const warnings = new Set(draft.files.map((file) => file.warning).filter(Boolean));
  byId("attachment-warnings").replaceChildren(...[...warnings].map(problem));
}

// Has the model read the chat and the draft meanwhile. Moving on, or sending, within the delay spares it that.
const readAhead = (() => {
  let timer = null;
  let asking = false;
  let timedChat = null;

  async function send() {
    timer = null;
    if (asking) return later();
    if (draft.chat === null || draft.sending || document.hidden) return;
    asking = true;
    const files = draft.files.map(({ id }) => id).filter(Boolean);
    await ask("read-ahead", { chat: draft.chat, text: draft.text, files }).catch(() => {}); // sending it will say what is wrong
    asking = false;
  }

  function later() {
    if (timer !== null && timedChat === draft.chat) return;
    clearTimeout(timer);
    [timer, timedChat] = [setTimeout(send, 1000), draft.chat];
  }

  return later;
})();

const inChat = ({ chat }) => new URLSearchParams({ chat: chat ?? "" });

// What a file costs, and whether it can be sent, depend on the model.
async function recountFiles() {
  const one = draft;
  for (const file of one.files.filter(({ id }) => id)) {
    const now = await ask(`draft-files/${file.id}/recount?${inChat(one)}`, {}).catch(() => ({})); // sending it will say what is wrong
    const hasChanged = Object.entries(now).some(([name, value]) => file[name] !== value);
    if (hasChanged) Object.assign(file, now), updateDraft(one);
  }
}

function moveDraft(from, to) {
  Object.assign(to, { text: joinTexts(to.text, from.text), files: [...to.files, ...from.files] });
  Object.assign(from, { text: "", files: [] });
  [from, to].forEach(storeDraft);
}

function showDraftOf(chat) {
  if (draft.chat === chat) return;
  if (draft.chat === null) moveDraft(draft, draftOf(chat)); // typed while the page was opening
  draft = draftOf(chat);
  byId("composer-notice").replaceChildren();
  updateDraft(draft);
  recountFiles();
}

const allDrafts = () => [...new Set([draft, ...chatDrafts.values()])];

// The server says which chat it has opened, whether it took a message, and whose draft belongs in that chat now.
function hearOfChat(news) {
  if (!news || news === lastOpened) return;
  lastOpened = news;
  const { chat, sent, carried } = JSON.parse(news);
  if (sent) {
    for (const one of allDrafts().filter((other) => other.sending)) storeDraft(Object.assign(one, { sending: null }));
    byId("composer-notice").replaceChildren();
  } else if (draft.chat === carried) {
    takeBack(draft);
  }
  if (carried !== null && carried !== chat) moveDraft(draftOf(carried), draftOf(chat));
  showDraftOf(chat);
}

function takeBack(one) {
  if (!one.sending) return;
  const { text, files } = one.sending;
  updateDraft(Object.assign(one, { text: joinTexts(text, one.text), files: [...files, ...one.files], sending: null }));
}

// The box is emptied at once, and never by the server's answer, which would erase what is typed meanwhile.
Loadstone._sendDraft = (values) => {
  updateDraft(Object.assign(draft, { sending: { text: draft.text, files: draft.files }, text: "", files: [] }));
  return values;
};
Loadstone._settleDraft = (news) => {
  hearOfChat(news);
  allDrafts().forEach(takeBack);
};

function removeFile(file) {
  for (const one of allDrafts().filter((other) => other.files.includes(file))) {
    updateDraft(Object.assign(one, { files: one.files.filter((other) => other !== file) }));
  }
  if (file.id) ask(`draft-files/${file.id}/remove`, {}).catch(() => {}); // or else it expires
}

async function attach(sources) {
  byId("composer-notice").replaceChildren();
  const where = inChat(draft);
  const queue = [...sources].map((source) => [source, { name: source.name }]);
  draft.files.push(...queue.map(([, file]) => file));
  updateDraft(draft);
  for (const [source, file] of queue) {
    try {
      const { remark, ...described } = await ask(`attachments/${await uploadFiles([source])}?${where}`, {});
      Object.assign(file, described);
      allDrafts().filter((one) => one.files.includes(file)).forEach(updateDraft);
      if (remark) byId("composer-notice").append(make("p", { className: "remark", textContent: remark }));
    } catch (error) {
      removeFile(file);
      byId("composer-notice").append(problem(error.message));
    }
  }
}

onSignal("opened", hearOfChat);
document.addEventListener("loadstone:sent", ({ detail }) => ["chat-outdated", "switch"].includes(detail) && whenAnswered(() => (recountFiles(), readAhead())));
// Without waiting for the server, as the next letters are for the chat that was clicked.
onClick("[data-signal=chat], [data-found]", ({ dataset }) => showDraftOf(dataset.chat ?? dataset.value));
onClick("[data-view]", ({ dataset }) => ask(dataset.view).then(openSheet, explain));
onClick("#attach", () => byId("attach-input").click());
onClick("#send, #stop, #chat-notice button", focusDraft);

onStart(() => {
  draft.text = draftBox().value;
  draftBox().setAttribute("aria-label", "Message");
  draftBox().addEventListener("input", () => (storeDraft(Object.assign(draft, { text: draftBox().value })), readAhead()));
  draftBox().addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData; // an office program puts a picture beside its text
    if (files.length && !types.includes("text/plain")) event.preventDefault(), attach(files);
  });
  byId("attach-input").addEventListener("change", ({ target }) => (attach(target.files), (target.value = "")));
  for (const kind of ["dragover", "dragleave", "drop"]) {
    byId("chat-main").addEventListener(kind, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      byId("composer").classList.toggle("dropping", kind === "dragover");
      if (kind === "drop") attach(event.dataTransfer.files);
    });
  }
});
