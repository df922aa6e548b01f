"""A pipeline's `tokenizer` and `model`, for programs that write their own loop."""

import operator
from collections.abc import Iterable
from functools import cached_property

from gateway.errors import RequestError
from gateway.generation import Generation, Sampling
from gateway.model import Model
from gateway.pipeline.config import (
    GenerationConfig,
    ModelConfig,
    read_model_config,
    room_after,
    sampling_fields,
)
from gateway.pipeline.loop_thread import LoopThread
from gateway.text.tokenizer import Tokenizer
from gateway.utils.validation import validate_request

ONE_TOKEN = {"max_tokens": 1, "min_tokens": 0, "n": 1, "best_of": 1, "seed": None}


class TextCodec:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str) -> list[int]:
        """As `generate` reads it: with the BOS token if there is one, and control tokens."""
        return self._tokenizer.read(text)

    def decode(self, ids: Iterable[int]) -> str:
        """Without control tokens."""
        tokenizer, tokens = self._tokenizer, as_ids(ids)
        if problem := tokenizer.unknown_id(tokens):
            raise RequestError(f"ids: {problem}", param="ids")
        return tokenizer.decode(id for id in tokens if id not in tokenizer.control_tokens)


class TokenModel:
    def __init__(self, host: LoopThread, model: Model) -> None:
        self._host = host
        self._model = model
        self._past: tuple[int, ...] = ()

    @cached_property
    def config(self) -> ModelConfig:
        tokenizer = self._model.require_tokenizer("config")
        return read_model_config(self._model.generator.architecture, tokenizer)

    def generate_next_token(
        self, ids: Iterable[int], config: GenerationConfig | None = None
    ) -> int:
        """`ids` are all the tokens so far, or just one, which follows those of the last call."""
        tokens = as_ids(ids)
        tokens = self._past + tokens if len(tokens) == 1 else tokens
        fields = ONE_TOKEN
        if config is not None:
            fields = fields | sampling_fields(config, self._model)
            room_after(len(tokens), config)
        sampling = validate_request(Sampling, fields)
        # A dialect of its own, since plugins' defaults would begin afresh at each token.
        generation = Generation(tokens, sampling=sampling, dialect="token", report_ids=True)
        [token] = [token for delta in self._host.deltas(generation) for token in delta.tokens]
        self._past = tokens
        return token.id

    def reset_n_past(self) -> None:
        """Begin a new sequence."""
        self._past = ()


def as_ids(ids: Iterable[int]) -> tuple[int, ...]:
    """Of a list, an array or a tensor."""
    try:
        return tuple(map(operator.index, ids))
    except TypeError:
        raise RequestError("ids: should be a list of integers.", param="ids") from None
