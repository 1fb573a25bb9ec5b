"""Turns a request into another server's terms. They ignore what they do not know, so that is refused here."""

import hashlib
from dataclasses import asdict
from typing import Any

from loadstone.engine.request import Request
from loadstone.engine.sampling import LLAMA_CPP_NAMES, PARAMETERS, SWITCHED_BY, Sampling
from loadstone.errors import LoadstoneError
from loadstone.models.catalog.entry import Served

_EVERYWHERE = ("temperature", "top_p", "presence_penalty", "frequency_penalty", "seed")
_BAN = {"ban_eos_token": "ignore_eos"}
# By the owner that each kind of server gives its models: what else it takes, and under which name.
_ALSO = {
    "local": {name: name for name in ("logit_bias", *PARAMETERS)} | _BAN,  # Loadstone
    "llamacpp": {name: LLAMA_CPP_NAMES.get(name, name) for name in ("logit_bias", *PARAMETERS)} | _BAN,
    "vllm": {name: name for name in ("logit_bias", "top_k", "min_p", "repetition_penalty")} | _BAN,
    "library": {},  # Ollama
}
_OPENAI = {"logit_bias": "logit_bias"}


def cannot(served: Served, what: str, cure: str = "Leave that out, or use a local model.") -> LoadstoneError:
    return LoadstoneError(f"The remote server {served.remote.name} cannot take {what}. {cure}")


def takes(served: Served, parameter: str) -> bool:
    return parameter in _names(served)


def body_of(served: Served, request: Request) -> tuple[str, dict[str, Any]]:
    """The route, and what to post to it."""
    source = request.source
    fields: dict[str, Any] = dict(source.fields) if source else {"prompt": list(request.tokens)}
    is_chat = "messages" in fields
    if request.embeds:
        raise cannot(served, "soft prompts")
    if request.echo and (request.logprobs is not None or not request.source):
        raise cannot(served, "echo with logprobs, or with token ids")
    if request.grammar:
        raise cannot(served, "a JSON schema or a grammar with token ids")
    if request.max_tokens == 0:
        raise cannot(served, "a max_tokens of 0")
    if "grammar" in fields and served.owner not in ("local", "llamacpp"):
        raise cannot(served, "a grammar")
    if "response_format" in fields and not is_chat and served.owner != "vllm":
        if served.owner not in ("local", "llamacpp"):
            raise cannot(served, "a JSON schema outside a chat")
        fields["json_schema"] = fields.pop("response_format")["json_schema"]["schema"]
    if "tool_choice" in fields and served.owner == "library":
        raise cannot(served, "a forced tool call")
    if "suffix" in fields and served.owner == "llamacpp":
        raise cannot(served, "a suffix")
    body = {"model": served.id, "stream": True, "stream_options": {"include_usage": True}}
    stop = [*request.stop, *fields.pop("stop", ())]
    body |= _sampling(served, request.sampling) | ({"stop": stop} if stop else {})
    body |= {} if request.max_tokens is None else {"max_tokens": request.max_tokens}
    if request.owner and served.owner == "vllm":  # which then keeps each person's cache apart
        body["cache_salt"] = hashlib.sha256(request.owner.encode()).hexdigest()
    if request.logprobs is not None:
        count = max(1, request.logprobs)
        body |= {"logprobs": True, "top_logprobs": count} if is_chat else {"logprobs": count}
    return "chat/completions" if is_chat else "completions", body | fields


def _names(served: Served) -> dict[str, str]:
    return {name: name for name in _EVERYWHERE} | _ALSO.get(served.owner, _OPENAI)


def _sampling(served: Served, sampling: Sampling) -> dict[str, Any]:
    names, neutral, values = _names(served), asdict(Sampling()), asdict(sampling)
    values = {name: value for name, value in values.items() if name not in SWITCHED_BY or values[SWITCHED_BY[name]]}
    if lacking := [name for name, value in values.items() if name not in names and value != neutral[name]]:
        raise cannot(served, " or ".join(lacking))
    values["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias} or None
    # Neutral values go too, or the server would put its own defaults in their place.
    return {theirs: values[ours] for ours, theirs in names.items() if values.get(ours) is not None}
