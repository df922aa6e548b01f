"""Plugins inside the engine, on the stand-in. The torch backend gives the expected values."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from pydantic import create_model

from gateway import LogitsProcessor
from gateway_tensorrt_llm.turns import Turns
from tests.support.agents import LAMP, THINKER
from tests.support.engines import on_tensorrt, standing_in, way
from tests.support.plugins import plugin
from tests.support.schemas import record, response_format
from tests.support.server import Client, float32, running, user, wait_until

SEEDED = {"prompt": "Go on, go on", "seed": 7, "max_tokens": 30}
OPTIONS = [
    {"temperature": 0},
    {"top_p": 0.8},
    {"min_p": 0.1},
    {"repetition_penalty": 1.4},
    {"presence_penalty": 0.5, "frequency_penalty": 0.3},
    {"logit_bias": {"97": 4, "257": 3}},
    {"min_tokens": 9},
    {"stop": ["a", "z"]},
    {"n": 2},
    {"best_of": 3},
    {"rota": 3},
    response_format(record(a={"enum": ["x", "yy"]}, b={"type": "boolean"})),
]
COMPLETION_OPTIONS = [{"logprobs": 2}, {"echo": True}]
CHAT_OPTIONS = [{"logprobs": True}, {"tools": [LAMP], "tool_choice": "required"}]


class Rota(LogitsProcessor):
    """Keeps state in `apply`, as a third party's may, so one call too many changes the text."""

    def __init__(self, fields):
        self.period, self.fails_at, self.calls = fields["rota"], fields.get("fails_at"), 0

    def apply(self, logits, branch):
        self.calls += 1
        if self.calls == self.fails_at:
            raise ValueError("Too many.")
        logits[self.calls % self.period :: self.period] -= 5


PLUGINS = {
    "rota": plugin(
        gateway_request_fields=lambda: create_model("Fields", rota=(int, 0), fails_at=(int, 0)),
        gateway_logits_processor=lambda generation: (
            Rota(generation.fields) if "rota" in generation.fields else None
        ),
    )
}
SETTINGS = {"chat_template": THINKER}


@pytest.fixture(scope="module")
def client(toy):
    with on_tensorrt(toy(), PLUGINS, SETTINGS, max_num_tokens=16) as client:
        yield client


@pytest.fixture(scope="module")
def local(toy):
    model = float32(toy(), "torch") | SETTINGS | {"defaults": {"prompt_lookup": False}}
    with running({"models": {"m": model}}, PLUGINS) as client:
        yield client


def flattened(value):
    """Without the calls' ids, which are random."""
    if isinstance(value, dict):
        value = [(key, each) for key, each in sorted(value.items()) if key != "id"]
    if isinstance(value, list | tuple):
        return [leaf for each in value for leaf in flattened(each)]
    return [value]


def assert_same(reply, expected):
    found, wanted = (flattened(each["choices"]) for each in (reply, expected))
    assert found == pytest.approx(wanted, abs=1e-3)
    assert reply["usage"]["total_tokens"] == expected["usage"]["total_tokens"]


@pytest.mark.parametrize("seed", range(25))
def test_any_request_takes_one_request_a_choice_and_equals_torch(client, local, seed):
    chance = random.Random(seed)
    text, is_chat = "".join(chance.choices("abc ", k=chance.randint(1, 60))), seed % 2
    body = {"messages": user(text)} if is_chat else {"prompt": text}
    for options in OPTIONS + (CHAT_OPTIONS if is_chat else COMPLETION_OPTIONS):
        body |= options if chance.random() < 0.3 else {}
    body |= {"seed": seed, "max_tokens": 30}
    client.llm.requests.clear()
    response = client.post(body)
    assert way(response) == "native"
    assert_same(response.json(), local.reply(**body))
    scores_prompt = "echo" in body and "logprobs" in body
    assert len(client.llm.requests) == body.get("best_of", body.get("n", 1)) + scores_prompt


