"""A chat prompt for a client that brings tools, or wants JSON."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from loadstone.engine.constraint import checked_gbnf, checked_grammar, json_rule
from loadstone.engine.request import Grammar, Request
from loadstone.engine.tokenizers.base import REASONING_BLOCKS
from loadstone.errors import LoadstoneError
from loadstone.generation.parser import ReplyReader
from loadstone.generation.prompts import Prompt, Prompter
from loadstone.generation.sandbox import TemplateRefusalError
from loadstone.generation.templates import ToolTurn, Turn
from loadstone.generation.tool_formats import GENERIC, CallFormat, Toolbox, in_generic_format, own_format
from loadstone.models.model import Model

_MADE_UP_RESULTS = tuple(f"{GENERIC.closing.strip()}{gap}<tool_response>" for gap in ("", "\n", "\n\n"))


@dataclass(frozen=True)
class Structure:
    tools: Toolbox | None = None
    schema: dict[str, Any] | None = None  # of the answer
    gbnf: str | None = None  # a grammar for it, in the place of a schema

    def check(self) -> str:
        """Raises on what cannot be enforced, before a model is loaded for it. Returns the generic format's grammar."""
        if self.gbnf and (self.tools or self.schema is not None):
            raise LoadstoneError("A `grammar` cannot be combined with tools or a JSON schema. Give one of them.")
        if tools := self.tools:
            names = [function.name for function in tools.functions]
            if len({*names}) < len(names):
                raise LoadstoneError("Two of the tools have the same name. Give each its own.")
            if unknown := [name for name in tools.forced if name not in names]:
                raise LoadstoneError(f"tool_choice names {unknown[0]}, which is not among the tools.")
        return self.grammar(GENERIC)

    def grammar(self, form: CallFormat) -> str:
        """Empty if the model is left to itself."""
        if self.gbnf:
            return checked_gbnf(self.gbnf)
        functions, forced = (self.tools.functions, self.tools.forced) if self.tools else ((), ())
        rules = {} if self.schema is None or forced else {"answer": json_rule(self.schema)}
        choices = [*rules]
        if rules or forced or any(function.is_strict for function in functions):
            for at, function in enumerate(one for one in functions if one.name in forced or not forced):
                head = f'{{"name": {json.dumps(function.name)}, "{form.arguments_key}": '
                choices.append(f'{json.dumps(head)} arguments{at} "}}"')
                rules[f"arguments{at}"] = json_rule(function.closed_schema)
        # SentencePiece models begin with a space.
        rules = {"start": f"/[ \\n]{{0,2}}/ ({' | '.join(choices)})"} | rules
        return checked_grammar("\n".join(f"{name}: {rule}" for name, rule in rules.items())) if choices else ""


@dataclass(frozen=True)
class Structured:
    prompt: Prompt
    form: CallFormat | None
    tools: Toolbox | None

    def reader(self) -> ReplyReader:
        names = [function.name for function in self.tools.functions] if self.tools else []
        return ReplyReader(self.prompt.opening, self.form, names, forced=bool(self.tools and self.tools.forced))


def structured_prompt(
    prompter: Prompter, model: Model, turns: Sequence[Turn], base: Request, beginning: str, thinking: bool | None,
    structure: Structure,
) -> Structured:  # fmt: skip
    tools, prompt, form = structure.tools, None, GENERIC
    functions = tools.functions if tools else ()
    if (tools or any(isinstance(turn, ToolTurn) for turn in turns)) and (
        own := own_format(prompter.sandbox, model.tokenizer)
    ).is_native:
        with suppress(TemplateRefusalError):
            described = [function.described for function in functions]
            prompt, form = prompter.chat_prompt(model, turns, base, beginning, thinking, described), own
    prompt = prompt or prompter.chat_prompt(model, in_generic_format(turns, functions), base, beginning, thinking)
    source, thought_end = structure.grammar(form), REASONING_BLOCKS.get(prompt.opening.strip(), "")
    grammar, is_local = Grammar(source, thought_end) if source else None, model.load_plan.runtime != "remote"
    if tools is None:
        return Structured(replace(prompt, request=replace(prompt.request, grammar=grammar)), None, None)
    if tools.forced:
        prompt = prompter.extended(model, prompt, form.opening) if is_local and not thought_end else prompt
    elif structure.schema is not None:  # the reply is the answer, or else a call with nothing around it
        form = replace(form, opening="", closing="")
    elif source:  # strict tools, which the model may or may not call
        grammar = Grammar(source, form.marker, is_optional=True) if form.marker and is_local else None
    controls = model.tokenizer.control_tokens
    shown = frozenset(token for text, token in controls.items() if text and text in form.opening + form.closing)
    # Past its last call, a model that has only been told of the format goes on to make up the result.
    stops: tuple[str, ...] = () if form.is_native else _MADE_UP_RESULTS
    stops += (form.closing.strip(),) if not tools.parallel and form.closing.strip().startswith("<") else ()
    request = replace(prompt.request, grammar=grammar, shown_tokens=shown, stop=prompt.request.stop + stops)
    return Structured(replace(prompt, request=request), form, tools)
