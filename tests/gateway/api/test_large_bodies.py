"""Each part of each route's body in turn is made huge, on a server whose memory is capped."""

import json
import os
import random
import resource
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from gateway.testing import ScriptedRunner
from gateway.testing.scripted import PIECES, TOKENIZER, babble
from tests.support.agents import LAMP
from tests.support.plugins import SLOW_BACKEND
from tests.support.process import peak_memory, serving_process
from tests.support.schemas import record, response_format
from tests.support.server import CHAT, COMPLETIONS, user

SEED = int(os.environ.get("FUZZ_SEED", "0"))
ITEMS = 100_000
CALL = {"id": "a", "type": "function", "function": {"name": "lamp", "arguments": "{}"}}
SAMPLING = {"max_tokens": 1, "stop": ["z"], "stop_token_ids": [1], "logit_bias": {"1": 1}}
PARTS = [{"type": "text", "text": "Hi"}]
HISTORY = [*user(PARTS), {"role": "assistant", "tool_calls": [CALL]}, *user("Go")]
BODIES = [
    (COMPLETIONS, {"prompt": [[1]], "guided_choice": ["a"], **SAMPLING}),
    (COMPLETIONS, {"prompt_embeds": [[1, 1]], "structured_outputs": {"regex": "a"}}),
    (CHAT, {"messages": HISTORY, "tools": [LAMP], "max_tokens": 1}),
    (CHAT, {"messages": user("Go"), "max_tokens": 1, "chat_template_kwargs": {"a": 1}}),
    (CHAT, {"messages": user("Go"), "max_tokens": 1, **response_format(record(a={}))}),
    ("/v1/responses", {"input": user("Go"), "max_output_tokens": 1, "text": {}, "include": []}),
    ("/v1/responses", {"input": "Go", "max_output_tokens": 1, "metadata": {"a": "b"}}),
    ("/v1/embeddings", {"input": [[1]]}),
    ("/generate", {"prompt_token_ids": [1], "prompt_embeds": [1, 1], "max_tokens": 1}),
    ("/tokenize", {"messages": user("Go")}),
    ("/detokenize", {"tokens": [1]}),
]


def bloated(value, chance):
    """Copies of the value. In each, another of its parts is huge."""
    is_list = isinstance(value, list)
    own = [*value.values()] if isinstance(value, dict) else value if is_list else []
    item = chance.choice([1.5, 1, "a", None, [], {}, *own[:1] * 3])
    count = ITEMS // (1 + len(json.dumps(item)) // 20)
    kinds = [[item] * count, dict.fromkeys(map(str, range(count)), item)]
    yield kinds[not is_list] if own else chance.choice([*kinds, "a" * 10 * count])
    for key in range(len(value)) if is_list else value if own else ():
        for part in bloated(value[key], chance):
            yield [*value[:key], part, *value[key + 1 :]] if is_list else value | {key: part}


@pytest.mark.slow
def test_no_part_of_any_body_takes_much_memory_or_fails_the_server():
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))

    model = {"source": "m", "backend": "slow", "options": {"delay": 0}}
    config = {"models": {"m": model | {"defaults": {"max_tokens": 1}}}, "plugins": SLOW_BACKEND}
    chance = random.Random(SEED)
    with serving_process(config, preexec_fn=cap) as client, peak_memory(client.process) as memory:
        for path, body in BODIES:
            assert client.http.post(path, json=body).is_success or "embeddings" in path
            for each in bloated(body, chance):
                response = client.http.post(path, content=json.dumps(each))
                assert response.status_code in (200, 400), (path, response.text[:500])
    assert max(memory) - memory[0] < 150e6


@pytest.mark.parametrize("fields", ["stop_token_ids", "logit_bias"])
def test_the_prompts_of_a_batch_share_what_is_built_from_a_long_list(serve, fields):
    ids = range(len(PIECES), 20_000)
    tokenizer = replace(TOKENIZER, pieces=[*PIECES, *(b"" for _ in ids)])
    runner = ScriptedRunner(
        lambda tokens: np.pad(babble(tokens), (0, len(ids)), constant_values=-99),
        tokenizer=tokenizer,
    )
    client = serve(runner)
    value = [*ids] if fields == "stop_token_ids" else dict.fromkeys(ids, 1)

    def peak(count):
        tracemalloc.start()
        try:
            client.reply(prompt=["a"] * count, max_tokens=1, min_tokens=1, **{fields: value})
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(150) - peak(2) < 150 * 40_000
