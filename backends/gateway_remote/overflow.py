"""Each server says in its own words that a prompt, or the reply that was asked for, is too long."""

import re

from gateway import ContextError, RequestError

TOO_LONG = re.compile(
    r"context (length|size|window)|prompt is too long|maximum (model|allowed) length|max_model_len"
    r"|max_num_tokens|max_seq_len",
    re.IGNORECASE,
)
REPLY_TOO_LONG = re.compile(
    r"max_(completion_)?tokens\W*(=\d+ )?(is too large|cannot be greater|must be less|\d+ >)"
    r"|[1-9]\d* (tokens )?(in|for) the completion|requested [1-9]\d* output tokens"
)
LIMIT = re.compile(r"(?:context (?:length|size)|model length)\D{0,12}(\d{1,9})|> (\d{1,9}) maximum")
TOKENS = re.compile(
    r"(?:resulted in|request \(|request has|input \(|contains(?: at least)?|too long:)"
    r" ?(\d{1,9})|(\d{1,9}) in the messages"
)


def has_too_long_a_reply(error: RequestError) -> bool:
    return bool(REPLY_TOO_LONG.search(str(error)))


def recognised(error: RequestError, param: str) -> RequestError:
    """As a local model's error, if it is about the prompt's length."""
    if error.code != "context_length_exceeded" and not TOO_LONG.search(str(error)):
        return error
    found = (pattern.search(str(error)) for pattern in (TOKENS, LIMIT))
    tokens, limit = (int(it[1] or it[2]) if it else None for it in found)
    return ContextError(tokens, limit, param)
