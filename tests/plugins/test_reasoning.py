import json
import random
from itertools import pairwise

import pytest

from tests.support.agents import HERMES, NOTE, OPENER, THINKER, both_ways, template, vocabulary
from tests.support.engines import in_front_of
from tests.support.schemas import record, response_format
from tests.support.server import user

SUM = response_format(record(sum={"const": 43}))
OFF = "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    "tokenizer",
    [vocabulary(), vocabulary(added=["</think>"]), vocabulary(control=["</think>"])],
    ids=["spelt", "added", "control"],
)
@pytest.mark.parametrize(("source", "opened"), [(THINKER, ""), (OPENER, "<think>\n")])
def test_thinking_is_apart_from_the_content_and_a_schema_binds_after_it(
    agent, source, opened, tokenizer
):
    client = agent(source, tokenizer)
    thinking = "<think>\n17 + 26: é.\n</think>".removeprefix(opened)
    client.say(thinking, "\n\nIt is 43.", after=opened, otherwise=b"{")
    assert both_ways(client, stop="+") == ("17 + 26: é.", "It is 43.", [], "stop")
    assert both_ways(client, **SUM) == ("17 + 26: é.", '{"sum": 43}', [], "stop")
    reply = client.reply(messages=user("Go"), temperature=0, logprobs=True)
    counted = reply["usage"]["completion_tokens_details"]["reasoning_tokens"]
    assert counted == len(tokenizer.encode(thinking, control=True))
    assert "".join(it["token"] for it in reply["choices"][0]["logprobs"]["content"]) == "It is 43."
    assert both_ways(client, max_tokens=5)[1:] == ("", [], "length")


def test_a_model_may_skip_its_thinking_but_not_the_answer(agent):
    client = agent(THINKER)
    client.say("A <think> tag")
    assert both_ways(client)[:2] == ("", "A <think> tag")
    client.say('{"sum": 43}')
    assert both_ways(client, **SUM)[:2] == ("", '{"sum": 43}')
    client.say("<think>Hm", otherwise=b"m")
    assert both_ways(client) == ("Hm", "", [], "stop")
    assert both_ways(client, **SUM, max_tokens=5) == ("Hmmm", "", [], "length")


def test_the_name_of_a_channel_is_no_part_of_the_answer(agent):
    tokenizer = vocabulary(control=["<|channel|>", "<|message|>"])
    client = agent("{# <|channel|>analysis<|message|> #}" + HERMES, tokenizer)
    client.say("<|channel|>final<|message|>Hello")
    assert both_ways(client)[:2] == ("", "Hello")


@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_thinking_can_be_turned_off_with_or_without_the_templates_help(agent, off):
    client = agent(THINKER)
    client.say("<think>Hm</think>", after=OFF)
    assert both_ways(client, **off, **SUM)[:2] == ("", '{"sum": 43}')
    client = agent(OPENER)
    client.say("Hm</think>", after="<think>\n", otherwise=b"{")
    assert both_ways(client, **off, **SUM)[:2] == ("", '{"sum": 43}')


def test_a_template_with_no_default_for_its_switch_lets_the_model_think(agent):
    client = agent(THINKER.replace("enable_thinking is false", "not enable_thinking"))
    client.say("<think>Hm</think>Yes")
    assert both_ways(client)[:2] == ("Hm", "Yes")


def test_an_effort_is_the_templates_to_read_or_else_a_budget(agent):
    client = agent(THINKER, plugins={"reasoning": {"budgets": {"low": 4}}})
    client.say("<think>Let me see.</think>")
    assert both_ways(client, reasoning_effort="low")[0] == "Let "
    assert both_ways(client, reasoning_effort="high")[0] == "Let me see."
    client = agent("Effort: {{ reasoning_effort }}." + THINKER)
    both_ways(client, reasoning_effort="low")
    assert client.runner.prompt.startswith("Effort: low.")


def test_no_effort_is_lost_on_a_template_that_knows_only_some(agent):
    def refusal(effort):
        error = client.error(messages=user("Go"), reasoning_effort=effort)
        assert error["param"] == "reasoning_effort"
        return error["message"]

    only_max = "{{ 'Hard.' if reasoning_effort == 'max' }}{{ 'On.' if thinking }}<think>" + HERMES
    client = agent(only_max, plugins={"reasoning": {"budgets": {"low": 4}}})
    client.say("<think>Let me see.</think>")
    assert both_ways(client, reasoning_effort="low")[0] == "Let "
    assert client.runner.prompt.startswith("On.")
    client = agent("{{ raise_exception('No.') if reasoning_effort == 'low' }}" + HERMES)
    assert "no level 'low'" in refusal("low")
    assert "cannot be kept" in refusal("none")
    assert "'medium'" in refusal("some")


