"""From a stored chat and its settings to what the model is asked."""

from collections.abc import Sequence
from dataclasses import dataclass

from loadstone.chat.characters import Character
from loadstone.chat.store.records import ChatSettings, Message
from loadstone.engine.request import Request
from loadstone.generation.pipeline import ChatOrder
from loadstone.generation.prompts import Prompter
from loadstone.generation.templates import Turn
from loadstone.models.model import Model

# For a model whose config names no sampling. Its raw distribution makes for poor conversation.
_CHAT_SAMPLING = {"temperature": 0.7, "min_p": 0.05}


def chat_sampling(model: Model | None) -> dict[str, float]:
    return dict((model and (model.load_plan.sampling_defaults or model.load_plan.chat_sampling)) or _CHAT_SAMPLING)


def base_request(model: Model, prompter: Prompter, settings: ChatSettings) -> Request:
    return Request(
        tokens=(),
        sampling=model.sampling(**chat_sampling(model) | settings.sampling, seed=settings.seed),
        max_tokens=settings.max_tokens,
        prompt_embeds=prompter.prompt_embeds(model, settings.mix),
        stop=tuple(settings.stop),
    )


@dataclass(frozen=True)
class ChatContext:
    settings: ChatSettings
    character: Character | None
    is_new: bool = False  # the last message has just been written
    continued: str | None = None  # the text that the reply carries on

    @property
    def beginning(self) -> str:
        return self.settings.reply_start if self.continued is None else self.continued

    def order(self, past: Sequence[Message]) -> ChatOrder:
        settings, character = self.settings, self.character
        turns = [Turn(message.role, text) for message in past if (text := message.for_model)]
        systems = [settings.system_prompt]
        if character:
            systems = [character.system_text([turn.content for turn in turns]), character.filled(systems[0])]
        system = "\n\n".join(text for text in systems if text.strip())
        return ChatOrder(
            [Turn("system", system), *turns] if system else turns,
            is_new=self.is_new,
            typed=past[-1].own_words if self.is_new else None,
            beginning=self.beginning,
            continues=self.continued is not None,
            thinking=settings.thinking,
            dropped_before=next((one.details["dropped"] for one in reversed(past) if "dropped" in one.details), 0),
            reminder=character.filled(character.reminder) if character else "",
            user=character.user if character else ChatOrder.user,
            speaker=character.name if character else ChatOrder.speaker,
        )
