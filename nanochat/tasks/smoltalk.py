"""SmolTalk: 460,000 everyday conversations, the bulk of what teaches a model to chat."""

from pathlib import Path

from nanochat.tasks.table import Row, TableTask, locate
from nanochat.tokenizer.chat import Conversation, check_turns

SPLITS = ("train", "test")


def load(split: str, task_data: Path | None) -> TableTask:
    files = locate("HuggingFaceTB/smol-smoltalk", f"data/{split}", task_data)
    return TableTask("smoltalk", files, ("messages",), conversation)


def conversation(row: Row) -> Conversation:
    if not all(isinstance(turn, dict) and isinstance(turn.get("content"), str) for turn in row["messages"]):
        raise ValueError("a message has no text")
    turns: Conversation = [{"role": turn.get("role"), "content": turn["content"]} for turn in row["messages"]]
    check_turns(turns)
    if turns[-1]["role"] == "user":  # an unanswered question teaches nothing
        turns.pop()
    if not turns or turns[-1]["role"] != "assistant":
        raise ValueError("the assistant never speaks")
    return turns
