"""How a cross-encoder reads a query with each document."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gateway import RequestError, Texts, Tokenizer

TRUNCATE, PER_DOCUMENT = "truncate_prompt_tokens", "max_tokens_per_doc"
CHARACTERS_FOR_A_TOKEN = 32  # Far more than real text has.


class Pair(list[int]):
    """The tokens of a query and a document."""

    second_at = 0
    """Where the document's segment begins."""


@dataclass(frozen=True)
class PairEncoder:
    tokenizer: Tokenizer
    separator: tuple[int, ...]
    context_length: int

    def encode(self, texts: Texts, cuts: Mapping[str, int]) -> list[Sequence[int]]:
        """With any of `cuts`, a document is also cut to fit beside the query."""
        tokenizer, context = self.tokenizer, self.context_length
        most = min(cuts[TRUNCATE], context) if cuts.get(TRUNCATE, -1) > 0 else context
        query, is_whole = self._start_of(texts.query or "")
        head = [*tokenizer.prompt_prefix, *query, *self.separator]
        if (room := most - len(head) - len(tokenizer.prompt_suffix)) < 1 or not is_whole:
            raise _too_long("query", f"it leaves no room for a document in {most} tokens")
        pairs: list[Sequence[int]] = []
        for at, text in enumerate(texts.inputs):
            ids, is_whole = self._start_of(str(text))
            if (len(ids) > room or not is_whole) and not cuts:
                problem = f"it has over the {room} tokens that fit beside the query"
                raise _too_long(f"documents[{at}]", f"{problem}. `truncate: true` would cut it")
            kept = ids[: min(room, cuts.get(PER_DOCUMENT, room))]
            pairs.append(pair := Pair([*head, *kept, *tokenizer.prompt_suffix]))
            pair.second_at = len(head)
        return pairs

    def _start_of(self, text: str) -> tuple[list[int], bool]:
        start = text[: CHARACTERS_FOR_A_TOKEN * self.context_length]
        return self.tokenizer.encode(start, control=False), len(start) == len(text)


def _too_long(param: str, problem: str) -> RequestError:
    return RequestError(f"{param}: {problem}.", param=param, code="context_length_exceeded")
