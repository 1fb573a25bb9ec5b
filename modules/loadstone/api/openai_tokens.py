"""Token ids that a client has made for one of OpenAI's embedding models, as LangChain does by default."""

from collections.abc import Sequence

from loadstone.engine.encoding.encoder import Input
from loadstone.errors import LoadstoneError

_ENCODING = "cl100k_base"  # of all of those models
SEND_TEXTS = "Send texts. In LangChain, set check_embedding_ctx_length=False."


def texts_of(inputs: Sequence[Input]) -> list[str]:
    """Those ids mean nothing to a local model, so they become text again."""
    if all(isinstance(one, str) for one in inputs):
        return [*map(str, inputs)]
    import tiktoken

    try:
        encoding = tiktoken.get_encoding(_ENCODING)
    except (OSError, ValueError) as error:
        raise LoadstoneError(
            f"These token ids are OpenAI's, and tiktoken could not fetch their vocabulary ({type(error).__name__}). "
            f"{SEND_TEXTS}"
        ) from None
    try:
        return [one if isinstance(one, str) else encoding.decode(one) for one in inputs]
    except (KeyError, OverflowError):
        raise LoadstoneError(
            f"With OpenAI's name for a model, token ids must be those of {_ENCODING}. {SEND_TEXTS}"
        ) from None
