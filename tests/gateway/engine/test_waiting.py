"""A plugin's coroutine holds up its own request, and no other."""

import asyncio
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from gateway import (
    Choice,
    Delta,
    Generation,
    LogitsProcessor,
    RequestError,
    Sampling,
    current_caller,
)
from gateway.testing.scripted import END, ScriptedRunner, babble, saying
from tests.support.engines import on_tensorrt, way
from tests.support.pages import files_in
from tests.support.plugins import plugin
from tests.support.server import wait_until

GO = {"prompt": "Go", "seed": 1, "max_tokens": 24}


class NoDoubles(LogitsProcessor):
    """Holds each token, and takes back two in a row whose ids are multiples of four."""

    def review_tokens(self, tokens):
        is_bad = len(tokens) > 1 and all(it.id % 4 == 0 for it in tokens[-2:])
        return (2, True) if is_bad else (1, False)


class AwaitedNoDoubles(NoDoubles):
    async def review_tokens(self, tokens):
        await asyncio.sleep(random.choice([0, 0, 0, 0.003]))
        return super().review_tokens(tokens)


def reviewing(**by_stop):
    """A request chooses its reviewer by a stop string, which never comes."""

    def choose(generation):
        kind = by_stop[generation.sampling.stop[0]] if generation.sampling.stop else None
        return kind and kind()

    return {"review": plugin(gateway_logits_processor=choose)}


BOTH = reviewing(NOW=NoDoubles, LATER=AwaitedNoDoubles, NEVER=None)


class Sampler:
    """A third party's search, which knows nothing of waiting."""

    width, draws = 1, True

    def run(self, root, logits, emit):
        choice = Choice(root, 0)
        while True:
            for delta in choice.append(choice.draw(logits), logits):
                emit(delta)
            if choice.branch.finish_reason:
                return
            [logits] = yield [choice.branch]


@pytest.mark.parametrize("seed", range(8))
def test_an_awaited_review_gives_the_reply_of_an_immediate_one(serve, seed):
    chance = random.Random(seed)
    shapes = [{}, {"can_trim": False, "can_save": True, "undo_tokens": 3}, {"window": 8}]
    runner = ScriptedRunner(
        context_length=40,
        tokens=chance.choice([40, 200]),
        sequences=chance.choice([2, 6]),
        **shapes[seed % 3],
    )
    drafter = plugin(gateway_drafter=lambda: lambda ids, count: list(b"abab")[:count])
    extra = (
        BOTH
        | {"a": drafter}
        | ({"b": plugin(gateway_search=lambda: Sampler())} if seed == 7 else {})
    )
    client = serve(runner, extra=extra, model={"deterministic": seed == 6})
    bodies = [
        GO | {"seed": n, "n": 1 if seed == 7 else chance.randint(1, 3), "logprobs": 1}
        for n in range(4)
    ]
    bodies[0] |= {"max_tokens": 38, "logit_bias": {"97": 3, "98": 3}}
    bodies[1] |= (
        {} if seed == 7 else {"guidance_scale": 1.5, "negative_prompt": "N", "max_tokens": 12}
    )

    def ask(stop):
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(lambda it: client.reply(**it, stop=stop)["choices"], bodies))

    assert ask("LATER") == ask("NOW") != ask("NEVER")


def test_it_is_the_same_inside_tensorrt_llm_and_stepped(toy):
    with on_tensorrt(toy(), BOTH) as client:
        for fields, path in (
            ({}, "native"),
            ({"guidance_scale": 2, "negative_prompt": "N"}, "stepped"),
        ):
            body = GO | fields | {"max_tokens": 12, "logit_bias": {"100": 5, "101": 5, "104": 5}}
            assert way(client.post(body | {"stop": "LATER"})) == path
            texts = [client.text(**body, stop=stop) for stop in ("LATER", "NOW", "NEVER")]
            assert texts[0] == texts[1] != texts[2]


class Gate:
    """Awaits a signal from the test, in a review or in a search."""

    def __init__(self):
        self.is_open, self.entered, self.cancelled = threading.Event(), [], []

    async def pass_through(self):
        self.entered.append(current_caller().name)
        try:
            while not self.is_open.is_set():  # noqa: ASYNC110
                await asyncio.sleep(0.002)
        except asyncio.CancelledError:
            self.cancelled.append(True)
            raise
        return 0, False

    def plugin(self, kind):
        gate = self

        class Waiting(LogitsProcessor, Sampler):
            def review_tokens(self, tokens):
                return gate.pass_through() if len(tokens) == 3 else (0, False)

            def run(self, root, logits, emit):
                assert (yield gate.pass_through()) == (0, False)
                yield from super().run(root, logits, emit)

        def hook(generation):
            return Waiting() if generation.sampling.stop else None

        return {"gate": plugin(**{kind: hook})}


on_each_hook = pytest.mark.parametrize("kind", ["gateway_logits_processor", "gateway_search"])


@on_each_hook
@pytest.mark.parametrize("deterministic", [False, True])
def test_others_take_its_only_sequence_meanwhile_and_it_goes_on(serve, kind, deterministic):
    gate = Gate()
    client = serve(
        ScriptedRunner(sequences=1),
        extra=gate.plugin(kind),
        model={"watchdog_seconds": 1, "deterministic": deterministic},
        server={"api_keys": [{"name": "ann", "key": "secret"}]},
    ).with_key("secret")
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.text, **GO, stop="WAIT")
        wait_until(lambda: gate.entered)
        expected = client.text(**GO)
        assert client.text(**GO | {"prompt": "Other"}) != expected
        assert not waiting.done()
        gate.is_open.set()
        assert waiting.result() == expected
    assert gate.entered == ["ann"]


