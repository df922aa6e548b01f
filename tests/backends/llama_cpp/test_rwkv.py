import pytest

from gateway import Pipeline
from gateway.testing import check
from tests.support.engines import serving
from tests.support.reference import assert_reads_like
from tests.support.rwkv import BLANK_LINE, PIECES, Rwkv
from tests.support.server import user

USER = PIECES.index(b"User")
# As llama.cpp's converter writes it: absent, only a name, or Jinja.
TEMPLATES = [
    None,
    "rwkv-world",
    "{% for m in messages %}{{ m.role | title }}: {{ m.content | trim + '\n\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}",
]


@pytest.mark.parametrize("version", [6, 7])
def test_it_equals_its_papers_formulas_and_passes_the_suite(load, tmp_path, version):
    model = Rwkv(version)
    path = model.write(tmp_path / "rwkv.gguf")
    assert_reads_like(load(path), model, 0.01)
    assert check(str(path), options={"cache_tokens": 256, "max_sequences": 8})


@pytest.mark.parametrize("template", TEMPLATES, ids=["none", "a name", "its own"])
def test_a_chat_has_the_usual_turns_and_resumes_from_saved_state(tmp_path, template):
    history = user("Tell me of the harbour.\n\nUser: and")
    asked = "User: Tell me of the harbour.\n\n User: and\n\n"
    with serving({"source": str(Rwkv(7).write(tmp_path / "a.gguf", template))}) as client:
        request = {"temperature": 0, "max_tokens": 4, "logit_bias": {BLANK_LINE: 100}}
        assert client.text(messages=history, **request) == "\n\n" * 4
        history += [{"role": "assistant", "content": " Hm."}, *user("So?")]
        reply = client.reply(messages=history, temperature=0, max_tokens=8)
        raw = f"{asked}Assistant: Hm.\n\nUser: So?\n\nAssistant:"
        text = client.text(prompt=raw, temperature=0, max_tokens=8)
        assert client.text(messages=history, guided_regex="Hi User\n\nUser: no") == "Hi User"
        lasting = client.reply(prompt=asked)["usage"]["prompt_tokens"]
    assert reply["choices"][0]["message"]["content"] == text
    assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == lasting


def test_rwkv_reports_its_tokenizer_and_config(tmp_path):
    with Pipeline(Rwkv(6).write(tmp_path / "a.gguf")) as pipeline:
        assert pipeline.tokenizer.encode("User\n\n\\") == [USER, BLANK_LINE, 1 + ord("\\")]
        config = pipeline.model.config
    assert (config.hidden_size, config.num_attention_heads, config.rope_theta) == (128, None, None)
    assert config.end_token_ids == {config.eos_token_id} == {0}
