"""What a file says of its soft prompt: KoboldAI's meta.json, with one key of our own. Other formats carry the same."""

import json
from dataclasses import replace

from loadstone.files import parse_object
from loadstone.softprompts.soft_prompt import SoftPrompt

OWN_KEY, _VERSION = "loadstone", 1


def about_json(prompt: SoftPrompt) -> str:
    about = {
        "name": prompt.title or prompt.name,
        **({"author": prompt.author} if prompt.author else {}),
        "supported": list(prompt.base_models),
        "description": prompt.description,
        OWN_KEY: {"version": _VERSION, **prompt.provenance},
    }
    return json.dumps(about, indent=2)


def described(prompt: SoftPrompt, about: str, where: str) -> SoftPrompt:
    if not about.strip():
        return prompt
    facts = parse_object(about, where)
    title, author, description = (str(facts.get(key) or "") for key in ("name", "author", "description"))
    supported, own = facts.get("supported") or [], facts.get(OWN_KEY)
    bases = tuple(str(base) for base in (supported if isinstance(supported, list) else [supported]) if base)
    return replace(
        prompt,
        title=title,
        author=author,
        description=description,
        base_models=bases or prompt.base_models,
        # The vectors mean the same whatever a later version records beside them.
        provenance=own if isinstance(own, dict) and own.pop("version", None) == _VERSION else {},
    )