@on_each_hook
def test_a_disconnect_or_the_time_limit_cancels_it(serve, kind):
    gate = Gate()
    client = serve(extra=gate.plugin(kind), limits={"request_seconds": 1})
    with client.unread(**GO, stop="WAIT"):
        wait_until(lambda: gate.entered)
    wait_until(lambda: gate.cancelled)
    assert "request_seconds" in client.error(408, **GO, stop="WAIT")["message"]
    wait_until(lambda: len(gate.cancelled) == 2)
    wait_until(lambda: not client.gateway.models[0].gauges()["running"])


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ValueError(), 500),
        (SystemExit(), 500),
        (asyncio.CancelledError(), 500),
        (RequestError("Later.", status=429, code="busy", retry_after=7), 429),
    ],
    ids=repr,
)
def test_what_it_raises_fails_its_request_and_names_the_plugin(serve, error, status):
    class Failing(LogitsProcessor):
        async def review_tokens(self, tokens):
            raise error

    client = serve(extra=reviewing(FAIL=Failing, NEVER=None))
    response = client.post(GO | {"stop": "FAIL"})
    assert response.status_code == status
    if status == 500:
        assert "The plugin 'review' failed" in response.text
    else:
        assert (response.headers["retry-after"], response.json()["error"]["code"]) == ("7", "busy")
    assert client.text(**GO, stop="NEVER")


def test_a_search_can_catch_what_its_awaitable_raises(serve):
    class Patient:
        width = 1

        def run(self, root, logits, emit):
            try:
                yield asyncio.wait_for(asyncio.sleep(60), 0.01)
            except TimeoutError:
                emit(Delta(text="No answer.", finish_reason="stop"))

    assert serve(extra={"it": plugin(gateway_search=lambda: Patient())}).text(**GO) == "No answer."


def test_the_cookbooks_verifier_asks_the_same_model_and_has_a_sentence_rewritten(serve, tmp_path):
    def script(tokens):
        text = bytes(it for it in tokens if it < 256).decode()
        if "keep the rule?" in text:
            return saying("No" if "$" in text else "Yes")(tokens)
        said = text.removeprefix("Go")
        values = babble(tokens)
        for score, story in ((40, "Hi. $5 now. Bye"), (30, "Hi.\nAsk us. Bye")):
            if story.startswith(said):
                values[[*story.encode(), END][len(said)]] += score + 50
        return values

    (path := tmp_path / "verify.py").write_text(files_in("docs/cookbook.md")["verify.py"])
    client = serve(
        ScriptedRunner(script, sequences=1),
        plugins={"verify": {"path": f"{path}:Verify"}},
        model={"max_requests": 1},
        server={"api_keys": ["secret"]},
    ).with_key("secret")
    body = {"prompt": "Go", "temperature": 0, "max_tokens": 30}
    assert client.text(**body) == "Hi. $5 now. Bye"
    chunks = client.chunks(**body, each_sentence="It names no price.")
    assert "".join(it["choices"][0]["text"] for it in chunks) == "Hi.\nAsk us. Bye"


def test_it_keeps_the_sequences_of_its_finished_choices_reserved_until_it_goes_on(serve):
    gate = Gate()

    class Uneven(LogitsProcessor):
        """Two choices end with their third token, and the last then waits."""

        def apply(self, logits, branch):
            if not len(branch.output):
                self.index = next(indexes)

        def finish_reason(self, token):
            self.count = getattr(self, "count", 0) + 1
            return "stop" if self.index and self.count == 3 else None

        def review_tokens(self, tokens):
            return gate.pass_through() if len(tokens) == 3 and not self.index else (0, False)

    indexes = iter(range(3))
    client = serve(ScriptedRunner(sequences=4, delay=0.002), extra=reviewing(WAIT=Uneven))
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(client.texts, **GO, n=3, stop="WAIT")
        wait_until(lambda: gate.entered)
        others = list(pool.map(lambda it: client.text(**GO | {"prompt": it}), "abc"))
        gate.is_open.set()
        assert (list(map(len, waiting.result())), list(map(len, others))) == ([24, 3, 3], [24] * 3)


def test_plugins_that_each_need_room_for_a_third_lazy_model_do_not_wait_for_each_other(serve):
    both_are_running = asyncio.Barrier(2)

    class Asking(LogitsProcessor):
        async def review_tokens(self, tokens):
            await both_are_running.wait()
            async with client.gateway.generate(Generation("Go", "c", Sampling(max_tokens=1))):
                return 0, False

    lazy = {"lazy": True}
    client = serve(
        others=dict.fromkeys("abc", lazy),
        extra=reviewing(ASK=Asking),
        server={"max_lazy_models": 2},
    )
    with ThreadPoolExecutor() as pool:
        bodies = [GO | {"model": name, "max_tokens": 1, "stop": "ASK"} for name in "ab"]
        assert sorted(it.status_code for it in pool.map(client.post, bodies)) == [200, 400]
