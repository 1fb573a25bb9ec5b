// Editing a message. The edit is kept until the server has taken it, through redraws, other chats and reloads.
// A message and its copies after an earlier edit count as one, so that saving one edit leaves another open.
const editName = (article) => `edit/${article.dataset.chat}/${article.dataset.origin}`;
const openEditorOf = (article) => article.querySelector(".editor textarea");

function fitEditor(box) {
  box.style.height = `${box.scrollHeight + 2}px`;
}

function addEditor(article) {
  const name = editName(article);
  const kept = keptDraft(name) ?? { text: article.dataset.text, removed: [] };
  const editor = fromTemplate("editor").firstElementChild;
  const box = editor.querySelector("textarea");
  box.value = kept.text;
  box.oninput = () => {
    kept.text = box.value;
    keepDraft(name, kept);
    fitEditor(box);
  };
  article.querySelectorAll(":scope > .files .file").forEach((file, place) => {
    if (kept.removed.includes(place)) return;
    const [title, cost] = ["strong", "span"].map((tag) => file.querySelector(tag)?.textContent ?? "");
    const view = file.dataset.sheet && messagePath(article, file.dataset.sheet);
    const chip = fileChip({ name: title, cost, picture: file.dataset.picture, view }, () => {
      kept.removed.push(place);
      keepDraft(name, kept);
      chip.remove();
      box.focus();
    });
    editor.querySelector(".files").append(chip);
  });
  keepDraft(name, kept);
  article.append(editor);
}

// For a message that has just been drawn.
function resumeEdit(article) {
  if (article.dataset.origin && keptDraft(editName(article))) addEditor(article);
}

function edit(article) {
  if (!openEditorOf(article)) addEditor(article);
  following = false;
  const box = openEditorOf(article);
  fitEditor(box);
  box.focus({ preventScroll: true });
  box.parentElement.scrollIntoView({ block: "nearest" });
}

function closeEditor(name) {
  keepDraft(name, null);
  for (const editor of byId("history").querySelectorAll(".editor")) {
    if (editName(editor.closest("article")) === name) editor.remove();
  }
}

function finishEditing(button) {
  const [article, action] = [button.closest("article"), button.dataset.finish];
  const { text, removed } = keptDraft(editName(article));
  const isUnchanged = text === article.dataset.text && !removed.length;
  if (action === "cancel" || (action === "edit" && isUnchanged)) closeEditor(editName(article));
  else actOn(article.dataset.id, action, { text, editor: editName(article), ...(removed.length && { removed }) });
  focusDraft();
}

onSignal("edit-taken", (news) => closeEditor(JSON.parse(news).editor));
onClick("[data-edit]", (button) => edit(button.closest("article")));
onClick("[data-finish]", finishEditing);
