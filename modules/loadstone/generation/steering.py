"""What the engine is told so that a reply keeps to its schema, its tools and its thinking budget."""

from collections.abc import Mapping

from loadstone.engine.constraint import gbnf_rule, json_rule
from loadstone.engine.request import Grammar, Thinking, ThinkingBlock
from loadstone.generation.beginnings import Place
from loadstone.generation.dialects.dialect import Dialect
from loadstone.generation.grammars import SPACE, Rules, spellings, triggers
from loadstone.generation.request import GenerationRequest


def check_request(request: GenerationRequest) -> None:
    """Raises on whatever can be refused before a model is loaded for it."""
    request.check()
    grammar_for(request, Dialect(), {}, "answer")


def grammar_for(
    request: GenerationRequest, dialect: Dialect, controls: Mapping[str, int], place: Place
) -> Grammar | None:
    """None if the model is left to itself. Raises on a schema that cannot be enforced."""
    tools, form, rules = request.tools, dialect.calls, Rules(controls)
    functions, is_forced = tools.callable if tools else [], bool(tools and tools.forced)
    if not (is_forced or request.gbnf or request.schema is not None):
        if not any(function.is_strict for function in functions):
            return None
        calls = [rules.call(form, spellings(form.heads), function) for function in functions]
        anywhere, at_start = triggers(dialect, functions)
        return Grammar(rules.grammar(calls), triggers=anywhere, first_triggers=at_start)

    def source(answer_opening: str, head: str, reasoning_opening: str = "") -> str:
        rules = Rules(controls)
        if request.gbnf:
            opening = rules.opened(answer_opening) if answer_opening else ""
            return rules.grammar([f"{opening} {rules.rule(gbnf_rule(request.gbnf))}"], "grammar")
        starts = [rules.opened("", rules.call(form, spellings([head]), function)) for function in functions]
        if request.schema is not None and not is_forced:
            starts.append(rules.opened(answer_opening, rules.rule(json_rule(request.schema))))
        return rules.grammar(
            [*starts, *([rules.opened(reasoning_opening.strip(), SPACE)] if reasoning_opening else [])]
        )

    may_think = place == "start" and request.thinking is not False and request.thinking_budget != 0 and not request.gbnf
    opening = dialect.reasoning_opening if may_think else ""
    later = ""
    if opening or place == "reasoning":
        later = source(dialect.answer_after_reasoning, form.head_after_reasoning or form.head)
    if place == "reasoning":
        return Grammar(later, after_reasoning=later)
    return Grammar(
        source("" if place == "answer" else dialect.answer_opening, form.head, opening), after_reasoning=later
    )


def thinking_for(request: GenerationRequest, dialect: Dialect, place: Place, opening: str) -> Thinking:
    """`opening` is that of the reasoning which the prompt has left open."""
    # With nothing else that it might write, the model is also started on its answer.
    is_free = not (request.tools or request.gbnf or request.schema is not None)
    own = dialect.reasoning_opening.strip()
    ending = dialect.reasoning_closing + (dialect.answer_after_reasoning if is_free else "")
    blocks = {
        one: ThinkingBlock(one, closing, ending if one == own else closing) for one, closing in dialect.blocks.items()
    }
    return Thinking(
        blocks=tuple(blocks.values()) if place in ("start", "reasoned") else (),
        later_blocks=tuple(ThinkingBlock(one, dialect.reasoning_closing, ending) for one in dialect.reopenings),
        opened=blocks[opening] if place == "reasoning" else None,
        budget=request.thinking_budget,
    )
