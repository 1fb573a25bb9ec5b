"""A prompt for another server, which has the template and the tokenizer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Forwarded:
    fields: Mapping[str, Any]  # of OpenAI's request: `messages` or `prompt`, and the tools, schema and the like
    length: int  # in tokens; a guess on the high side
    without_tools: "Forwarded | None" = None  # for a server that refuses `tools`: they are told of in the messages
