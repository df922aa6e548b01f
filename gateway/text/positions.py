"""Finds the message that a token of a prompt came from."""

from collections.abc import Sequence

from gateway.generation import Chat
from gateway.text.tokenizer import Tokenizer

SOUGHT_BYTES = 64


def message_at(position: int, ids: Sequence[int], chat: Chat, tokenizer: Tokenizer) -> int:
    """Tools and calls count with the message before them, and thinking with the answer after it."""
    pieces = [tokenizer.pieces[id] if id >= 0 else b"" for id in ids]
    text, offset = b"".join(pieces), sum(map(len, pieces[: position + 1])) - 1
    end = 0
    for index, message in enumerate(chat.messages):
        content = str(message.get("content") or "").strip().encode()
        if not content or (start := text.find(content[:SOUGHT_BYTES], end)) < 0:
            continue
        if offset < start and message["role"] != "assistant":
            return max(index - 1, 0)
        if offset < (end := start + len(content) * text.startswith(content, start)):
            return index
    return len(chat.messages) - 1
