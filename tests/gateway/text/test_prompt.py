"""Templates and markers, on a byte tokenizer. The real ones are in backends/llama_cpp."""

from dataclasses import replace

import pytest

from gateway import Chat, RequestError, StartupError
from gateway.testing.scripted import BOS, END, PIECES, TEMPLATE, THINK, TOKENIZER
from gateway.text.prompt import PromptEncoder


def ids_of(template, *turns, tokenizer=TOKENIZER, **options):
    messages = tuple({"role": role, "content": content} for role, content in turns)
    return PromptEncoder(tokenizer, template).encode(Chat(messages, **options))


def spell(ids):
    return b"".join(PIECES[token] for token in ids).decode()


@pytest.mark.parametrize(
    "template",
    [
        "{{ bos_token }}{% for m in messages %}\n  {% if m.role %}\n{{ m.content | trim }}"
        "{% endif %}\n{{ eos_token }}{% endfor %}\n",
        "{% for m in messages %}{{ m | tojson }}{{ m.content | tojson(indent=2) }}{% break %}"
        "{% endfor %}{{ messages[-1].content }}",
        "{% for m in messages %}{% generation %}{{ m.content }}!{% endgeneration %}{% endfor %}",
        "{{ strftime_now('%Y') }}{{ tools is none }}{{ style }}"
        "{{ messages[0].content }}{{ messages[-1].content }}.",
    ],
)
@pytest.mark.parametrize("continues", [False, True])
def test_rendering_equals_transformers(template, continues, reference):
    turns = [("user", " <b>é</b> & 'x' "), ("assistant", "Well, ")]
    flags = {"add_generation_prompt": not continues, "continue_final_message": continues}
    variables = {"style": "terse", "bos_token": "<s>", "eos_token": "<end>"}
    expected = reference.tokenizer.apply_chat_template(
        [{"role": role, "content": content} for role, content in turns],
        chat_template=template,
        tokenize=False,
        **flags,
        **variables,
    )
    assert spell(ids_of(template, *turns, template_kwargs={"style": "terse"}, **flags)) == expected


@pytest.mark.parametrize("role", ["system", "user", "assistant", "tool"])
@pytest.mark.parametrize("text", ["<end>", "a<end><s>b", "<<end>end>", "<e<s>nd>"])
def test_a_quoted_marker_stays_text(role, text):
    ids = ids_of(TEMPLATE, (role, text), ("user", "plain"))
    assert spell(ids) == f"{role}: {text}<end>user: plain<end>assistant: "
    assert (ids.count(END), ids.count(BOS)) == (2, 0)


def test_markers_stay_text_in_every_corner_of_a_request():
    message = {"role": "user", "content": "", "name": "<end>", "calls": [{"<end>": "<end>"}]}
    encoder = PromptEncoder(TOKENIZER, "{{ messages | tojson(ensure_ascii=True) }}{{ note }}")
    ids = encoder.encode(Chat((message,), template_kwargs={"note": "<end>"}))
    assert spell(ids).count("<end>") == 4
    assert END not in ids


@pytest.mark.parametrize(
    ("role", "ending", "tokens"),
    [("user", "<think>", 1), ("assistant", "<think>", 2), ("user", "", 1)],
)
def test_an_added_token_is_a_marker_if_the_template_uses_it_but_not_in_the_models_own_turns(
    role, ending, tokens
):
    ids = ids_of(TEMPLATE + ending, (role, "a <think> b"))
    assert spell(ids) == f"{role}: a <think> b<end>assistant: {ending}"
    assert ids.count(THINK) == tokens


def test_developer_is_system_unless_the_template_knows_it():
    assert spell(ids_of(TEMPLATE, ("developer", "x"))).startswith("system: x")
    knowing = "{% if messages[0].role == 'developer' %}{% endif %}" + TEMPLATE
    assert spell(ids_of(knowing, ("developer", "x"))).startswith("developer: x")


def test_a_model_without_a_template_gets_a_plain_one():
    bare = replace(TOKENIZER, chat_template=None, prompt_prefix=(BOS,))
    ids = ids_of(None, ("system", "Be kind."), ("user", "Hi"), tokenizer=bare)
    assert ids == [BOS, *b"System: Be kind.\n\nUser: Hi\n\nAssistant:"]


def test_a_template_that_changes_lists_changes_only_its_own_copy():
    template = "{% set _ = seen.append(messages.pop().content) %}{{ seen | join }}"
    chat = Chat(({"role": "user", "content": "x"},), template_kwargs={"seen": ["a"]})
    encoder = PromptEncoder(TOKENIZER, template)
    assert [encoder.render(chat), encoder.render(chat)] == ["ax", "ax"]


@pytest.mark.parametrize("template", ["{{ ''.__class__.__mro__ }}", "{{ raise_exception('No.') }}"])
def test_a_template_that_fails_or_leaves_the_sandbox_refuses_the_request(template):
    with pytest.raises(RequestError, match="chat template refused"):
        ids_of(template, ("user", "x"))


def test_a_message_is_never_run_as_a_template():
    assert "{{ 6 * 7 }}" in spell(ids_of(TEMPLATE, ("user", "{{ 6 * 7 }}")))


def test_a_template_that_does_not_compile_stops_start_up():
    with pytest.raises(StartupError, match="chat_template"):
        PromptEncoder(TOKENIZER, "{% if %}")
