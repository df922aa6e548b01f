"""The general path: one call of the model for each sequence, with whatever state it hands back.

Sequences never share a call, so nothing rests on how a model pads or broadcasts. transformers'
RWKV, for one, mixes up the sequences of a batched one-token step.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicLayer

from gateway import Capacity, Feed, Tokenizer
from gateway_torch.runner import TorchRunner
from gateway_torch.states import StateCodec

STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class Pace(Enum):
    """How a model can carry on from its state, fastest first."""

    CHUNKS = "on its own state"
    TOKENS = "on its own state, token by token"
    REREAD = "recomputing it at each step"


class GeneralRunner(TorchRunner):
    def __init__(
        self, model: Any, tokenizer: Tokenizer, capacity: Capacity, threads: int, pace: Pace
    ) -> None:
        super().__init__(model, tokenizer, replace(capacity, can_trim=False), threads)
        self.way = f"one sequence at a time, {pace.value}"
        self._pace = pace
        self._arguments = set(inspect.signature(model.forward).parameters)
        self._states: dict[int, Any] = {}
        self._codec = StateCodec()

    @torch.inference_mode()
    def learn_to_save(self, sequence: int) -> None:
        """From a sequence that holds some tokens."""
        self._codec.allow_classes_of(self._states[sequence])

    @torch.inference_mode()
    def fork(self, source: int, target: int) -> None:
        self._states[target] = copy.deepcopy(self._states[source])

    def release(self, sequence: int) -> None:
        self._states.pop(sequence, None)

    @torch.inference_mode()
    def save(self, sequence: int) -> memoryview:
        return self._codec.pack(self._states[sequence])

    def state_size(self, sequence: int) -> int:
        return self._codec.size(self._states[sequence])

    @torch.inference_mode()
    def restore(self, sequence: int, state: memoryview) -> None:
        self._states[sequence] = self._codec.unpack(state)

    @torch.inference_mode()
    def checkpoint(self, sequence: int) -> memoryview:
        return self._codec.pack(self._states[sequence], self._plain_layers(sequence))

    @torch.inference_mode()
    def roll_back(self, sequence: int, length: int, checkpoint: memoryview) -> None:
        for layer in (layers := self._plain_layers(sequence)):
            layer.keys, layer.values = layer.keys[..., :length, :], layer.values[..., :length, :]
        self._states[sequence] = self._codec.unpack(checkpoint, layers)

    def _plain_layers(self, sequence: int) -> list[Any]:
        """Those that keep every token, and so can be trimmed."""
        [cache] = self._states[sequence].values()
        layers = getattr(cache, "layers", ())
        return [it for it in layers if type(it) is DynamicLayer and it.is_initialized]

    def _logits(self, feeds: Sequence[Feed]) -> Tensor:
        return torch.cat([rows for feed in feeds for rows in self._advance(feed)])

    def _advance(self, feed: Feed) -> list[Tensor]:
        if self._pace is Pace.REREAD:
            history = self._states.setdefault(feed.sequence, [])
            history.append(feed)
            return [self._call(history, feed.logits, use_cache=False)[0]]
        if self._pace is Pace.TOKENS and feed.position:
            return [self._carry_on(_one_of(feed, index)) for index in range(len(feed.tokens))]
        return [self._carry_on(feed)]

    def _carry_on(self, feed: Feed) -> Tensor:
        state = self._states.get(feed.sequence, {})
        if "position_ids" in self._arguments:
            end = feed.position + len(feed.tokens)
            state["position_ids"] = torch.arange(feed.position, end, device=self._device)[None]
        rows, output = self._call([feed], feed.logits, use_cache=True, **state)
        name = next((name for name in STATE_NAMES if output.get(name) is not None), None)
        if name is None:
            raise NotImplementedError("it hands back no state")
        self._states[feed.sequence] = {name: output[name]}
        return rows

    def _call(self, feeds: Sequence[Feed], rows: int, **arguments: Any) -> tuple[Tensor, Any]:
        if "logits_to_keep" in self._arguments:
            arguments["logits_to_keep"] = max(rows, 1)  # 0 would mean all.
        output = self._model(**self._inputs(feeds), **arguments, return_dict=True)
        logits = output["logits"][0]
        return logits[len(logits) - rows :], output


def _one_of(feed: Feed, index: int) -> Feed:
    part = slice(index, index + 1)
    embeddings = None if feed.embeddings is None else feed.embeddings[part]
    logits = int(index >= len(feed.tokens) - feed.logits)
    return Feed(feed.sequence, feed.position + index, feed.tokens[part], logits, embeddings)
