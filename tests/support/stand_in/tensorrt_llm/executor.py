"""The library's `LLM`: a queue, and a worker that steps a batch of requests."""

import threading
import time
from collections import deque
from copy import deepcopy
from types import SimpleNamespace

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tensorrt_llm.llmapi import KvCacheConfig, RequestError, RequestOutput
from tensorrt_llm.samplers import beam_search, sample

ARGUMENTS = {
    **dict.fromkeys(["revision", "tokenizer_revision", "max_seq_len", "guided_decoding_backend"]),
    **dict.fromkeys(["tensor_parallel_size", "pipeline_parallel_size", "max_beam_width"], 1),
    **dict.fromkeys(["trust_remote_code", "enable_chunked_prefill"], False),
    **dict.fromkeys(["dtype", "sampler_type"], "auto"),
    "max_batch_size": 8,
    "max_num_tokens": 8192,
    "kv_cache_config": KvCacheConfig(),
}
# One response can carry several tokens.
STEPS_IN_A_RESPONSE = 2


class LLM:
    def __init__(self, model, **arguments):
        for name in arguments.keys() - ARGUMENTS.keys():
            raise ValueError(f"LLM got invalid argument: {name}")
        self.args = SimpleNamespace(**ARGUMENTS | arguments)
        self.has_cpp_sampler = self.args.sampler_type == "TRTLLMSampler" or (
            self.args.sampler_type == "auto" and self.args.max_beam_width > 1
        )
        self.tokenizer = AutoTokenizer.from_pretrained(model)
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        self.shared_random = torch.Generator().manual_seed(42)
        # For the tests: all that was ever asked, and a way to hang the worker.
        self.requests, self.awake = [], threading.Event()
        self.awake.set()
        self.queued, self.running = deque(), []
        self._blocks, self.is_shut_down = set(), False
        self._worker = threading.Thread(target=self._work, daemon=True)
        self._worker.start()

    def generate_async(self, inputs, sampling_params, *, streaming=False, cache_salt=None):
        if self.is_shut_down:
            raise RuntimeError("LLM is shutting down")
        assert all(type(token) is int for token in [inputs[0], *inputs])
        if len(inputs) > self.args.max_num_tokens and not self.args.enable_chunked_prefill:
            raise ValueError("The prompt should not exceed max_num_tokens.")
        request = SimpleNamespace(prompt=inputs, params=sampling_params, streaming=streaming)
        request.salt, request.result = cache_salt, RequestOutput(sampling_params.n)
        self.requests.append(request)
        self.queued.append(request)
        return request.result

    def shutdown(self):
        self.is_shut_down = True
        self.awake.set()
        self._worker.join()

    def _work(self):
        while self.awake.wait() and not self.is_shut_down:
            while self.queued and len(self.running) < self.args.max_batch_size:
                self._admit(self.queued.popleft())
            try:
                with torch.no_grad():
                    self.running = [request for request in self.running if self._step(request)]
            except Exception as error:  # One request's fault in the sampler fails them all.
                for request in self.running:
                    request.result.respond(RequestError(repr(error)))
                self.running = []
            if not self.running:
                time.sleep(0.001)

    def _admit(self, request):
        params, prompt = request.params, request.prompt
        if request.result.was_aborted:
            return  # With no last response.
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
        if fault := next(filter(faults.get, faults), None):
            request.result.respond(RequestError(fault))
            return
        params.max_tokens = min(params.max_tokens, self.args.max_seq_len - len(prompt))
        request.result.cached_tokens = self._reuse(prompt, request.salt)
        request.steps = enumerate((beam_search if width > 1 else sample)(self, request), 1)
        self.running.append(request)

    def _reuse(self, prompt, salt):
        config = self.args.kv_cache_config
        size = config.tokens_per_block
        blocks = {(salt, *prompt[:end]) for end in range(size, len(prompt), size)}
        found = len(blocks & self._blocks) * size if config.enable_block_reuse else 0
        self._blocks |= blocks
        return found

    def _step(self, request):
        """Whether the request goes on."""
        count, outputs = next(request.steps)
        if request.result.was_aborted:
            for output in outputs:
                output.finish_reason = "cancelled"
        ended = all(output.finish_reason for output in outputs)
        if ended or (request.streaming and count % STEPS_IN_A_RESPONSE == 0):
            request.result.respond(deepcopy(outputs))
        return not ended