def test_a_model_that_does_not_think_refuses_an_effort_unless_it_is_given_markers(agent):
    client = agent(HERMES)
    client.say("(Hm)Yes")
    assert client.error(messages=user("Go"), reasoning_effort="low")["param"] == "reasoning_effort"
    assert both_ways(client, reasoning_effort="none")[:2] == ("", "(Hm)Yes")
    assert both_ways(client, reasoning_effort="low", reasoning_markers=[*"()"])[:2] == ("Hm", "Yes")


@pytest.mark.parametrize(
    ("begun", "expected"),
    [("<think>So", (" far", "good")), ("<think>Hm</think>So", ("", " far</think>good"))],
)
def test_a_message_that_is_continued_may_be_in_mid_thought(agent, begun, expected):
    client = agent(THINKER)
    client.say(" far</think>good", after=f" {begun}")
    messages = [*user("Go"), {"role": "assistant", "content": begun}]
    assert both_ways(client, messages=messages, continue_final_message=True)[:2] == expected


def test_past_thinking_reaches_the_template_under_any_of_its_names(agent):
    client = agent(
        template("", before="{{ messages[1].thinking + messages[1].reasoning_content }}")
    )
    both_ways(
        client, messages=[*user("Go"), {"role": "assistant", "content": "", "reasoning": "Hm"}]
    )
    assert client.runner.prompt.startswith("HmHm")


def test_a_gateway_in_front_passes_the_thinking_on(agent):
    behind = agent(OPENER)
    behind.say("Hm</think>Yes", after="<think>\n")
    with in_front_of(f"{behind.url}/v1") as client:
        assert both_ways(client, reasoning_effort="high")[:2] == ("Hm", "Yes")
        usage = client.reply(messages=user("Go"), temperature=0)["usage"]
        assert usage["completion_tokens_details"]["reasoning_tokens"] == len("Hm</think>")


THOUGHT, ANSWER = "é🦙 </thin <tool_call>\n\n?", "A <tool> \n🦙"
ARGUMENTS = json.dumps({"text": '"}é', "tags": []}, ensure_ascii=False)
CALL = f'<tool_call>\n{{"name": "note", "arguments": {ARGUMENTS}}}\n</tool_call>'
SAID = f"{THOUGHT}\n</think>\n\n{ANSWER}\n{CALL}\n{CALL}".encode()


def test_wherever_tokens_are_cut_the_stream_and_the_whole_reply_are_the_same(agent):
    """The tokens of one width, at each of its offsets, put every boundary inside a token."""
    cuts = [range(offset, len(SAID), width) for width in (2, 3, 5) for offset in range(width)]
    cuts += [sorted(random.Random(seed).sample(range(len(SAID)), 20)) for seed in range(4)]
    ways = [
        [SAID[start:end] for start, end in pairwise([0, *each, None]) if SAID[start:end]]
        for each in cuts
    ]
    tokenizer = vocabulary(words=sorted({it for way in ways for it in way if len(it) > 1}))
    client = agent(OPENER, tokenizer)
    for way in ways:
        client.say(*map(tokenizer.pieces.index, way), after="<think>\n")
        expected = (THOUGHT, ANSWER, [("note", ARGUMENTS)] * 2, "tool_calls")
        assert both_ways(client, tools=[NOTE]) == expected, way


@pytest.mark.parametrize("overshoot", [">Well", ">\n\nWell", '>\n\n\n{"', '>{"x'])
def test_a_token_that_runs_past_a_marker_must_fit_what_follows(agent, overshoot):
    tokenizer = vocabulary(words=[overshoot])
    client, token = agent(THINKER, tokenizer), len(tokenizer.pieces) - 1
    client.say("<think>Hm</think", token, otherwise=b"{")
    assert both_ways(client, **SUM)[:2] == ("Hm", '{"sum": 43}')
    client.say("<tool_call", token)
    assert both_ways(client, tools=[NOTE])[1:3] == (f"<tool_call{overshoot}", [])
    calls = both_ways(client, tools=[NOTE], tool_choice="required")[2]
    assert [name for name, _ in calls] == ["note"]


def test_of_an_effort_and_a_switch_the_requests_beats_the_models(agent):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    for defaults, asked, is_off in [
        ({"reasoning_effort": "high"}, off, True),
        (off, {"reasoning_effort": "high"}, False),
    ]:
        client = agent(THINKER, defaults=defaults)
        client.reply(messages=user("Go"), max_tokens=0, **asked)
        assert bytes(id for id in client.runner.fed if id < 256).endswith(b"\n\n") == is_off
    error = agent(THINKER).error(messages=user("Go"), reasoning_effort="high", **off)
    assert "contradicts" in error["message"]
