"""What is asked of a model, by the browser, the terminal, Python or any protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from loadstone.engine.sampling import Sampling
from loadstone.engine.soft_input import SoftInput
from loadstone.errors import LoadstoneError
from loadstone.generation.dialects.switches import check_effort
from loadstone.generation.infill import Infill
from loadstone.generation.tools import Toolbox
from loadstone.message import Message
from loadstone.softprompts.mixing import Mix


@dataclass(frozen=True, kw_only=True)
class GenerationRequest:
    """It names no model, and holds `messages` to answer or else a `text` to carry on."""

    messages: Sequence[Message] | None = None
    text: str | Sequence[int] = ""
    infill: Infill | None = None  # what comes after the `text` and the reply
    soft_prompt: Mix | SoftInput | None = None  # names in the library, or the vectors themselves

    sampling: Mapping[str, Any] = field(default_factory=dict)  # what is missing or None is the model's own
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    echo: bool = False
    speculation: bool = True
    group: str = ""  # the same for the replies of one API request
    may_be_stored: bool = True  # False if a client has asked that nothing of it be kept
    cache_folder: Path | None = None  # where what the model reads may be kept on disk

    tools: Toolbox | None = None  # the client's, which it runs itself
    schema: dict[str, Any] | None = None  # of the answer
    gbnf: str | None = None  # a grammar for it, in the place of a schema
    thinking: bool | None = None
    reasoning_effort: str | None = None
    thinking_budget: int | None = None  # the most tokens of reasoning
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
        """Raises on values that no model could take."""
        Sampling.of({name: value for name, value in self.sampling.items() if value is not None})
        if self.gbnf and (self.tools or self.schema is not None):
            raise LoadstoneError("A `grammar` cannot be combined with tools or a JSON schema. Give one of them.")
        if self.sampling.get("ban_eos_token") and (self.tools or self.gbnf or self.schema is not None):
            raise LoadstoneError(
                "`ban_eos_token` and `ignore_eos` cannot be combined with tools, a grammar or a JSON schema, as those "
                "must be able to end. Give one of them."
            )
        if self.infill and (self.echo or not isinstance(self.text, str)):
            raise LoadstoneError("A `suffix` needs a prompt of text, and goes with no `echo`. Leave one of them out.")
        check_effort(self.reasoning_effort)
        if self.thinking_budget is not None and self.thinking_budget < 0:
            raise LoadstoneError("The thinking budget must be 0 or more. Leave it out for no limit.")
