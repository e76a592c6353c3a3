"""A user's conversations, from the three layouts in which people keep them.

OpenAI     {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
ShareGPT   {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]}
Alpaca     {"instruction": "Translate", "input": "Hi", "output": "Salut"}
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from nanochat.data import decoding
from nanochat.data.formats import plain_name
from nanochat.data.records import read_records
from nanochat.runtime.errors import UserError, require
from nanochat.tokenizer.chat import Conversation, Message, Part, check_turns

Role = Literal["system", "user", "assistant"]

ROLES: dict[str, Role] = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "bot"), "assistant"),
}
PART_TYPES: dict[str, Literal["text", "python", "python_output"]] = {
    **dict.fromkeys(("text", "input_text", "output_text"), "text"),
    "python": "python",
    "python_output": "python_output",
}
TURN_LISTS = ("messages", "conversations", "conversation")


def read_conversations(path: Path) -> Iterator[Conversation]:
    require(path.exists(), f"{path} does not exist. Give --data a file of conversations.")
    require(path.is_file(), f"{path} is not a file. Give --data a .jsonl, .json or .parquet file.")
    found = False
    for place, record in read_records(path, (*TURN_LISTS, "instruction")):
        try:
            conversation = _conversation(record)
            check_turns(conversation)
        except ValueError as error:
            raise UserError(f"{path}, {place}: {error}. Mend or remove that record.") from None
        found = True
        yield conversation
    require(found, f"{path} holds no conversations. Give --data another file.")


def _conversation(record: Any) -> Conversation:
    fields = _fields(record, "the record")
    turns = _first_of(fields, *TURN_LISTS)
    if turns is not None:
        conversation = [_message(turn, f"message {n}") for n, turn in enumerate(_list(turns, "the messages"), 1)]
    elif "instruction" in fields:
        conversation = _alpaca(fields)
    else:
        keys = ", ".join(list(map(plain_name, record))[:10]) or "nothing"
        raise ValueError(f"it needs `messages`, `conversations` or `instruction` to be filled in, and has {keys}")
    if fields.get("system") and conversation and conversation[0]["role"] != "system":
        conversation.insert(0, {"role": "system", "content": _text(fields["system"], "`system`")})
    if conversation and conversation[0]["role"] == "system" and not conversation[0]["content"]:
        del conversation[0]  # a template's empty slot
    if not any(message["role"] == "assistant" for message in conversation):
        raise ValueError("it has no message from the assistant, so nothing to learn")
    return conversation


def _alpaca(fields: dict[str, Any]) -> Conversation:
    question = [_text(fields["instruction"], "`instruction`")]
    question.append(_text(_first_of(fields, "input", "context", default=""), "`input`"))
    answer = _text(_first_of(fields, "output", "response"), "`output`")
    conversation: Conversation = []
    for pair in [*_list(fields.get("history") or [], "`history`"), ["\n\n".join(filter(str.strip, question)), answer]]:
        if not isinstance(pair, list) or len(pair) != 2:
            raise ValueError("`history` must be a list of [question, answer] pairs")
        conversation.append({"role": "user", "content": _text(pair[0], "a question in `history`")})
        conversation.append({"role": "assistant", "content": _text(pair[1], "an answer in `history`")})
    return conversation


def _message(turn: Any, what: str) -> Message:
    fields = _fields(turn, what)
    speaker = _first_of(fields, "role", "from")
    role = ROLES.get(plain_name(speaker))
    if role is None:
        raise ValueError(f"{what} has the role {speaker!r}, and must have system, user or assistant")
    if fields.get("tool_calls") or fields.get("function_call"):
        raise ValueError(f"{what} calls a function, and the only tool is a part of type `python`")
    content = _first_of(fields, "content", "value", "text")
    if not isinstance(content, list):
        return {"role": role, "content": _text(content, f"the content of {what}")}
    parts = [_part(part, f"a part of {what}") for part in content]
    if all(part["type"] == "text" for part in parts):
        return {"role": role, "content": "".join(part["text"] for part in parts)}
    if role != "assistant":
        raise ValueError(f"{what} holds a tool's call or output, as only the assistant's may")
    return {"role": role, "content": parts}


def _part(part: Any, what: str) -> Part:
    fields = {"text": part} if isinstance(part, str) else _fields(part, what)
    kind = plain_name(fields.get("type", "text"))
    if kind not in PART_TYPES:
        raise ValueError(f"{what} has the type {kind!r}, and must have text, python or python_output")
    return {"type": PART_TYPES[kind], "text": _text(fields.get("text"), f"the text of {what}")}


def _fields(value: Any, what: str) -> dict[str, Any]:
    """Without the empty ones: parquet gives every record every field, and pandas fills gaps with NaN."""
    if not isinstance(value, dict):
        raise ValueError(f"{what} is not an object")
    return {plain_name(key): item for key, item in value.items() if item is not None and item == item}


def _first_of(fields: dict[str, Any], *names: str, default: Any = None) -> Any:
    return next((fields[name] for name in names if name in fields), default)


def _list(value: Any, what: str) -> list[Any]:
    if isinstance(value, str) and value.lstrip().startswith("["):  # JSON inside a cell of a table
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            raise ValueError(f"{what} cannot be read as JSON") from None
    if not isinstance(value, list):
        raise ValueError(f"{what} must be a list")
    return value


def _text(value: Any, what: str) -> str:
    if type(value) in (int, float):  # the answer to a sum
        return str(value)
    if not isinstance(value, str):
        raise ValueError(f"{what} is {'missing' if value is None else 'not text'}")
    if len(value) > decoding.RECORD_LIMIT:
        raise ValueError(f"{what} is over the limit of {decoding.RECORD_LIMIT:,} characters")
    return value
