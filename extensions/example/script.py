"""A tour of what an extension can do. Copy this folder under another name, and keep the parts that you need.

Run it with `python server.py --extensions example`. docs/extensions.md walks through it.
"""

import random
from datetime import date
from typing import Any

from loadstone.extension import Extension, Forbidden, HttpRequest, Logits, ModelFiles, Refusal, Reply, Step

# These are the defaults. In settings.json, {"example-banned_word": "perhaps"} changes one.
extension = Extension("Example", settings={"banned_word": "delve", "signature": ""})
seen = {"replies": 0, "words": 0}


@extension.input
def fill_in_the_date(text: str, reply: Reply) -> str:
    # The model reads what this returns. The chat still shows what was typed.
    return text.replace("{today}", f"{date.today():%A, %d %B %Y}")


@extension.logits
def ban_a_word(logits: Logits, step: Step) -> Logits:
    # This runs in the model's process, for every token. It sees the settings as they were at start.
    word = extension.settings["banned_word"]
    for spelling in (word, f" {word}", word.capitalize(), f" {word.capitalize()}") if word else ():
        *start, last = step.encode(spelling)
        if list(step.written[len(step.written) - len(start) :]) == start:  # only the token that would complete it
            logits[last] = -float("inf")
    return logits


@extension.output
def count_and_sign(text: str, reply: Reply) -> str:
    # Once, when the reply has ended. In later turns the model reads its own words, without the signature.
    seen["replies"] += 1
    seen["words"] += len(text.split())
    signature = extension.settings["signature"]
    return f"{text}\n\n{signature}" if signature and reply.is_chat else text


@extension.tool
def roll_dice(count: int = 1, sides: int = 6) -> list[int]:
    """Roll some dice, and return the number on each."""
    # The model is shown the name, the docstring and the types. A refusal goes back to it, and it can try again.
    if not (1 <= count <= 100 and sides >= 2):
        raise Refusal("Roll from 1 to 100 dice, of 2 sides or more.")
    return [random.randint(1, sides) for _ in range(count)]


@extension.route("GET", "counts")
def counts(request: HttpRequest) -> dict[str, int]:
    # At /extensions/example/counts, behind the same password as the rest. Any user can call a route, so it checks.
    if not request.user.is_admin:
        raise Forbidden("The counts are of everyone's replies, so only an administrator sees them.")
    return seen


@extension.panel
def panel() -> None:
    import gradio as gr  # here, because other processes import this script too, and have no use for it

    # Only administrators get a panel. A value that is a function is kept up to date.
    box = gr.Textbox(lambda: extension.settings["signature"], label="Sign each reply with")
    gr.on([box.submit, box.blur], lambda text: extension.remember(signature=text), box, queue=False)


@extension.loader("eager", "PyTorch with transformers' plainest attention, from the example extension.")
def load_with_eager_attention(files: ModelFiles) -> Any:
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(files.folder, dtype=files.dtype, attn_implementation="eager")
    return model.to(files.device)
