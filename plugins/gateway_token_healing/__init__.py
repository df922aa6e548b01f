"""`token_healing`: a prompt that ends in mid-token continues as if it had not."""

import asyncio
from typing import Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from gateway import (
    Branch,
    Embeddings,
    Generation,
    MaskProcessor,
    Model,
    RequestError,
    Tokenizer,
    hookimpl,
)

MOST_REOPENED = 8


class Fields(BaseModel, strict=True):
    token_healing: bool = Field(False, description="Lets the model finish a cut-off token.")


class Healing(MaskProcessor):
    request_field = "token_healing"

    def __init__(self, tokenizer: Tokenizer, ending: frozenset[int]) -> None:
        self._tokenizer, self._ending = tokenizer, ending

    def reopen_prompt(self, ids: NDArray[np.int32]) -> int:
        """The most tokens that could be the start of one longer token."""
        tokenizer, text, most = self._tokenizer, b"", 0
        for count, token in enumerate(ids[: -MOST_REOPENED - 1 : -1].tolist(), 1):
            if any(
                token in it
                for it in (tokenizer.control_tokens, tokenizer.added_tokens, self._ending)
            ):
                break
            text = tokenizer.pieces[token] + text
            if text and any(tokenizer.pieces[it] != text for it in tokenizer.starting_with(text)):
                most = count
        return most

    def bitmask(self, branch: Branch) -> NDArray[np.uint8] | None:
        if not (text := branch.reopened):
            return None
        tokenizer = self._tokenizer
        allowed = np.zeros(len(tokenizer.pieces), bool)
        allowed[tokenizer.starting_with(text)] = True
        for start in (text[:size] for size in range(1, len(text))):
            for token in tokenizer.starting_with(start)[:2]:  # A byte may have two tokens.
                allowed[token] |= tokenizer.pieces[token] == start
        return np.packbits(allowed, bitorder="little")

    def fork(self) -> Self:
        return self


@hookimpl
def gateway_request_fields() -> type[BaseModel]:
    return Fields


@hookimpl
async def gateway_logits_processor(generation: Generation, model: Model) -> Healing | None:
    if not generation.fields.get("token_healing"):
        return None
    if other := _conflict_in(generation):
        message = f"token_healing cannot be combined with {other}."
        raise RequestError(message, param="token_healing")
    tokenizer = model.require_tokenizer("token_healing")
    await asyncio.to_thread(tokenizer.starting_with, b"\xff")  # The first call sorts the tokens.
    return Healing(tokenizer, tokenizer.ending(generation.sampling))


def _conflict_in(generation: Generation) -> str | None:
    outline, is_text = generation.outline, isinstance(generation.prompt, str)
    for constraint in outline.constraints:
        return f"{constraint.param.partition('.')[0]}, whose text begins after the prompt's end"
    if outline.has_parts:
        return "thinking or tools, whose text begins after the prompt's end"
    if generation.report_prompt and (generation.logprobs is not None or not is_text):
        return "echo of the prompt's tokens, since it changes them"
    return (
        "prompt_embeds, which have no tokens" if isinstance(generation.prompt, Embeddings) else None
    )
