// What an extension's page.js may use. docs/extensions.md describes it.
const replyButtons = [];

function extensionButton({ label, icon, onClick: handler }, text) {
  const button = make("button", { type: "button", className: "icon-button", ariaLabel: label, title: label });
  button.innerHTML = '<svg class="icon" viewBox="0 0 24 24" aria-hidden="true"><path/></svg>';
  button.querySelector("path").setAttribute("d", icon);
  button.onclick = async () => {
    byId("composer-notice").replaceChildren();
    try {
      await handler(button, text());
    } catch (error) {
      Loadstone.showProblem(error.message);
    }
  };
  return button;
}

function addReplyButtons(article, wanted = replyButtons) {
  if (!article.matches("article.assistant")) return;
  const buttons = wanted.map((one) => extensionButton(one, () => article.dataset.answer ?? article.dataset.text));
  article.querySelector("[data-menu]").before(...buttons);
}

Object.assign(Loadstone, {
  addComposerButton: (look) => byId("composer-buttons").appendChild(extensionButton(look, () => draftBox().value)),
  addReplyButton(look) {
    replyButtons.push(look);
    for (const article of byId("history").children) addReplyButtons(article, [look]);
  },
  getDraft: () => draftBox().value,
  setDraft: (text) => (setDraft(text), draftBox().focus()),
  showProblem: (text) => byId("composer-notice").replaceChildren(problem(text)),
  _addExtension(name, css, js) {
    document.head.append(make("style", { textContent: css }));
    onStart(() => {
      try {
        new Function(js)();
      } catch (error) {
        Loadstone.showProblem(`The extension ${name} failed in its script for the page. ${error}`);
      }
    });
  },
});
