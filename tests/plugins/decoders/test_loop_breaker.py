import random

import pytest

from gateway.testing import ScriptedRunner, babble
from tests.support.agents import OPENER
from tests.support.server import user


def few_letters(tokens):
    logits = babble(tokens)
    logits[ord("d") :] = -50
    return logits


def first_loop(text, max_pattern_size, min_pattern_size, min_count):
    sizes = range(max(min_pattern_size, 1), max_pattern_size + 1)
    starts = (text[:end] for end in range(1, len(text) + 1))
    return next(
        (
            it
            for it in starts
            if any(len(it) >= n and it.endswith(it[-n:] * min_count) for n in sizes)
        ),
        None,
    )


def test_a_reply_ends_where_its_first_loop_does(serve):
    client, reasons = serve(ScriptedRunner(few_letters)), set()
    for seed in range(30):
        chance, body = random.Random(seed), {"prompt": "aaaa", "max_tokens": 40, "seed": seed}
        asked = {"max_pattern_size": chance.randint(2, 5), "min_pattern_size": chance.randint(0, 2)}
        asked["min_count"] = chance.randint(2, 4)
        whole = client.text(**body)
        [choice] = client.post(body | {"repetition_detection": asked}).json()["choices"]
        loop = first_loop(whole, **asked)
        assert (choice["text"], choice["finish_reason"]) == (
            loop or whole,
            "repetition" if loop else "length",
        )
        reasons.add(choice["finish_reason"])
    assert len(reasons) == 2


def test_a_loop_in_the_thinking_closes_it_and_the_answer_follows(agent):
    client = agent(OPENER)
    script = client.runner.script

    def never_closing(tokens):
        logits = script(tokens)
        logits[ord(" ")] += 200 * (tokens[-1] == ord(","))
        return logits

    client.runner.script = never_closing
    asked = {"max_pattern_size": 8, "min_count": 3}
    client.say("So. hm, hm, hm,</think>Yes", after="<think>\n")
    choice = client.choice(messages=user("Go"), temperature=0, repetition_detection=asked)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Yes", "stop")
    assert client.text(messages=user("Go"), temperature=0, max_tokens=40) != "Yes"


@pytest.mark.parametrize(
    "asked",
    [{"max_pattern_size": 4}, {"min_pattern_size": 2}, {"max_pattern_size": 10**6, "min_count": 2}],
)
def test_bad_settings_are_named(serve, asked):
    assert (
        serve()
        .error(prompt="a", repetition_detection=asked)["param"]
        .startswith("repetition_detection")
    )


def test_an_answer_that_min_tokens_keeps_going_gets_no_closing_marker(agent):
    client = agent(OPENER)
    client.say("So.</think>ababababcdefg", after="<think>\n")
    asked = {"repetition_detection": {"max_pattern_size": 2, "min_count": 3}, "min_tokens": 22}
    assert client.text(messages=user("Go"), temperature=0, **asked) == "ababababcdefg"
