"""From a stored chat and its settings to what the model is asked."""

from collections.abc import Sequence
from dataclasses import replace

from loadstone.chat.characters import Character
from loadstone.chat.store.records import ChatSettings, StoredMessage
from loadstone.chat.turns import turn_count, turns_of
from loadstone.generation.request import GenerationRequest
from loadstone.generation.tool_use import PictureReader
from loadstone.message import Message
from loadstone.models.model import Model

# For a model whose config names no sampling. Its raw distribution makes for poor conversation.
_CHAT_SAMPLING = {"temperature": 0.7, "min_p": 0.05}


def chat_sampling(model: Model | None) -> dict[str, float]:
    return dict((model and (model.load_plan.sampling_defaults or model.load_plan.chat_sampling)) or _CHAT_SAMPLING)


def text_request(model: Model, settings: ChatSettings, text: str = "") -> GenerationRequest:
    return GenerationRequest(
        text=text,
        soft_prompt=settings.mix,
        sampling=chat_sampling(model) | settings.sampling | {"seed": settings.seed},
        max_tokens=settings.max_tokens,
        stop=tuple(settings.stop),
        fit=True,
    )


def chat_request(
    model: Model,
    settings: ChatSettings,
    character: Character | None,
    past: Sequence[StoredMessage],
    *,
    picture: PictureReader,
    is_new: bool = False,
    continued: str | None = None,
) -> GenerationRequest:
    """With `is_new`, the last message has just been written. `continued` is the text that the reply carries on."""
    messages = turns_of(past, picture, sees=model.capabilities.pictures)
    systems = [settings.system_prompt]
    if character:
        systems = [character.system_text([message.content for message in messages]), character.filled(systems[0])]
    system = "\n\n".join(text for text in systems if text.strip())
    dropped = next((one.details["dropped"] for one in reversed(past) if "dropped" in one.details), 0)
    request = replace(
        text_request(model, settings),
        messages=[Message("system", system), *messages] if system else messages,
        thinking=settings.thinking,
        reasoning_effort=settings.reasoning_effort or None,
        thinking_budget=settings.thinking_budget if model.capabilities.logits else None,
        beginning=settings.reply_start if continued is None else continued,
        dropped_before=turn_count(messages, dropped),
        is_new=is_new,
        typed=past[-1].own_words if is_new else None,
        continues=continued is not None,
    )
    if character is None:
        return request
    return replace(request, reminder=character.filled(character.reminder), user=character.user, speaker=character.name)
