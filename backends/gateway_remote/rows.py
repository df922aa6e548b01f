"""One step over the network: the likeliest tokens after a prompt, as a row of logits."""

from collections import Counter, deque

from gateway import Decoding, Generation, Token, Tokenizer, TopLogits, UnsupportedError
from gateway_remote import token_events
from gateway_remote.detection import Peer
from gateway_remote.upstream import Upstream
from gateway_remote.wire import UNKNOWN_ID, Chunk, Logprobs

REPLACEMENT = "\ufffd".encode()


class Rows:
    def __init__(self, upstream: Upstream, tokenizer: Tokenizer) -> None:
        self._upstream = upstream
        self._tokenizer = tokenizer
        counts = Counter(tokenizer.pieces)
        self._ids = {
            piece: id
            for id, piece in enumerate(tokenizer.pieces)
            if counts[piece] == 1 and piece and REPLACEMENT not in piece
        }
        self._letter = tokenizer.encode("a", control=False)[0]
        self._sent = deque[int](maxlen=4096)

    def check(self, generation: Generation, decoding: Decoding, peer: Peer) -> None:
        """Refuses, before it begins, what the server's top logprobs cannot serve exactly."""
        sampling, most = generation.sampling, peer.profile.top_logprobs
        if decoding.processors or not decoding.search:
            raise UnsupportedError(decoding.param, "a logits processor needs every logit")
        if not peer.profile.takes_ids:
            raise UnsupportedError(decoding.param, "a search needs a server that takes token ids")
        if generation.report_prompt and generation.logprobs is not None:
            raise UnsupportedError("echo", "a prompt cannot be scored under this search")
        if (generation.logprobs or 0) > most:
            raise UnsupportedError("logprobs", f"the server reports at most {most} tokens")
        # Each branch that ends gives its place to a runner-up.
        width = decoding.search.width
        needed = width + max(len(self._tokenizer.ending(sampling)), width if sampling.stop else 0)
        if needed > most:
            raise UnsupportedError(
                "best_of" if sampling.best_of else "n",
                f"a width of {width} needs the {needed} likeliest tokens at each step, and the "
                f"server reports {most}",
            )

    async def read(self, peer: Peer, tokens: list[int], scope: str) -> TopLogits:
        profile, most = peer.profile, peer.profile.top_logprobs
        body = {"model": peer.model, "prompt": tokens, "max_tokens": 1, "temperature": 0}
        body |= {**profile.when_stepping, **profile.salted(scope)}
        if scope and not profile.takes_salt and hash((scope, *tokens[:-1])) not in self._sent:
            body |= profile.uncached  # Only a search's later steps reuse a prefix: their own.
        self._sent.append(hash((scope, *tokens)))
        if token_events.FIELD in profile.honours:
            body[token_events.FIELD] = {"logprobs": most}
        else:
            body["logprobs"] = most
        if profile.hides_partial_tokens:  # The bias does not show in the logprobs.
            body["logit_bias"] = {str(self._letter): 100}
        async with self._upstream.call("completions", body) as response:
            content = await self._upstream.read(response)
        try:
            [choice] = Chunk.model_validate_json(content).choices
            events = [each.token() for each in choice.token_events or ()]
            [token] = events or Logprobs.model_validate(choice.logprobs).read()
            return self._row(token.top, most)
        except ValueError as error:
            raise self._upstream.failure("left out the logprobs", type(error).__name__) from None

    def _row(self, top: tuple[Token, ...], asked: int) -> TopLogits:
        known: dict[int, float] = {}
        ceiling = min(token.logprob or 0 for token in top)
        for token in top:
            if (id := self._identify(token)) is not None:
                known[id] = token.logprob or 0
            elif len(top) < asked:  # Tokens that are spelt alike have hidden each other.
                ceiling = 0
            else:
                ceiling = max(ceiling, token.logprob or 0)
        return TopLogits(known, ceiling)

    def _identify(self, token: Token) -> int | None:
        if token.id == UNKNOWN_ID:
            return self._ids.get(token.bytes)
        pieces = self._tokenizer.pieces
        if not 0 <= token.id < len(pieces) or token.bytes not in (pieces[token.id], b""):
            raise self._upstream.failure("has another tokenizer than `options.tokenizer`", token.id)
        return token.id
