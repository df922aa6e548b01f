"""Holds a generation to the server's `limits`."""

import json
from collections.abc import Mapping
from typing import TypeVar

from gateway.errors import RequestError
from gateway.generation import Chat, Generation, Texts
from gateway.media import Document, Image
from gateway.outline import Constraint
from gateway.settings.schema import Limits

AttachmentT = TypeVar("AttachmentT", Image, Document)


def require_within(
    limits: Limits, name: str, found: int, param: str | None, status: int = 400
) -> None:
    if found > (limit := getattr(limits, name)):
        raise RequestError(
            f"{param or 'The body'}: {found} is over this server's limits.{name} of {limit}.",
            param=param,
            code="limit_exceeded",
            status=status,
        )


def check_generation(generation: Generation, limits: Limits) -> None:
    sampling, prompt = generation.sampling, generation.prompt
    require_within(limits, "n", sampling.n, "n")
    require_within(limits, "n", sampling.best_of or 0, "best_of")
    require_within(limits, "stop_strings", len(sampling.stop), "stop")
    require_within(limits, "stop_length", max(map(len, sampling.stop), default=0), "stop")
    require_within(limits, "stop_token_ids", len(sampling.stop_token_ids), "stop_token_ids")
    require_within(limits, "logit_bias", len(sampling.logit_bias), "logit_bias")
    if isinstance(prompt, Chat):
        require_within(limits, "messages", len(prompt.messages), "messages")
    elif isinstance(prompt, Texts):
        require_within(limits, "batch_size", len(prompt.inputs), "input")


def check_constraint(constraint: Constraint, limits: Limits) -> None:
    schemas = constraint.source
    if schemas is None:
        schemas = [rule.value for rule in constraint.rules.values()] or constraint.value
    size = len(json.dumps(schemas, ensure_ascii=False, separators=(",", ":")).encode())
    require_within(limits, "schema_bytes", size, constraint.param)


def by_priority(attachments: Mapping[str, AttachmentT]) -> list[tuple[str, AttachmentT]]:
    """The user's own come first, and then the latest results, since those may be left out."""
    own = [mark for mark, it in attachments.items() if not it.is_result]
    results = [mark for mark, it in attachments.items() if it.is_result]
    return [(mark, attachments[mark]) for mark in own + results[::-1]]


def over_limit(attachment: Image | Document, name: str, limits: Limits) -> RequestError:
    problem = f"with it, the request is over this server's limits.{name} of {getattr(limits, name)}"
    return attachment.refusal(problem, "limit_exceeded")
