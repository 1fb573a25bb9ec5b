"""Translates a prompt template of Ollama's, in Go's text/template, to a chat template in Jinja.

The result is given no tools, so those are described to the model as for any template that knows none.
"""

import json
import re
from collections import ChainMap, deque
from collections.abc import Iterator
from itertools import count

_STRING = r'"(?:\\.|[^"\\])*+"|`[^`]*+`'
_ACTION = re.compile(rf'\{{\{{((?:-\s)?/\*.*?\*/(?:\s-)?|(?:{_STRING}|(?!\}}\}})[^"`])*+)\}}\}}', re.DOTALL)
_WORD = re.compile(rf"{_STRING}|\)[\w.]*|:=|[$\w.-]+|\S", re.DOTALL)
_SPACE = " \t\r\n"
_CONSTANTS = {"true": "true", "false": "false", "nil": "none"}
_COMPARISONS = {"ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_CURE = "Set chat_template to a Jinja one."

# Ollama joins neighbouring messages of one role.
_OPENING = """
{%- set v = namespace(systems=[], turns=[], System="", Prompt="", Response="") %}
{%- for message in messages %}
    {%- set v.text = message.content %}
    {%- if message.role == "system" %}{% set v.systems = v.systems + [v.text] %}{% endif %}
    {%- if v.turns and v.turns[-1].Role == message.role %}
        {%- set v.text = v.turns[-1].Content + "\\n\\n" + v.text %}{% set v.turns = v.turns[:-1] %}
    {%- endif %}
    {%- set v.turns = v.turns + [{"Role": message.role, "Content": v.text, "Thinking": message.thinking or ""}] %}
{%- endfor %}
{%- set think = {"Think": enable_thinking is true, "IsThinkSet": enable_thinking is defined} %}"""
_WHOLE_CHAT = """{{- whole(dict(think, System=v.systems | join("\\n\\n"), Messages=v.turns, Response="")) }}"""
# An older template is for one exchange. The last is written only as far as its reply.
_EACH_EXCHANGE = """
{%- for turn in v.turns %}
    {%- if (turn.Role == "system" and (v.Prompt or v.Response)) or (turn.Role == "user" and v.Response) %}
        {{- whole(dict(think, System=v.System, Prompt=v.Prompt, Response=v.Response)) }}
        {%- set v.System = "" %}{% set v.Prompt = "" %}{% set v.Response = "" %}
    {%- endif %}
    {%- if turn.Role == "system" %}{% set v.System = turn.Content %}
    {%- elif turn.Role == "user" %}{% set v.Prompt = turn.Content %}
    {%- elif turn.Role == "assistant" %}{% set v.Response = turn.Content %}{% endif %}
{%- endfor %}
{{- last(dict(think, System=v.System, Prompt=v.Prompt, Response=v.Response)) }}"""


def to_jinja(source: str) -> str:
    """What cannot be translated raises when it is rendered, as most models never need this template."""
    try:
        pieces = [*_pieces(source)]
        names = {name for piece in pieces if isinstance(piece, list) for word in piece for name in _fields(word)}
        if "Messages" in names:
            return _OPENING + _Macro(pieces).named("whole") + _WHOLE_CHAT
        if "Response" not in names:
            pieces.append([".Response"])
        return _OPENING + _Macro(pieces).named("whole") + _Macro(pieces, "Response").named("last") + _EACH_EXCHANGE
    except (ValueError, LookupError, RecursionError):
        return f"{{{{ {_refusal('cannot be read')} }}}}"


def _pieces(source: str) -> Iterator[str | list[str]]:
    """Each text, and the words of each action."""
    at, trims = 0, False
    while True:
        start = source.find("{{", at)
        text = source[at:] if start < 0 else source[at:start]
        text = text.lstrip(_SPACE) if trims else text
        if start < 0:
            yield text
            return
        if not (action := _ACTION.match(source, start)):
            raise ValueError("an action is not closed")
        inside, at = action[1], action.end()
        if re.match(r"-\s", inside):
            text, inside = text.rstrip(_SPACE), inside[1:]
        trims = inside.endswith("-") and inside[-2:-1].isspace()
        inside = inside[: -1 if trims else None].strip()
        yield text
        if not inside.startswith("/*"):
            yield _WORD.findall(inside)


class _Macro:
    """With `last_field`, nothing is written after the action that first names it."""

    def __init__(self, pieces: list[str | list[str]], last_field: str = "") -> None:
        self._pieces, self._last_field, self._numbers = pieces, last_field, count()
        # Jinja's variables end with a loop's turn, so Go's are kept in one namespace, each under a number.
        self._scope = ChainMap({".": "root", "$": "root"})
        self._open: list[str] = []  # the keywords that still need an end

    def named(self, name: str) -> str:
        parts, writes = [], True
        for piece in self._pieces:
            part = f"{{{{ {_literal(piece)} }}}}" if isinstance(piece, str) else self._action(deque(piece))
            if piece and (writes or not part.startswith("{{")):
                parts.append(part)
            if isinstance(piece, list) and any(self._last_field in _fields(word) for word in piece):
                writes = False
        if self._open:
            raise ValueError("an end is missing")
        return f"{{%- macro {name}(root) %}}{''.join(parts)}{{% endmacro %}}"

    def _action(self, words: deque[str]) -> str:
        keyword = words[0]
        if keyword not in ("if", "with", "range", "else", "end", "break", "continue"):
            return self._statement(words)
        words.popleft()
        if keyword in ("break", "continue"):
            return f"{{% {keyword} %}}"
        if keyword == "end":
            self._scope = self._scope.parents
            return "{% endfor %}" if self._open.pop() == "range" else "{% endif %}"
        if keyword == "else":
            self._scope.maps[0].pop(".", None)
            if words and (words.popleft() != "if" or self._open[-1] == "range"):
                raise ValueError("only `else if` is known")
            return f"{{% elif {self._pipeline(words)} %}}" if words else "{% else %}"
        return self._block(keyword, words)

    def _block(self, keyword: str, words: deque[str]) -> str:
        declared, _ = self._targets(words)
        value, dot = self._pipeline(words), self._new_name()
        self._open.append(keyword)
        self._scope = self._scope.new_child({} if keyword == "if" else {".": dot})
        self._scope.update(dict.fromkeys(declared[-1:], dot))
        if keyword != "range":
            return f"{{% set {dot} = {value} %}}{{% if {dot} %}}"
        self._scope.update(dict.fromkeys(declared[:-1], index := self._new_name()))
        return f"{{% for item in {value} or [] %}}{{% set {dot} = item %}}{{% set {index} = loop.index0 %}}"

    def _statement(self, words: deque[str]) -> str:
        targets, declares = self._targets(words)
        value = self._pipeline(words)
        if not targets:
            return f"{{{{ {value} }}}}"
        if declares:
            self._scope[targets[0]] = self._new_name()
        return f"{{% set {self._scope[targets[0]]} = {value} %}}"

    def _targets(self, words: deque[str]) -> tuple[list[str], bool]:
        """Takes the variables before := or =, and says whether they are new."""
        at = next((at for at, word in enumerate(words) if word in (":=", "=")), -1)
        *targets, operator = [words.popleft() for _ in range(at + 1)] or [""]
        return [word for word in targets if word != ","], operator == ":="

    def _pipeline(self, words: deque[str]) -> str:
        value = self._command(words, [])
        while words and words[0] == "|":
            words.popleft()
            value = self._command(words, [value])
        return value

    def _command(self, words: deque[str], piped: list[str]) -> str:
        function = words.popleft() if words[0].isidentifier() and words[0] not in _CONSTANTS else None
        arguments = []
        while words and words[0][0] not in "|)":
            arguments.append(self._operand(words))
        if function:
            return _call(function, arguments + piped)
        return arguments[0] if len(arguments + piped) == 1 else _refusal("calls a method")

    def _operand(self, words: deque[str]) -> str:
        word = words.popleft()
        if word[0] in '"`':
            return _literal(json.loads(word) if word[0] == '"' else word[1:-1])
        if re.fullmatch(r"-?[0-9]+", word):
            return str(int(word))
        if word.isidentifier():
            return _CONSTANTS.get(word) or _call(word, [])
        if word == "(":
            value, word = f"({self._pipeline(words)})", words.popleft()
        else:
            value = self._scope[word.partition(".")[0] or "."]
        return value + "".join(f"[{_literal(name)}]" for name in _fields(word))

    def _new_name(self) -> str:
        return f"v.n{next(self._numbers)}"


def _call(function: str, arguments: list[str]) -> str:
    match function, arguments:
        case "eq", [first, *others] if others:
            return f"({first} in [{', '.join(others)}])"
        case _, [first, second] if function in _COMPARISONS:
            return f"({first} {_COMPARISONS[function]} {second})"
        case "and" | "or", [_, *_]:
            return f"({f' {function} '.join(arguments)})"
        case "not", [only]:
            return f"(not {only})"
        case "len", [only]:
            return f"({only} | length)"
        case "slice", [whole, start, *end] if len(end) < 2:
            return f"{whole}[{start}:{''.join(end)}]"
        case "index", [whole, *keys]:
            return whole + "".join(f"[{key}]" for key in keys)
        case "currentDate", _:
            return 'strftime_now("%Y-%m-%d")'
    return _refusal(f"calls {function}, which is not known here")


def _fields(word: str) -> list[str]:
    return [name for name in word.split(".")[1:] if name] if word[0] in ".$)" else []


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _refusal(why: str) -> str:
    text = f"Its template from Ollama {why}. {_CURE}"
    return f"raise_exception({_literal(text)})"
