"""Chats as other apps write them, laid out after their sources and public samples."""

import io
import json

from PIL import Image


def png(colour="teal", size=(40, 30)):
    Image.new("RGB", size, colour).save(written := io.BytesIO(), "PNG")
    return written.getvalue()


def node(parent, role, *parts, content=None, recipient="all", tool=None, **metadata):
    message = {
        "author": {"role": role, "name": tool, "metadata": {}}, "recipient": recipient, "metadata": metadata,
        "content": content or {"content_type": "text", "parts": [*parts]}, "status": "finished_successfully",
    }  # fmt: skip
    return {"parent": parent, "message": message}


def chatgpt(chat_id, current, title="A trip", **nodes):
    """The nodes are given oldest first, under a root with no message."""
    mapping = {"root": {"id": "root", "parent": None, "message": None}}
    for second, (key, one) in enumerate(nodes.items(), 1_700_000_000):
        mapping[key] = one | {"id": key, "message": one["message"] | {"id": key, "create_time": second + 0.5}}
    for key, one in mapping.items():
        one["children"] = [child for child, other in mapping.items() if other["parent"] == key]
    return {
        "title": title, "create_time": 1_700_000_000.25, "update_time": 1_700_000_900.25, "mapping": mapping,
        "current_node": current, "conversation_id": chat_id, "id": chat_id, "is_archived": False,
    }  # fmt: skip


def pointer(address):
    return {"content_type": "image_asset_pointer", "asset_pointer": address, "width": 40, "height": 30}


CITATION = "\ue200cite\ue202turn0search1\ue201"
TRIP_NODES = {
    "system": node("root", "system", "", is_visually_hidden_from_conversation=True),
    "context": node(
        "system", "user", content={"content_type": "user_editable_context", "user_instructions": "Be brief."},
        is_visually_hidden_from_conversation=True,
    ),
    "ask": node(
        "context", "user", pointer("file-service://file-Map1"), "Where is this café?",
        attachments=[{"id": "file-Map1", "name": "map.png"}, {"id": "file-Gone", "name": "plan.pdf"}],
    ),
    "first": node("ask", "assistant", "In Oslo.", model_slug="gpt-4o"),
    "thought": node("ask", "assistant", content={"content_type": "thoughts", "thoughts": [{"content": "Look it up."}]}),
    "recap": node("thought", "assistant", content={"content_type": "reasoning_recap", "content": "Thought for 2 s"}),
    "call": node("recap", "assistant", content={"content_type": "code", "text": '{"q": "fjord"}'}, recipient="web.run"),
    "result": node("call", "tool", "Bergen has fjords.", tool="web.run"),
    "second": node(
        "result", "assistant", f'In \ue200entity\ue202["city","Bergen","Norway"]\ue201. {CITATION}', model_slug="o3",
        content_references=[{"matched_text": CITATION, "alt": "([Guide](https://guide.test))"}],
    ),
    "draw": node("second", "user", "Draw it"),
    "drawn": node("draw", "tool", pointer("sediment://file_00ab"), tool="image_gen"),
    "edited": node("second", "user", "Sing it"),
}  # fmt: skip
TRIP = chatgpt("trip", "drawn", **TRIP_NODES)

SILLYTAVERN = [
    {"user_name": "unused", "character_name": "unused", "chat_metadata": {"note_prompt": "Rain.", "world_info": "W"}},
    {"name": "Ada", "is_user": False, "send_date": "June 19, 2023 2:20pm", "mes": "Hello.", "extra": {}},
    {"name": "Sam", "is_user": True, "send_date": "2023-6-19 @14h 21m 05s 682ms", "mes": "Café?",
     "extra": {"media": [{"type": "image", "url": "/user/images/Ada/cup.png"}]}},
    {"name": "SillyTavern System", "is_user": False, "is_system": True, "mes": "Help", "extra": {"type": "help"}},
    {"name": "Ada", "is_user": False, "send_date": "2023-06-19T14:22:00.000Z", "mes": "Yes, edited.", "swipe_id": 1,
     "swipes": ["No.", "Yes.", "Maybe."], "extra": {"model": "second", "reasoning": "Hm."},
     "swipe_info": [{"send_date": 1687184500000, "extra": {"model": "first"}}, {}, {}]},
    {"name": "Sam", "is_user": True, "is_system": False, "mes": "Good."},
]  # fmt: skip


