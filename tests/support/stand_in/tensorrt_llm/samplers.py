"""What the library's two samplers do with a request, and what they silently leave out."""

import json

import numpy as np
import torch
from llguidance import LLMatcher, grammar_from
from llguidance.hf import from_tokenizer
from transformers import TopKLogitsWarper, TopPLogitsWarper

from tensorrt_llm.llmapi import CompletionOutput, Logprob


def sample_batch(llm, batch):
    """Appends a token to each request, from its row of logits."""
    counts = [request.params.logprobs for request, _ in batch]
    if any(counts) and not llm.has_cpp_sampler:
        max(counts)  # It takes the most that any request wants, and None is a TypeError.
    for request, row in batch:
        _sample(llm, request, row)


def _sample(llm, request, row):
    params, [output] = request.params, request.outputs
    assert params.n == 1, "The stand-in has one sequence for each request."
    if not request.steps:
        own_random = torch.Generator().manual_seed(params.seed or 0)
        request.random = own_random if llm.has_cpp_sampler else llm.shared_random
        request.matcher = _matcher(llm, params.guided_decoding)
        if params.return_generation_logits:
            output.generation_logits = row[None].clone()
    logits = _process(llm, params, row.clone(), request.ids, request.matcher)
    request.ids.append(token := _draw(params, logits, request.random))
    if params.logprobs:
        scores = logits.log_softmax(-1)
        best = [token] if llm.has_cpp_sampler else scores.topk(params.logprobs).indices.tolist()
        output.logprobs.append({id: Logprob(scores[id].item(), best.index(id) + 1) for id in best})
    is_end = token == params.end_id and not params.ignore_eos
    is_stop = token in (params.stop_token_ids or ())
    is_cut = is_end if llm.has_cpp_sampler else False
    if not (is_cut or (is_stop and not params.include_stop_str_in_output)):
        output.token_ids.append(token)
    if is_end or is_stop:
        output.finish_reason = "stop"
    elif len(output.token_ids) == params.max_tokens:
        output.finish_reason = "length"
    elif request.matcher:
        assert request.matcher.consume_token(token), request.matcher.get_error()


def beam_search(llm, batch):
    """Each response replaces the one before."""
    for request, _ in batch:
        partial = [CompletionOutput([0]) for _ in range(request.params.n)]
        request.outputs = partial if request.steps < 2 else _beams(llm, request)


def _beams(llm, request):
    params, prompt = request.params, torch.tensor([request.prompt])
    ends = [*([] if params.ignore_eos else [params.end_id]), *(params.stop_token_ids or ())]
    early_stopping = {0: False, 1: True, None: True}.get(params.early_stopping, "never")
    rows = llm.model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        num_beams=params.best_of,
        num_return_sequences=params.n,
        max_new_tokens=params.max_tokens,
        length_penalty=params.length_penalty or 0.0,
        early_stopping=early_stopping,
        eos_token_id=ends or [llm.model.config.vocab_size],
        pad_token_id=params.end_id,
        do_sample=False,
    )
    outputs = []
    for tokens in rows[:, prompt.shape[1] :].tolist():
        end = next((at for at, token in enumerate(tokens) if token in ends), None)
        if end is not None:
            tokens = tokens[: end + (tokens[end] != params.end_id)]
        outputs.append(CompletionOutput(tokens, [], "length" if end is None else "stop"))
    return outputs


def _matcher(llm, guide):
    if not guide or not llm.args.guided_decoding_backend:
        return None
    assert llm.tokenizer.is_fast, "Its llguidance needs a fast tokenizer."
    if guide.json is not None:
        schema = json.loads(guide.json) if isinstance(guide.json, str) else guide.json
        grammar = LLMatcher.grammar_from_json_schema(schema)
    elif guide.regex is not None:
        grammar = LLMatcher.grammar_from_regex(guide.regex)
    else:
        grammar = grammar_from("grammar", guide.grammar)
    return LLMatcher(from_tokenizer(llm.tokenizer), grammar)


def _process(llm, params, logits, ids, matcher):
    if matcher:
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        logits[np.unpackbits(~mask, count=len(logits), bitorder="little").view(bool)] = -torch.inf
    if params.embedding_bias is not None:
        assert llm.has_cpp_sampler, "The default sampler fails if others in the batch have none."
        logits += torch.as_tensor(params.embedding_bias)
    if llm.has_cpp_sampler:
        counted = torch.tensor(ids[params.prompt_ignore_length or 0 :], dtype=torch.long)
        seen, counts = counted.unique(return_counts=True)
        factor = params.repetition_penalty or 1
        logits[seen] = torch.where(logits[seen] > 0, logits[seen] / factor, logits[seen] * factor)
        logits[seen] -= (params.presence_penalty or 0) + (params.frequency_penalty or 0) * counts
    return logits


def _draw(params, logits, random):
    if params.greedy:
        return int(logits.argmax())
    logits = logits[None] / (params.temperature or 1)
    if params.top_k:
        logits = TopKLogitsWarper(params.top_k)(None, logits)
    if (params.top_p or 1) < 1:
        logits = TopPLogitsWarper(params.top_p)(None, logits)
    return int(torch.multinomial(logits[0].softmax(-1), 1, generator=random))
