// The buttons on a message, its details, and its tokens' probabilities.
const REPLYING = ["regenerate", "carry_on", "resend", "take_token"];
const messagePath = (article, rest) => `messages/${article.dataset.id}/${rest}`;

function actOn(id, name, more) {
  if (REPLYING.includes(name)) following = true;
  if ([...REPLYING, "choose", "branch", "greet"].includes(name)) setTimeout(focusDraft); // once its tab shows
  act({ do: name, id, ...more });
}

const bytesOf = (piece) => Uint8Array.from(piece, (letter) => letter.charCodeAt(0));
const percent = (chance) => (chance < 0.001 ? "<0.1%" : `${(100 * chance).toFixed(1)}%`);
const tokensOf = new WeakMap();

async function showTokens(article) {
  const { beginning, tokens } = await ask(messagePath(article, "tokens"));
  const [view, decoder] = [fromTemplate("token-view"), new TextDecoder()];
  const text = view.querySelector(".tokens");
  text.append(beginning);
  tokens.forEach((token, place) => {
    const [piece, chance] = token[0];
    const span = make("span", { textContent: decoder.decode(bytesOf(piece), { stream: true }), title: percent(chance) });
    span.classList.toggle("break", piece.startsWith("\n"));
    Object.assign(span, { role: "button", tabIndex: place ? -1 : 0 }).style.setProperty("--chance", chance);
    tokensOf.set(text.appendChild(span), [place, token]);
  });
  text.onkeydown = (event) => {
    const next = { ArrowRight: event.target.nextElementSibling, ArrowLeft: event.target.previousElementSibling }[event.key];
    if (event.key === "Enter") event.preventDefault(), showAlternatives(event.target);
    next?.focus();
  };
  following = false;
  article.querySelector(".token-view")?.remove();
  article.querySelector(".body").after(view);
}

function showAlternatives(span) {
  const [place, token] = tokensOf.get(span);
  const [article, own] = [span.closest("article"), token[0][0]];
  const list = make("div", { className: "alternatives" });
  const listed = token.slice(1).some(([piece]) => piece === own) ? [] : [0];
  for (const choice of [...[...token.keys()].slice(1), ...listed]) {
    const [piece, chance, isControl] = token[choice];
    const shown = new TextDecoder().decode(bytesOf(piece)).replaceAll(" ", "␣").replaceAll("\n", "⏎");
    const button = make("button", { role: "menuitem", className: piece === own ? "taken" : "" });
    button.disabled = isControl || Boolean(article.closest(".sides"));
    button.append(make("bdi", { textContent: shown }), make("span", { textContent: percent(chance) }));
    button.style.setProperty("--chance", chance);
    button.onclick = () => actOn(article.dataset.id, "take_token", { place, choice });
    list.append(button);
  }
  if (!article.closest(".sides")) list.append(make("p", { className: "quiet", textContent: "Choose one to write on from it." }));
  openMenu(span, list);
}

const explain = (error) => openSheet(problem(error.message));

onClick("[data-act]", (button) => actOn(ownerOf(button).dataset.id, button.dataset.act));
onClick("[data-sheet]", (button) => ask(messagePath(ownerOf(button), button.dataset.sheet)).then(openSheet, explain));
onClick("[data-tokens=show]", (button) => showTokens(ownerOf(button)).catch(explain));
onClick("[data-tokens=hide]", (button) => {
  button.closest("article").querySelector("[data-menu]").focus({ preventScroll: true });
  button.closest(".token-view").remove();
});
onClick(".tokens > [role=button]", showAlternatives);
