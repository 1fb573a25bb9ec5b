"""Renders chat templates as transformers does, in Jinja's sandbox, in a process of their own.

The sandbox stops a template from reaching Python. Only a process can stop it from taking time and memory.
"""

import json
import re
import threading
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import SandboxedEnvironment

from loadstone.engine.tokenizers.base import LITERAL_MARK
from loadstone.errors import LoadstoneError, WorkerError
from loadstone.process.child import Parent, limit_memory
from loadstone.process.parent import Child
from loadstone.settings import Limits, limit_hint
from loadstone.units import MIB, format_bytes

_NOT_ASCII = re.compile(f"[^\0-\x7e{LITERAL_MARK}]+")


class TemplateError(LoadstoneError):
    code = "chat_template"


class TemplateRefusalError(TemplateError):
    """The template failed on these messages, and may accept them in another shape."""


class TemplateSandbox:
    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._child: Child | None = None
        self._lock = threading.Lock()  # one render at a time

    def render(self, template: str, variables: Mapping[str, Any]) -> str:
        with self._lock:
            try:
                return self._render(template, variables)
            except WorkerError:  # it may have been killed while idle
                return self._render(template, variables)

    def close(self) -> None:
        child, self._child = self._child, None
        if child:
            child.close()

    def _render(self, template: str, variables: Mapping[str, Any]) -> str:
        try:
            if self._child is None:
                self._child = Child(partial(_serve, self._limits.template_bytes), "template")
                self._child.wait()  # its start does not count against the limit
            self._child.send((template, variables))
            return str(self._child.wait(timeout=self._limits.template_seconds))
        except WorkerError:
            self.close()
            raise
        except TimeoutError:
            self.close()
            raise TemplateError(
                f"The model's chat template ran for more than {self._limits.template_seconds} s. "
                + limit_hint("template_seconds")
            ) from None


def _serve(most_bytes: int, parent: Parent) -> None:
    limit_memory(256 * MIB + 32 * most_bytes)
    compiled = lru_cache(maxsize=8)(_environment().from_string)
    parent.send("ready")
    while True:
        template, variables = parent.receive()
        parent.send(_text_or_error(compiled, template, variables, most_bytes))


def _text_or_error(
    compiled: Callable[[str], jinja2.Template], template: str, variables: Mapping[str, Any], most_bytes: int
) -> str | TemplateError:
    try:
        parts, size = [], 0
        for part in compiled(template).generate(variables):
            size += len(part.encode(errors="surrogatepass"))
            if size > most_bytes:
                raise MemoryError
            parts.append(part)
        return "".join(parts)
    except MemoryError:
        return TemplateError(
            f"The model's chat template made more than {format_bytes(most_bytes)} of text. "
            + limit_hint("template_bytes")
        )
    except jinja2.TemplateSyntaxError as error:
        return TemplateError(
            f"The model's chat template has an error in line {error.lineno}: {error.message}. "
            "Correct it, or take the tokenizer from another folder."
        )
    except Exception as error:  # a template is a program, and can fail in any way
        said = str(error)[:500].encode(errors="ignore").decode()
        return TemplateRefusalError(f"The model's chat template refused these messages: {said}")


class _GenerationTag(Extension):
    """`{% generation %}` marks replies for training. Here it only has to let its body through."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own attribute)

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    # Jinja's own filter escapes HTML, which the models were not trained on.
    text = json.dumps(value, ensure_ascii=False, indent=indent, default=list, **options)  # `map` gives a generator
    return _NOT_ASCII.sub(lambda letters: json.dumps(letters[0])[1:-1], text) if ensure_ascii else text


def _environment() -> jinja2.Environment:
    # Some templates append to lists of their own. All that they can change is a copy, made for one rendering.
    environment = SandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols])
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    return environment