@pytest.mark.parametrize("fields", [{"rota": 3, "n": 2}, {"temperature": 0, "logprobs": 1}])
def test_a_long_reply_goes_on_in_further_requests(client, local, monkeypatch, fields):
    monkeypatch.setattr("gateway_tensorrt_llm.abilities.SEGMENT_TOKENS", 7)
    client.llm.requests.clear()
    body = SEEDED | fields | {"ignore_eos": True}
    assert_same(client.reply(**body), local.reply(**body))
    assert len(client.llm.requests) == 5 * body.get("n", 1)


def together(client, *bodies):
    """The responses to requests that the library finds in its queue at once."""
    client.llm.requests.clear()
    client.llm.awake.clear()
    with ThreadPoolExecutor(len(bodies)) as pool:
        responses = [pool.submit(client.post, body) for body in bodies]
        wait_until(lambda: client.gateway.models[0].load == len(bodies) and client.llm.queued)
        client.llm.awake.set()
    return [each.result() for each in responses]


@pytest.mark.parametrize("fails_at", [1, 5])
def test_a_plugins_error_ends_its_own_request_alone(client, local, fails_at):
    bodies = SEEDED | {"rota": 2}, SEEDED | {"rota": 2, "fails_at": fails_at, "ignore_eos": True}
    good, bad = together(client, *bodies)
    assert_same(good.json(), local.reply(**bodies[0]))
    assert "'rota' failed with ValueError" in bad.json()["error"]["message"]


def test_scoring_never_shares_a_batch_with_a_processor_or_with_other_scoring(client, local):
    scoring = {"prompt": "a" * 40, "echo": True, "logprobs": 0, "max_tokens": 0}
    bodies = [SEEDED, scoring, SEEDED | {"seed": 8}, scoring, SEEDED | {"seed": 9}]
    for response, body in zip(together(client, *bodies), bodies, strict=True):
        assert_same(response.json(), local.reply(**body))
    for batch in client.llm.batches:
        assert len(batch) == 1 or not any(it.params.return_context_logits for it in batch)


def test_a_client_that_does_not_read_holds_up_no_scoring(client):
    client.llm.requests.clear()
    with closing(Client(client.url)) as other, other.unread(**SEEDED, stream=True):
        wait_until(lambda: client.llm.requests)
        assert client.choice(prompt="Go on", echo=True, logprobs=0, max_tokens=0)["logprobs"]


def _wrong_rows(patch):
    from tensorrt_llm import executor

    def process(processor, row, ids, real=executor._process):
        real(processor, row.mul_(0.5), ids)

    patch.setattr(executor, "_process", process)


def _overlap_stays_on(patch):
    from tensorrt_llm import executor

    def arguments(real=executor.TorchLlmArgs, **given):
        return real(**given | {"disable_overlap_scheduler": False})

    patch.setattr(executor, "TorchLlmArgs", arguments)


def _another_process(patch):
    patch.setenv("TLLM_WORKER_USE_SINGLE_PROCESS", "0")


@pytest.mark.parametrize("fault", [_wrong_rows, _overlap_stays_on, _another_process])
def test_a_library_that_fails_the_check_is_stepped(toy, local, caplog, fault):
    with standing_in(), pytest.MonkeyPatch.context() as patch:
        fault(patch)
        with on_tensorrt(toy()) as client:
            response = client.post(SEEDED)
    assert "Plugins cannot run inside TensorRT-LLM" in caplog.text
    assert way(response) == "stepped"
    assert_same(response.json(), local.reply(**SEEDED))


@pytest.mark.parametrize("seed", range(5))
def test_kinds_never_run_together_and_none_starves(seed):
    chance, turns, inside, overtaken = random.Random(seed), Turns(), [], []

    async def take(kind):
        for _ in range(20):
            before = len(overtaken)
            async with turns.take(kind):
                assert set(inside) <= {kind}
                assert len(overtaken) - before < 16
                inside.append(kind)
                overtaken.append(kind)
                for _ in range(chance.randint(1, 5)):
                    await asyncio.sleep(0)
                inside.remove(kind)

    async def run():
        await asyncio.gather(*map(take, "aaaaaabb"))

    asyncio.run(run())
    assert len(overtaken) == 160
