"""What is asked of a model, by the browser, the terminal, Python or any protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from loadstone.engine.constraint import checked_gbnf, checked_grammar, json_rule
from loadstone.engine.runtime import FloatArray
from loadstone.engine.sampling import Sampling
from loadstone.errors import LoadstoneError
from loadstone.generation.tools import GENERIC, CallFormat, Toolbox
from loadstone.message import Message
from loadstone.softprompts.mixing import Mix


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """It names no model, and holds `messages` to answer or else a `text` to carry on."""

    messages: Sequence[Message] | None = None
    text: str | Sequence[int] = ""
    soft_prompt: Mix | FloatArray | None = None  # names in the library, or the vectors themselves

    sampling: Mapping[str, Any] = field(default_factory=dict)  # what is missing or None is the model's own
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    echo: bool = False
    speculation: bool = True
    group: str = ""  # the same for the replies of one API request

    tools: Toolbox | None = None  # the client's, which it runs itself
    schema: dict[str, Any] | None = None  # of the answer
    gbnf: str | None = None  # a grammar for it, in the place of a schema
    thinking: bool | None = None
    beginning: str = ""  # the model carries on from this, as if it had written it

    # A prompt that is too long is refused, unless it may be fitted to the context.
    fit: bool = False
    dropped_before: int = 0  # how many old messages the chat's last reply left out

    # For the extensions' hooks.
    is_new: bool = True  # the last message has not been through the input hooks
    typed: str | None = None  # the end of it that is the user's own words. None: all of it
    continues: bool = False  # `beginning` is an earlier reply
    reminder: str = ""  # goes after the last message, once the input hooks have run
    user: str = "You"
    speaker: str = "Assistant"

    @property
    def mix(self) -> Mix:
        return self.soft_prompt if isinstance(self.soft_prompt, tuple) else ()

    def check(self) -> None:
        """Raises on whatever can be refused before a model is loaded for it."""
        Sampling.of({name: value for name, value in self.sampling.items() if value is not None})
        if self.gbnf and (self.tools or self.schema is not None):
            raise LoadstoneError("A `grammar` cannot be combined with tools or a JSON schema. Give one of them.")
        self.grammar(GENERIC)

    def grammar(self, form: CallFormat) -> str:
        """llguidance's, for a model that writes its calls in this form. Empty if the model is left to itself."""
        if self.gbnf:
            return checked_gbnf(self.gbnf)
        tools = self.tools or Toolbox(())
        rules = {} if self.schema is None or tools.forced else {"answer": json_rule(self.schema)}
        choices = [*rules]
        if rules or tools.forced or any(function.is_strict for function in tools.functions):
            for at, function in enumerate(tools.callable):
                choices.append(f'{form.call_head(function.name)} arguments{at} "}}"')
                rules[f"arguments{at}"] = json_rule(function.closed_schema)
        if not choices:
            return ""
        start = f"/[ \\n]{{0,2}}/ ({' | '.join(choices)})"  # SentencePiece models begin with a space
        return checked_grammar("\n".join(f"{name}: {rule}" for name, rule in {"start": start, **rules}.items()))
