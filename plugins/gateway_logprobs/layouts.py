"""OpenAI's two layouts for logprobs."""

import codecs
from collections.abc import Iterator
from typing import Any

from gateway import Delta, Token


def chat_layout(delta: Delta, alternatives: int) -> dict[str, Any]:
    """An entry for each token of the text, so none for an end token or a stop string."""
    content = [
        {**_entry(token), "top_logprobs": [_entry(other) for other in token.top[:alternatives]]}
        for token in delta.tokens
        if token.visible
    ]
    return {"content": content, "refusal": None}


def completion_layout(delta: Delta, alternatives: int, offset: int) -> dict[str, Any]:
    """An entry for every token that usage counts: evaluators find theirs by position."""
    return {
        "tokens": [_name(token) for token in delta.tokens],
        "token_logprobs": [token.logprob for token in delta.tokens],
        "top_logprobs": [_likeliest(token, alternatives) for token in delta.tokens],
        "text_offset": [offset + start for start in _starts(delta)],
    }


def _entry(token: Token) -> dict[str, Any]:
    text = token.bytes.decode(errors="backslashreplace")
    return {"token": text, "logprob": token.logprob, "bytes": list(token.bytes)}


def _name(token: Token) -> str:
    try:
        return token.bytes.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token.bytes)


def _likeliest(token: Token, alternatives: int) -> dict[str, float | None] | None:
    if token.logprob is None:
        return None
    likeliest: dict[str, float | None] = {}
    for other in (*token.top[:alternatives], token):
        likeliest.setdefault(_name(other), other.logprob)  # Two tokens may be spelt alike.
    return likeliest


def _starts(delta: Delta) -> Iterator[int]:
    """Where each token begins in the text.

    The tokens of an echoed prompt may spell more than it or less: a tokenizer can add a BOS or a
    leading space, and drop a character that it has no token for.
    """
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text, cursor = delta.text, 0
    for position, token in enumerate(delta.tokens):
        piece = (
            decoder.decode(token.bytes) if token.visible else token.bytes.decode(errors="replace")
        )
        if not text.startswith(piece, cursor):
            if position == 0 and not token.visible:
                piece = ""
            elif text.startswith(piece.removeprefix(" "), cursor):
                piece = piece.removeprefix(" ")
        found = text.find(piece, cursor)
        yield max(found, cursor)
        if found >= 0:
            cursor = found + len(piece)
        elif token.visible:
            cursor = min(cursor + len(piece), len(text))
