// The Soft prompts tab.
onClick("[data-rename-soft-prompt]", ({ dataset: { renameSoftPrompt: name } }) =>
  askForText("Name the soft prompt", name, (text) => send("library-rename", JSON.stringify([name, text]))),
);
