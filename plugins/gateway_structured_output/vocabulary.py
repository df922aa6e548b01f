"""A model's tokenizer, as llguidance wants it."""

from collections.abc import Sequence

from llguidance import LLTokenizer, TokenizerWrapper

from gateway import Tokenizer

# Put before a text, it takes the space that SentencePiece adds at the start.
LEAD = b"\n"


def build_tables(tokenizer: Tokenizer) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(Speller(tokenizer)))


class Speller:
    """Cuts forced text into tokens that spell exactly it, which an encoder does not promise."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        special = tokenizer.control_tokens | tokenizer.end_tokens
        self.tokens = list(tokenizer.pieces)
        self.eos_token_id = min(tokenizer.end_tokens)
        self.special_token_ids = sorted(special)
        self._encode = tokenizer.encode
        self._ids = {piece: id for id, piece in enumerate(self.tokens) if id not in special}
        self._longest = max(map(len, self._ids))

    def __call__(self, text: bytes) -> Sequence[int]:
        return self._encoded(b"", text) or self._encoded(LEAD, text) or self._greedy(text)

    def _encoded(self, lead: bytes, text: bytes) -> Sequence[int]:
        """The encoder's last tokens, if they spell `text`."""
        ids = self._encode((lead + text).decode(), control=False)
        start, size = len(ids), 0
        while start and size < len(text):
            start -= 1
            size += len(self.tokens[ids[start]])
        pieces = [self.tokens[id] for id in ids[start:]]
        spelt = b"".join(pieces) == text and all(piece in self._ids for piece in pieces)
        return ids[start:] if spelt else ()

    def _greedy(self, text: bytes) -> list[int]:
        """The longest token at each point. It stops before a byte that has none."""
        ids, start = [], 0
        while start < len(text):
            prefixes = (text[start : start + size] for size in range(self._longest, 0, -1))
            if not (piece := next(filter(self._ids.__contains__, prefixes), None)):
                break
            ids.append(self._ids[piece])
            start += len(piece)
        return ids
