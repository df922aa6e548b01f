"""What the local embedding models and rerankers share: a thread, and batches of texts."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence, Set
from contextlib import aclosing, asynccontextmanager, nullcontext

import numpy as np
from numpy.typing import NDArray

from gateway import (
    Decoding,
    Event,
    GatewayError,
    Generation,
    Generator,
    ModelSettings,
    ModelThread,
    RequestError,
    SettingError,
    Texts,
    Tokenizer,
    Usage,
    Vectors,
)
from gateway_common.own_ids import require_own_ids
from gateway_common.pooling import PoolingConfig
from gateway_common.projection import load_step
from gateway_common.reranker import (
    CHARACTERS_FOR_A_TOKEN,
    PER_DOCUMENT,
    TRUNCATE,
    USUAL_PER_DOCUMENT,
    Pair,
    PairEncoder,
)
from gateway_common.sanity import require_numbers
from gateway_common.sizing import EngineOptions

BATCH_TOKENS = 2048
# Attention's memory grows with the square of this, so more is left for the asking.
DEFAULT_CONTEXT_LIMIT = 8192


class Embedder(Generator):
    """Requests take turns, a batch each. None shares a batch, so other traffic changes no bit."""

    generates = False
    tokenizer: Tokenizer
    separator: tuple[int, ...] = ()
    """What goes between a reranker's query and a document."""

    def __init__(
        self, settings: ModelSettings, sizes: EngineOptions, recipe: PoolingConfig, trained: int
    ) -> None:
        if sizes.cache_tokens:
            raise SettingError(("options", "cache_tokens"), "an embedding model has no cache.")
        if settings.context_length and settings.context_length > trained:
            raise SettingError(("context_length",), f"the model reads at most {trained} tokens.")
        usual = min(recipe.longest or DEFAULT_CONTEXT_LIMIT, trained)
        self._context_length = settings.context_length or usual
        self._batch_tokens = sizes.batch_tokens or BATCH_TOKENS
        self._batch_texts = sizes.max_sequences
        self.embeds, self.reranks = not recipe.reranks, recipe.reranks
        self._recipe, self._steps = recipe, list(map(load_step, recipe.modules))
        self.architecture = {"max_length": self._context_length}
        self._thread = ModelThread(settings)
        self._flex_turn = asyncio.Lock()  # All flex requests together take one turn.

    @abstractmethod
    def embed(self, batch: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        """A row for each. The first is the longest. A reranker gets `Pair`s, and gives logits."""

    def check_weights(self) -> None:
        try:
            require_numbers(self._thread.submit(self._vectors, [Pair([0])]).result())
        except BaseException:
            self._thread.shutdown()
            raise

    async def claims(self, generation: Generation) -> Set[str]:
        return generation.fields.keys() & {TRUNCATE, PER_DOCUMENT}

    @asynccontextmanager
    async def generate(
        self, generation: Generation, decoding: Decoding
    ) -> AsyncIterator[AsyncIterator[Event]]:
        assert isinstance(generation.prompt, Texts)
        texts, cuts = generation.prompt, generation.native
        if self.reranks:
            if generation.dialect == "rerank_v2":
                cuts = {PER_DOCUMENT: USUAL_PER_DOCUMENT}
            pairs = PairEncoder(self.tokenizer, self.separator, self._context_length)
            inputs, starts = await asyncio.to_thread(pairs.encode, texts, cuts)
        else:
            inputs, starts = await asyncio.to_thread(self._encode, texts, cuts.get(TRUNCATE)), []
        async with aclosing(self._events(inputs, starts, is_flex=generation.is_flex)) as events:
            yield events

    def close(self) -> None:
        self._thread.shutdown()

    def _vectors(self, batch: Sequence[Sequence[int]]) -> NDArray[np.float32]:
        rows = self.embed(batch)
        for step in self._steps:
            rows = step(rows)
        return rows[:, : self._recipe.dimensions]

    def _read(self, text: str) -> list[int]:
        text = self._recipe.prompt + text
        return self.tokenizer.read(text.lower() if self._recipe.lowercases else text)

    async def _events(
        self, inputs: list[Sequence[int]], starts: list[int], *, is_flex: bool
    ) -> AsyncGenerator[Event, None]:
        """`starts` has the first window of each document, which gets the score of its best."""
        run, found = asyncio.get_running_loop().run_in_executor, dict[int, NDArray[np.float32]]()
        for places in self._batches(inputs):
            async with self._flex_turn if is_flex else nullcontext():
                rows = await run(self._thread, self._vectors, [inputs[at] for at in places])
            if not np.isfinite(rows).all():
                raise GatewayError("The model's vectors are not numbers. Try a wider precision.")
            found.update(zip(places, rows, strict=True))
        rows = np.stack([found[at] for at in range(len(inputs))])
        if self.reranks:
            rows = np.exp(-np.logaddexp(0, -np.maximum.reduceat(rows, starts)))  # The sigmoid.
        yield Vectors(rows)
        yield Usage(sum(map(len, inputs)))

    def _batches(self, inputs: list[Sequence[int]]) -> Iterator[list[int]]:
        """Texts of like length go together, so that little is spent on padding."""
        order, start = sorted(range(len(inputs)), key=lambda at: -len(inputs[at])), 0
        while start < len(order):
            fitting = self._batch_tokens // len(inputs[order[start]])
            yield order[start : (start := start + min(max(fitting, 1), self._batch_texts))]

    def _encode(self, texts: Texts, most: int | None) -> list[Sequence[int]]:
        inputs: list[Sequence[int]] = []
        most = self._context_length if most == -1 else most
        for at, given in enumerate(texts.inputs):
            param = f"input[{at}]" if len(texts.inputs) > 1 else "input"
            if given and not isinstance(given, str):
                require_own_ids(given, self.tokenizer, param)
            if most:
                given = self._cut(given, most)
            if isinstance(given, str):
                if self.tokenizer.exceeds(given, self._context_length):
                    raise self._wrong_length(param, f"{len(given)} characters")
                inputs.append(self._read(given))
            else:
                inputs.append(given)
            # A tokenizer may have added tokens for which the model has no embedding.
            if problem := self.tokenizer.unknown_id(inputs[-1]):
                raise RequestError(f"{param}: {problem}", param=param)
            if not 0 < len(inputs[-1]) <= self._context_length:
                raise self._wrong_length(param, f"{len(inputs[-1])} tokens")
        return inputs

    def _cut(self, given: str | tuple[int, ...], most: int) -> str | tuple[int, ...]:
        """A text keeps the tokens that close it. Only its start is tokenised, however long."""
        suffix = self.tokenizer.prompt_suffix
        if most <= len(self.tokenizer.prompt_prefix + suffix):
            raise RequestError(f"{TRUNCATE}: it leaves no room for text.", param=TRUNCATE)
        if isinstance(given, str):
            ids = self._read(given[: CHARACTERS_FOR_A_TOKEN * self._context_length])
        else:
            ids = list(given)
        return (*ids[: most - len(suffix)], *suffix) if len(ids) > most else given

    def _wrong_length(self, param: str, size: str) -> RequestError:
        message = f"{param} has {size}, and this model reads 1 to {self._context_length} tokens."
        if size != "0 tokens":
            message += f" To cut it, send `{TRUNCATE}: -1`, or set that in the model's `defaults`."
        return RequestError(message, param=param, code="context_length_exceeded")
