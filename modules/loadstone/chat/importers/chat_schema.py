"""What a file must hold to be taken for a chat. It is our own export's layout, and other apps' logs are put into it."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from loadstone.chat.store.records import ChatSettings, Status
from loadstone.files import whole_text
from loadstone.generation.tool_use import CallStatus

Text = Annotated[str, BeforeValidator(lambda value: whole_text(value) if isinstance(value, str) else value)]
_Figure = Annotated[float, Field(allow_inf_nan=False, ge=0, le=2**53)]
_Count = Annotated[int, Field(ge=0, le=2**53)]
_Digest = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class _File(BaseModel):
    name: Text
    text: Text
    tokens: _Count = 0
    pictures: list[_Digest] = []


class _ToolCall(BaseModel):
    name: Text
    arguments: Text
    result: Text
    at: _Count = 0
    reasoning: Text = ""
    server: Text = ""
    tool: Text = ""
    status: CallStatus = "done"
    pictures: list[_Digest] = []
    seen: _Count | None = None


class _Details(BaseModel):
    """Those that are computed with. The others are only ever shown as text."""

    model_config = ConfigDict(extra="allow")
    model: Text = ""
    for_model: Text = ""
    attachments: list[_File] = []
    tool_calls: list[_ToolCall] = []
    notes: list[Text] = []
    sampling: dict[str, Any] = {}
    options: dict[str, Any] = {}
    context_length: _Count = 0
    prompt_tokens: _Count = 0
    cached_tokens: _Count = 0
    reply_tokens: _Count = 0
    dropped: _Count = 0
    unseen_pictures: _Count = 0
    error: Text = ""
    first_token_seconds: _Figure = 0
    tokens_per_second: _Figure | None = None


def _checked(details: dict[str, Any]) -> dict[str, Any]:
    return _Details.model_validate(details).model_dump(exclude_unset=True)


class FiledMessage(BaseModel):
    id: int
    parent_id: int | None = None
    role: Literal["user", "assistant"]
    content: Text
    status: Status = "done"
    details: Annotated[dict[str, Any], AfterValidator(_checked)] = {}
    created: _Figure | None = None
    source: Text | None = None  # what it is known by in the app that it came from


class FiledChat(BaseModel):
    source: Text = ""
    title: Text = ""
    pinned: bool = False
    created: _Figure | None = None
    updated: _Figure | None = None
    settings: ChatSettings = ChatSettings()
    head_id: int | None = None
    messages: list[FiledMessage] = []
