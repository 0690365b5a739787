"""OpenAI's messages, as the plain ones that a chat template takes."""

from smol.models.chat_template import Message
from smol.server.errors import ApiError
from smol.server.fields import Fields, checked_text, invalid

MAX_MESSAGES = 4096

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


def parse_messages(value: object) -> list[Message]:
    if not isinstance(value, list) or not 1 <= len(value) <= MAX_MESSAGES:
        raise invalid("messages", f"a list of 1 to {MAX_MESSAGES:,} messages")
    return [_message(Fields(item, f"messages[{index}]")) for index, item in enumerate(value)]


def _message(fields: Fields) -> Message:
    if (role := _ROLES.get(fields.text("role") or "")) is None:
        raise invalid(fields.param("role"), f"one of {', '.join(_ROLES)}, as smol calls no tools")
    if (content := fields.take("content")) is None and role == "assistant":
        content = ""
    message = {"role": role, "content": _content(content, fields.param("content"))}
    for name in ("name", "reasoning_content"):  # The template shows them, if the model knows them.
        if text := fields.text(name):
            message[name] = text
    fields.skip("cache_control")
    # Clients send a reply back as their library holds it.
    fields.refuse_the_rest({"tool_calls": [[]], "annotations": [[]], "images": [[]], "refusal": [""]})
    return message


def _content(value: object, param: str) -> str:
    if isinstance(value, list):
        return "\n".join(_part(Fields(part, f"{param}[{index}]")) for index, part in enumerate(value))
    if not isinstance(value, str):
        raise invalid(param, "a string, or a list of text parts")
    return checked_text(value, param)


def _part(fields: Fields) -> str:
    if fields.text("type") != "text":
        param = fields.param("type")
        raise ApiError(
            400, f'smol reads only text, so `{param}` must be "text".', param=param, code="unsupported_value"
        )
    text = checked_text(fields.take("text"), fields.param("text"))
    fields.skip("cache_control")
    fields.refuse_the_rest()
    return text
