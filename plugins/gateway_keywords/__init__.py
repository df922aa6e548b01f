"""`keywords`: words that the model should prefer to others like them, such as people's names."""

import asyncio
import copy
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from gateway import Branch, Generation, LogitsProcessor, Model, Speech, Tokenizer, hookimpl

FIELD = "keywords"
# A keyword's first token gains less than the rest, since many other words begin with it too.
FIRST_SHARE = 0.5
LONGEST_GLOSSARY = 300  # In characters. A longer one would crowd out the rest of the prompt.


class Fields(BaseModel, strict=True):
    keywords: list[Annotated[str, Field(max_length=128, pattern=r"\S")]] = Field(
        [], max_length=1024, description="Words or phrases to prefer, as they should be spelt."
    )
    keyword_bias: float = Field(2.0, ge=0, le=20, description="What each of their tokens gains.")


@dataclass(eq=False)
class Node:
    """The beginning of one or more keywords, as tokens."""

    unearned: float = 0
    """The bias that it has had since the last whole keyword, which a dead end must give back."""
    children: dict[int, "Node"] = field(default_factory=dict)
    is_whole: bool = False

    @cached_property
    def tokens(self) -> NDArray[np.intp]:
        return np.fromiter(self.children, np.intp)


class KeywordBias(LogitsProcessor):
    """Shallow fusion with a prefix tree. In a search, only a whole keyword keeps its gain."""

    request_field = FIELD

    def __init__(
        self, keywords: Iterable[str], bias: float, tokenizer: Tokenizer, *, has_rivals: bool
    ) -> None:
        """Without rival beams no gain is given back. That would only force a keyword's end."""
        self._bias = bias
        self._root = self._node = Node()
        self._has_just_ended = False
        for keyword in keywords:
            node = self._root
            for token in tokenizer.encode(f" {keyword.strip()}", control=False):
                node = node.children.setdefault(token, Node())
            node.is_whole = True
        if has_rivals:
            self._count_gains(self._root, FIRST_SHARE * bias)

    def apply(self, logits: NDArray[np.float32], branch: Branch) -> None:
        node = self._node
        if node.unearned:
            logits -= node.unearned
        if node is not self._root:
            logits[node.tokens] += node.unearned + self._bias
        if not self._has_just_ended:  # Or one keyword would lead to the next, for ever.
            starts = (
                np.setdiff1d(self._root.tokens, node.tokens)
                if node is not self._root
                else node.tokens
            )
            logits[starts] += FIRST_SHARE * self._bias

    def advance(self, token: int) -> None:
        root = self._root
        node = self._node.children.get(token) or root.children.get(token, root)
        self._has_just_ended = node.is_whole
        self._node = node if node.children else root

    def fork(self) -> Self:
        return copy.copy(self)

    def _count_gains(self, node: Node, gain: float) -> None:
        for child in node.children.values():
            child.unearned = 0 if child.is_whole else node.unearned + gain
            self._count_gains(child, self._bias)


@hookimpl
def gateway_request_fields() -> type[BaseModel]:
    return Fields


@hookimpl
def gateway_prepare(generation: Generation) -> Generation | None:
    """Whisper spells a name as it has read it before, so the keywords go into its context too."""
    glossary, speech = ", ".join(generation.fields.get(FIELD, ())), generation.prompt
    if not isinstance(speech, Speech) or not 0 < len(glossary) <= LONGEST_GLOSSARY:
        return None
    return replace(generation, prompt=replace(speech, context=f"{speech.context} {glossary}."))


@hookimpl
async def gateway_logits_processor(generation: Generation, model: Model) -> KeywordBias | None:
    if not generation.fields.get(FIELD):
        return None
    fields, tokenizer = Fields.model_validate(generation.fields), model.require_tokenizer(FIELD)
    keywords, bias, has_rivals = fields.keywords, fields.keyword_bias, generation.compares_branches
    return await asyncio.to_thread(KeywordBias, keywords, bias, tokenizer, has_rivals=has_rivals)
