"""The library's `LLM`: a queue, and a worker that schedules, runs and samples one batch a step."""

import inspect
import json
import multiprocessing
import os
import pickle
import threading
import time
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import tensorrt_llm
from tensorrt_llm.kv_cache import KvCache
from tensorrt_llm.llmapi import CompletionOutput, RequestError, RequestOutput, TorchLlmArgs
from tensorrt_llm.samplers import beam_search, sample_batch

# One response can carry several tokens.
STEPS_IN_A_RESPONSE = 2


@dataclass
class LoRARequest:
    lora_name: str
    lora_int_id: int
    lora_path: str


class LLM:
    spare_rows = 10**6
    """The rows of context logits that fit on the GPU beside the KV cache."""

    def __init__(self, model, **arguments):
        if "sampler_type" in arguments and not tensorrt_llm.__version__.startswith("1.2."):
            raise ValueError("LLM got invalid argument: sampler_type")
        self.args = args = TorchLlmArgs(**arguments)
        self.has_cpp_sampler = args.sampler_type == "TRTLLMSampler" or (
            args.sampler_type == "auto" and args.max_beam_width > 1
        )
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype="auto")  # Not args.dtype.
        self.cache = KvCache(args.kv_cache_config, self.model.config)
        self.shared_random = torch.Generator().manual_seed(42)
        is_alone = args.tensor_parallel_size == args.pipeline_parallel_size == 1
        self.is_in_process = is_alone and os.environ.get("TLLM_WORKER_USE_SINGLE_PROCESS") == "1"
        # For the tests: all that was ever asked, each batch, and a way to hang the worker.
        self.requests, self.batches, self.awake = [], [], threading.Event()
        self.awake.set()
        self.queued, self.running, self.is_shut_down = deque(), [], False
        self._child = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._worker = threading.Thread(target=self._work, daemon=True)
        self._worker.start()

    def generate_async(
        self, inputs, sampling_params, lora_request=None, *, streaming=False, cache_salt=None
    ):
        if self.is_shut_down:
            raise RuntimeError("LLM is shutting down")
        assert all(type(token) is int for token in [inputs[0], *inputs])
        if len(inputs) > self.args.max_num_tokens and not self.args.enable_chunked_prefill:
            raise RequestError("The prompt should not exceed max_num_tokens.")
        request = SimpleNamespace(prompt=inputs, params=sampling_params, streaming=streaming)
        request.salt, request.result = cache_salt, RequestOutput(sampling_params)
        request.model = self._adapted(lora_request) if lora_request else self.model
        request.processor = pickle.loads(pickle.dumps(sampling_params.logits_processor))
        request.ids, request.outputs, request.steps = list(inputs), [CompletionOutput()], 0
        self.requests.append(request)
        self.queued.append(request)
        return request.result

    def shutdown(self):
        self.is_shut_down = True
        self.awake.set()
        self._worker.join()
        self._child.shutdown()

    def _adapted(self, lora):
        assert lora.lora_int_id > 0
        model, folder = deepcopy(self.model), Path(lora.lora_path)
        config = json.loads((folder / "adapter_config.json").read_text())
        assert config["r"] <= self.args.lora_config.max_lora_rank
        scale = config["lora_alpha"] / config["r"] ** (0.5 if config["use_rslora"] else 1)
        weights = load_file(folder / "adapter_model.safetensors")
        for key in (key for key in weights if "lora_A" in key):
            layer = model.get_submodule(key.removeprefix("base_model.model.").partition(".lora")[0])
            layer.weight.data += scale * weights[key.replace("lora_A", "lora_B")] @ weights[key]
        return model

    def _work(self):
        while self.awake.wait() and not self.is_shut_down:
            self._admit()
            try:
                with torch.inference_mode():
                    self._step()
            except Exception as error:  # One request's fault fails them all.
                for request in [*self.running]:
                    self._end(request, RequestError(repr(error)))
            if not self.running:
                time.sleep(0.001)

    def _admit(self):
        while self.queued and len(self.running) < self.args.max_batch_size:
            request = self.queued[0]
            if fault := self._fault_in(request):
                request.result.respond(RequestError(fault))
            elif not request.result.was_aborted:  # Or it goes with no last response.
                params, room = request.params, self.args.max_seq_len - len(request.prompt)
                params.max_tokens = min(params.max_tokens, room)
                if not self.cache.reserve(request):
                    return
                request.fed = request.result.cached_tokens = self.cache.reused(request)
                self.running.append(request)
            self.queued.popleft()

    def _fault_in(self, request):
        params, prompt = request.params, request.prompt
        width = params.best_of if params.use_beam_search else 1
        faults = {
            "maxNewTokens must be positive": params.max_tokens <= 0,
            "The beam width is not equal to max_beam_width": width != self.args.max_beam_width,
            "topP must be positive": params.top_p == 0,
            "lengthPenalty must not be negative": (params.length_penalty or 0) < 0,
            "The stop words were not tokenized": params.stop is not None,
            "A token is out of range": max(prompt) >= self.model.config.vocab_size,
            "There is no room in the context": len(prompt) >= self.args.max_seq_len,
        }
        return next(filter(faults.get, faults), None)

    def _step(self):
        if not (batch := self._schedule()):
            return
        self.batches.append([request for request, _ in batch])
        logits, ends = self._forward(batch)
        for index, (request, _) in enumerate(batch):
            if request.processor:  # Its place in the batch is taken for its row.
                self._call_processor(request, logits[index])
        due = [
            (it, logits[end - 1])
            for (it, _), end in zip(batch, ends, strict=True)
            if it.fed == len(it.ids)
        ]
        (beam_search if self.args.max_beam_width > 1 else sample_batch)(self, due)
        for request, _ in due:
            request.steps += 1
            if self.args.cuda_graph_config:  # A replayed graph applies no adapter.
                request.model = self.model
            if request.result.was_aborted:
                for output in request.outputs:
                    output.finish_reason = "cancelled"
            if all(output.finish_reason for output in request.outputs):
                self._end(request, deepcopy(request.outputs))
            elif request.streaming and request.steps % STEPS_IN_A_RESPONSE == 0:
                request.result.respond(deepcopy(request.outputs))

    def _schedule(self):
        """Requests with their counts of tokens. Those still in their prompts come first."""
        decoding = [(each, len(each.ids) - each.fed) for each in self.running if each.steps]
        budget, prefilling = self.args.max_num_tokens - len(decoding), []
        for request in (each for each in self.running if not each.steps):
            count = len(request.ids) - request.fed
            count = min(count, budget) if self.args.enable_chunked_prefill else count
            if 0 < count <= budget:
                prefilling.append((request, count))
                budget -= count
        return prefilling + decoding

    def _forward(self, batch):
        """One request that wants context logits makes every token of the batch give a row."""
        scored = [each for each in self.running if each.params.return_context_logits]
        if sum(len(each.prompt) for each in scored) > self.spare_rows:
            raise torch.OutOfMemoryError("CUDA out of memory")
        wants_all, parts = any(each.params.return_context_logits for each, _ in batch), []
        for request, count in batch:
            request.fed += count
            rows = request.model(torch.tensor([request.ids[: request.fed]])).logits[0].float()
            if request.params.return_context_logits:
                request.result.context_logits = rows[request.result.cached_tokens :]
            parts.append(rows[-max(count, 1) if wants_all else -1 :])
        return torch.cat(parts), torch.tensor([*map(len, parts)]).cumsum(0).tolist()

    def _call_processor(self, request, row):
        assert 4 <= len(inspect.signature(request.processor).parameters) <= 5
        lags = request.steps and not self.args.disable_overlap_scheduler
        arguments = request.processor, row, request.ids[: -1 if lags else None]
        if self.is_in_process:
            _process(*arguments)
        else:
            row[:] = torch.tensor(self._child.submit(_process_apart, *arguments).result())

    def _end(self, request, response):
        self.running = [each for each in self.running if each is not request]
        self.cache.release(request)
        request.result.respond(response)


def _process(processor, row, ids):
    processor(0, row.view(1, 1, -1), [ids], None, None)


def _process_apart(processor, row, ids):
    _process(processor, row := row.clone(), ids)
    return row.tolist()
