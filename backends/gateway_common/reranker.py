"""How a cross-encoder reads a query with each document."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from gateway import RequestError, Texts, Tokenizer

TRUNCATE, PER_DOCUMENT = "truncate_prompt_tokens", "max_tokens_per_doc"
USUAL_PER_DOCUMENT = 4096  # As in Cohere's second version.
MOST_WINDOWS = 128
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

    def encode(
        self, texts: Texts, cuts: Mapping[str, int]
    ) -> tuple[list[Sequence[int]], list[int]]:
        """The pairs, and the index of each document's first.

        With `TRUNCATE` a document is cut to fit. With only `PER_DOCUMENT`, it is read in windows.
        """
        tokenizer, context = self.tokenizer, self.context_length
        most = min(cuts[TRUNCATE], context) if cuts.get(TRUNCATE, -1) > 0 else context
        query, is_whole = self._start_of(texts.query or "", context)
        head = [*tokenizer.prompt_prefix, *query, *self.separator]
        if (room := most - len(head) - len(tokenizer.prompt_suffix)) < 1 or not is_whole:
            raise _too_long("query", f"it leaves no room for a document in {most} tokens")
        longest = cuts.get(PER_DOCUMENT, room)
        longest = min(longest, room) if TRUNCATE in cuts else longest
        step = room - room // 4  # What lies across the end of one window is whole in the next.
        pairs, starts = list[Sequence[int]](), list[int]()
        for at, text in enumerate(texts.inputs):
            ids, is_whole = self._start_of(str(text), max(longest, context))
            if (len(ids) > room or not is_whole) and not cuts:
                problem = f"it has over the {room} tokens that fit beside the query"
                raise _too_long(f"documents[{at}]", f"{problem}. `truncate: true` would cut it")
            ids = ids[:longest]
            firsts = range(0, max(len(ids) - room, 0) + step, step)
            if len(firsts) > MOST_WINDOWS:
                problem = f"it needs over {MOST_WINDOWS} windows. Lower `{PER_DOCUMENT}`"
                raise _too_long(f"documents[{at}]", problem)
            starts.append(len(pairs))
            for first in firsts:
                pair = Pair([*head, *ids[first : first + room], *tokenizer.prompt_suffix])
                pair.second_at = len(head)
                pairs.append(pair)
        return pairs, starts

    def _start_of(self, text: str, tokens: int) -> tuple[list[int], bool]:
        start = text[: CHARACTERS_FOR_A_TOKEN * tokens]
        return self.tokenizer.encode(start, control=False), len(start) == len(text)


def _too_long(param: str, problem: str) -> RequestError:
    return RequestError(f"{param}: {problem}.", param=param, code="context_length_exceeded")
