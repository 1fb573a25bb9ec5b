"""How to point each kind of client at the API."""

import json
import shlex
from dataclasses import dataclass
from functools import partial

_quoted = partial(json.dumps, ensure_ascii=False)  # as Python and TOML read it too
_HELLO = [{"role": "user", "content": "Hello"}]
_LONG_CONTEXT = "It needs a model that calls tools, and a context of 32,768 tokens or more."


@dataclass(frozen=True)
class Snippet:
    blocks: dict[str, str]  # the code, by where it goes
    remark: str = ""


def snippets(address: str, model: str, key: str, *, on_windows: bool) -> dict[str, Snippet]:
    """By client. `address` has no /v1."""
    shell, base = "PowerShell" if on_windows else "Terminal", f"{address}/v1"
    word = _for_powershell if on_windows else shlex.quote

    def command(program: str, variables: dict[str, str]) -> str:
        form = "$env:{} = {}\n" if on_windows else "export {}={}\n"
        return "".join(form.format(name, word(value)) for name, value in variables.items()) + program

    call = f"\n    model={_quoted(model)},\n    messages={_quoted(_HELLO)},\n"
    openai = (
        f"from openai import OpenAI\n\nclient = OpenAI(base_url={_quoted(base)}, api_key={_quoted(key)})\n"
        f"reply = client.chat.completions.create({call})\nprint(reply.choices[0].message.content)"
    )
    anthropic = (
        f"from anthropic import Anthropic\n\nclient = Anthropic(base_url={_quoted(address)}, api_key={_quoted(key)})\n"
        f"reply = client.messages.create({call}    max_tokens=1024,\n)\nprint(reply.content[-1].text)"
    )
    bearer = f"Bearer {key}"
    headers = _quoted({"Authorization": bearer})
    ollama = (
        f"from ollama import Client\n\nclient = Client({_quoted(address)}, headers={headers})\n"
        f"reply = client.chat({call})\nprint(reply.message.content)"
    )
    body = word(_quoted({"model": model, "messages": _HELLO}))
    parts = [word(f"{base}/chat/completions"), f"-H {word(f'Authorization: {bearer}')}"]
    parts.append("-H 'Content-Type: application/json'")
    if on_windows:  # PowerShell takes the quotes out of a program's arguments
        curl = f"{body} |\n  curl.exe " + " `\n  ".join([*parts, "-d '@-'"])
    else:
        curl = "curl " + " \\\n  ".join([*parts, f"-d {body}"])
    models = ("MODEL", "DEFAULT_OPUS_MODEL", "DEFAULT_SONNET_MODEL", "DEFAULT_HAIKU_MODEL")
    claude = {"BASE_URL": address, "AUTH_TOKEN": key, **dict.fromkeys(models, model)}
    codex = (
        f'model = {_quoted(model)}\nmodel_provider = "loadstone"\n\n[model_providers.loadstone]\nname = "Loadstone"\n'
        f'base_url = {_quoted(base)}\nenv_key = "LOADSTONE_API_KEY"\nwire_api = "responses"'
    )
    return {
        "OpenAI": Snippet({"Python": openai}),
        "Anthropic": Snippet({"Python": anthropic}),
        "Ollama": Snippet({"Python": ollama}, f"In an app that asks for Ollama's address, give {address}."),
        "curl": Snippet({shell: curl}),
        "Claude Code": Snippet(
            {shell: command("claude", {f"ANTHROPIC_{name}": value for name, value in claude.items()})}, _LONG_CONTEXT
        ),
        "Codex": Snippet(
            {"~/.codex/config.toml": codex, shell: command("codex", {"LOADSTONE_API_KEY": key})}, _LONG_CONTEXT
        ),
        "Other apps": Snippet(
            {"Base URL": base, "API key": key, "Model": model}, "Choose OpenAI-compatible as the app's provider."
        ),
    }


def _for_powershell(text: str) -> str:
    """It takes curly quotes for straight ones, and either kind is doubled."""
    return "'" + "".join(letter * 2 if letter in "'\u2018\u2019\u201a\u201b" else letter for letter in text) + "'"