def lines(values):
    return "\n".join(json.dumps(one, ensure_ascii=False) for one in values).encode()


def block(*content, **more):
    return {"type": "contentBlock", "stepIdentifier": "1750000005000-0.25", "content": [*content], **more}


LM_STUDIO = {
    "name": "Weather", "pinned": True, "createdAt": 1750000000000, "systemPrompt": "",
    "usePerChatPredictionConfig": True,
    "perChatPredictionConfig": {"fields": [
        {"key": "llm.prediction.systemPrompt", "value": "Be brief."},
        {"key": "llm.prediction.temperature", "value": 0.6},
        {"key": "llm.prediction.topKSampling", "value": -1},
        {"key": "llm.prediction.topPSampling", "value": {"checked": True, "value": 0.8}},
        {"key": "llm.prediction.minPSampling", "value": {"checked": False, "value": 0.05}},
        {"key": "llm.prediction.contextOverflowPolicy", "value": "truncateMiddle"},
    ]},
    "messages": [
        {"currentlySelected": 0, "versions": [{"type": "singleStep", "role": "user", "content": [
            {"type": "text", "text": "Rain at the café?"},
            {"type": "file", "fileIdentifier": "1750000001000 - 185.png", "fileType": "image", "sizeBytes": 99},
        ]}]},
        {"currentlySelected": 0, "versions": [
            {"type": "multiStep", "role": "assistant", "senderInfo": {"senderName": "qwen3-8b"}, "steps": [
                block({"type": "text", "text": "Ask the tool."}, style={"type": "thinking"}),
                block({"type": "text", "text": "Looking."},
                      {"type": "toolCallRequest", "callId": 7, "name": "weather", "parameters": {"in": "Oslo"}}),
                {"type": "toolStatus", "callId": 7, "statusState": {"status": {"type": "toolCallSucceeded"}}},
                block({"type": "toolCallResult", "callId": 7, "content": '[{"type":"text","text":"wet"}]'}),
                block({"type": "text", "text": "Yes."}, genInfo={"identifier": "qwen/qwen3-8b"}),
                {"type": "debugInfoBlock", "debugInfo": "Conversation naming technique: 'prompt'"},
            ]},
            {"type": "multiStep", "role": "assistant", "steps": [block({"type": "text", "text": "No."})]},
        ]},
    ],
}  # fmt: skip


def open_webui(picture_url):
    tagged = (
        '<details type="reasoning" done="true" duration="3">\n<summary>Thought for 3 seconds</summary>\n'
        "&gt; Is a &lt; b?\n&gt; Check.\n</details>\n"
        '<details type="tool_calls" done="true" id="c" name="sum" arguments="&quot;{\\&quot;a\\&quot;: 1}&quot;" '
        'result="&quot;3&quot;">\n<summary>Tool Executed</summary>\n</details>\nThree.'
    )
    output = [
        {"type": "reasoning", "content": [{"type": "output_text", "text": "Add."}]},
        {"type": "message", "content": [{"type": "output_text", "text": "It is 3."}]},
    ]
    files = [
        {"type": "image", "url": picture_url},
        {"type": "file", "name": "n.txt", "url": "/api/v1/files/1", "file": {"data": {"content": "Notes"}}},
    ]
    messages = {
        "b": {"parentId": "a", "role": "assistant", "content": tagged, "model": "m1", "timestamp": 1700000002},
        "a": {"parentId": None, "role": "user", "content": "Café sums", "files": files, "timestamp": 1700000001},
        "c": {"parentId": "a", "role": "assistant", "content": "", "output": output, "timestamp": 1700000003},
    }
    chat = {
        "title": "Sums", "params": {"system": "Be exact.", "repeat_penalty": 1.1, "num_ctx": 4096, "seed": None},
        "history": {"currentId": "b", "messages": messages}, "messages": [messages["a"], messages["b"]],
    }  # fmt: skip
    return [{"id": "w1", "title": "Sums", "chat": chat, "created_at": 1700000000, "updated_at": 1700000004}]
