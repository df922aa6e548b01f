"""Any conversation suits any template. `python -m checks.templates` has the real ones."""

import json
import random

import pytest

from gateway import Chat
from gateway.text.template import ChatTemplate
from tests.support.agents import HERMES, HERMES_CALL, template
from tests.support.conversations import WORD, lost_words, random_chat
from tests.support.server import user
from tests.support.templates.prompts import ours, theirs


def refusing(condition):
    return f"{{% for m in messages %}}{{{{ raise_exception('No.') if {condition} }}}}{{% endfor %}}"


def leaving_out(condition):
    return HERMES.replace("for m in messages", f"for m in messages if not ({condition})")


TURNS = (
    "{% for m in messages if m.role in ('user', 'assistant') and not m.tool_calls %}"
    "{{ raise_exception('No.') if (m.role == 'user') != (loop.index0 % 2 == 0) }}{% endfor %}"
)
CUT = "m.content.split('</think>')[-1] if m.role == 'assistant' else m.content"
QUIRKS = {
    "one instruction": refusing("m.role == 'system' and not loop.first") + HERMES,
    "drops later instructions": leaving_out("m.role == 'system' and m is not sameas messages[0]"),
    "drops all instructions": leaving_out("m.role == 'system'"),
    "takes turns": TURNS + refusing("m.role == 'system' and not loop.first") + HERMES,
    "only two roles": TURNS + refusing("m.role not in ('user', 'assistant')") + template(""),
    "one call": refusing("m.tool_calls and m.tool_calls | length > 1") + HERMES,
    "short ids": refusing("m.tool_call_id and m.tool_call_id | length != 9") + HERMES,
    "named results": refusing("m.role == 'tool' and not m.name") + HERMES,
    "drops text beside calls": HERMES.replace("m.content", "m.content if not m.tool_calls"),
    "arguments as text": template(HERMES_CALL.replace("f.arguments | tojson", "'' + f.arguments")),
    "content as parts": HERMES.replace("m.content", "m.content[0]['text'] + ''"),
    "cuts at a tag": HERMES.replace("m.content", CUT),
    "cuts all but the last": HERMES.replace(
        "m.content", f"m.content if loop.revindex < 3 else ({CUT})"
    ),
    "cuts after thinking": HERMES.replace(
        "m.content", f"({CUT}) if m.reasoning_content else m.content"
    ),
    "cuts, and knows no tools": "{% for m in messages %}{{ m.role }}: {{ "
    + CUT
    + " }}<end>{% endfor %}",
    "tools beside the user": "{% if 'user' not in messages | map(attribute='role') %}"
    "{% set tools = none %}{% endif %}" + HERMES,
    "needs thinking": refusing("m.role == 'assistant' and m.thinking is undefined") + HERMES,
}


@pytest.mark.parametrize("quirk", QUIRKS)
def test_no_word_of_a_conversation_is_lost_or_moved(agent, quirk):
    client = agent(QUIRKS[quirk])
    for seed in range(60):
        chat = random_chat(random.Random(seed))
        prompt = ours(client, "default", chat)
        assert prompt, chat
        assert not lost_words(chat, prompt), (chat, prompt)
        spoken = [each for each in chat["messages"] if each["role"] in ("user", "assistant")]
        said = WORD.findall(json.dumps([each["content"] for each in spoken]))
        assert [word for word in WORD.findall(prompt) if word in said] == said


@pytest.mark.parametrize("quirk", QUIRKS)
@pytest.mark.slow
def test_a_conversation_that_the_template_takes_is_not_changed(agent, quirk):
    client, compared = agent(source := QUIRKS[quirk]), 0
    for seed in range(60):
        chance = random.Random(seed)
        roles = chance.choices(["system", "user", "assistant"], [1, 3, 1], k=chance.randint(1, 3))
        messages = [{"role": role, "content": f"w{at}q"} for at, role in enumerate(roles)]
        given = messages
        if quirk == "content as parts":
            given = [it | {"content": [{"text": it["content"]}]} for it in messages]
        if (expected := theirs(source, given)) and not lost_words(messages, expected):
            assert ours(client, "default", {"messages": messages}) == expected
            compared += 1
    assert compared > 10


def test_only_thinking_that_begins_a_past_answer_is_left_to_the_template(agent):
    client = agent(QUIRKS["cuts at a tag"])
    for said, shown in [
        ("FIRST write `</think>` then LAST.", "FIRST write `</think>` then LAST."),
        ("<think>Hm.</think>Write `</think>` last.", "Write `</think>` last."),
    ]:
        messages = [*user("Go"), {"role": "assistant", "content": said}, *user("On")]
        assert f"assistant: {shown}<end>" in ours(client, "default", {"messages": messages})


def test_a_chat_that_no_change_can_keep_whole_is_refused(agent):
    client = agent("{{ messages[-1].content }}")
    assert ours(client, "default", {"messages": user("Go")}) == "Go"
    messages = [*user("Go"), {"role": "assistant", "content": "Yes."}, *user("On")]
    assert "would leave out a part" in client.error(messages=messages)["message"]


def test_a_thinking_part_is_past_thinking(agent):
    client = agent(HERMES.replace("{{ m.content }}", "({{ m.reasoning_content }}) {{ m.content }}"))
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes."}]
    messages = [*user("Go"), {"role": "assistant", "content": parts}, *user("On")]
    assert "assistant: (Hm.) Yes.<end>" in ours(client, "default", {"messages": messages})


def test_a_long_history_is_rendered_whole_only_twice(monkeypatch):
    template = ChatTemplate(QUIRKS["takes turns"], {})
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant") * 200]
    messages = [*turns, {"role": "system", "content": "Be brief."}, *turns, *user("Go")]
    sizes, render = [], template._render
    monkeypatch.setattr(
        template,
        "_render",
        lambda turns, *rest, **named: sizes.append(len(turns)) or render(turns, *rest, **named),
    )
    assert "Be brief." in template.render(Chat(tuple(messages)))
    assert sum(size > 20 for size in sizes) == 2
