"""The general path: the model runs on whatever state it hands back, kept for each sequence.

Sequences share a call only where a trial has shown that the model pads and broadcasts correctly.
transformers' RWKV, for one, mixes up the sequences of a batched one-token step.
"""

import copy
import inspect
from collections.abc import Sequence
from dataclasses import replace
from enum import Enum
from typing import Any, Self

import torch
from torch import Tensor
from transformers import DynamicLayer

from gateway import Capacity, Feed, Tokenizer
from gateway_common.passes import decoding_together
from gateway_torch.runner import TorchRunner
from gateway_torch.stacking import can_stack, stack, unstack
from gateway_torch.states import StateCodec

STATE_NAMES = ("cache", "past_key_values", "cache_params", "state")


class StepMode(Enum):
    """How a model can carry on from its state, fastest first."""

    CHUNKS = "on its own state"
    TOKENS = "on its own state, token by token"
    REREAD = "recomputing it at each step"


class GeneralRunner(TorchRunner):
    def __init__(
        self, model: Any, tokenizer: Tokenizer, capacity: Capacity, threads: int, mode: StepMode
    ) -> None:
        super().__init__(model, tokenizer, replace(capacity, can_trim=False), threads)
        self.way = f"one sequence at a time, {mode.value}"
        self._mode, self._stacks = mode, False
        self._arguments = set(inspect.signature(model.forward).parameters)
        self._states: dict[int, Any] = {}
        self._codec = StateCodec()

    def decode_together(self) -> Self:
        self._stacks, self.way = True, f"decoding its sequences together, {self._mode.value}"
        return self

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
        rows: dict[int, list[Tensor]] = {}
        for group in decoding_together(feeds) if self._stacks else ():
            for feed, row in zip(group, self._step_together(group), strict=True):
                rows[feed.sequence] = [row[: feed.logits]]
        parts = (rows.get(feed.sequence) or self._advance(feed) for feed in feeds)
        return torch.cat([each for part in parts for each in part])

    def _step_together(self, feeds: list[Feed]) -> Tensor:
        [name] = self._states[feeds[0].sequence]
        caches = [self._states[feed.sequence][name] for feed in feeds]
        if not can_stack(caches[0]):
            raise NotImplementedError("its states cannot be stacked")
        positions = torch.tensor([[feed.position] for feed in feeds], device=self._device)
        distances = torch.arange(feeds[-1].position, -1, -1, device=self._device)
        arguments = {key: it.transpose(0, 1) for key, it in self._inputs(feeds).items()}
        arguments |= {name: stack(caches), "attention_mask": (distances <= positions).long()}
        if "position_ids" in self._arguments:
            arguments["position_ids"] = positions
        output = self._model(**arguments, use_cache=True, return_dict=True)
        unstack(output[name], caches, [feed.position + 1 for feed in feeds])
        rows: Tensor = output["logits"]
        return rows

    def _advance(self, feed: Feed) -> list[Tensor]:
        if self._mode is StepMode.REREAD:
            history = self._states.setdefault(feed.sequence, [])
            history.append(feed)
            return [self._call(history, feed.logits, use_cache=False)[0]]
        if self._mode is StepMode.TOKENS and feed.position:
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
