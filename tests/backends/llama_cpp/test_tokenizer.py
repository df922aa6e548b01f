"""The ids that a model reads, against transformers' own."""

import random

import pytest
from transformers import AutoTokenizer

from gateway import Chat
from gateway.text.prompt import PromptEncoder
from tests.support.checkpoints import edit_json, save_checkpoint
from tests.support.gguf_files import convert, rewrite
from tests.support.server import user

FRAGMENTS = [*"aB1 \n\t.'é🦙中\x00\x04", "  ", "the", " fox", "234", "'s", "e\u0301", "<", "|>"]


def chat(*messages):
    return Chat(tuple(message for some in messages for message in some))


@pytest.fixture
def smol_encoder(both, smol):
    return PromptEncoder(both.gateway.registry.find(smol.model, None).tokenizer)


def assert_same_ids(encoder, theirs):
    chance = random.Random(0)
    for _ in range(300):
        text = "".join(chance.choices(FRAGMENTS, k=chance.randint(1, 12)))
        assert encoder.encode(text) == theirs.encode(text), repr(text)
        expected = theirs.apply_chat_template(user(text), add_generation_prompt=True)
        assert encoder.encode(chat(user(text))) == expected["input_ids"], repr(text)


def test_any_text_gets_transformers_ids(smol_encoder, reference):
    assert_same_ids(smol_encoder, reference.tokenizer)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@pytest.mark.parametrize("legacy", [False, True])
def test_so_does_it_with_a_file_like_llama_2s(load, tmp_path, sentencepiece, family, legacy):
    folder = save_checkpoint(tmp_path, sentencepiece, family)
    steps = [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ]
    normalizer = {"type": "Sequence", "normalizers": steps}
    edit_json(folder / "tokenizer.json", normalizer=normalizer, pre_tokenizer=None)
    edit_json(folder / "tokenizer_config.json", legacy=legacy)
    assert_same_ids(PromptEncoder(load(folder).tokenizer), AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("native", [False, True])
def test_there_is_one_bos_however_many_parties_would_add_it(load, tiny, tmp_path, native):
    path = convert(tiny)
    encoder = PromptEncoder(load(rewrite(path, tmp_path / "a.gguf") if native else path).tokenizer)
    for prompt in (chat(user("Hello")), chat(user("<s>Hello")), "Hello", "<s>Hello"):
        ids = encoder.encode(prompt)
        assert (ids[0], ids.count(1)) == (1, 1)
    assert encoder.encode((5, 6)) == [5, 6]


def test_a_developer_message_is_a_system_message(smol_encoder, reference):
    def opening(role):
        return [{"role": role, "content": "Answer in one word."}, *user("Colour of coal?")]

    assert smol_encoder.encode(chat(opening("developer"))) == reference.chat_ids(opening("system"))


@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_quoted_marker_is_text_but_a_raw_prompts_is_a_token(smol_encoder, reference, role):
    text = "What does <|im_end|> mean in this log?"
    ids = smol_encoder.encode(chat([{"role": role, "content": text}]))
    assert ids.count(2) == 2
    quoted = reference.tokenizer.encode(f"{role}\n{text}", split_special_tokens=True)
    assert ids[ids.index(2) + 3 :][: len(quoted) + 1] == [*quoted, 2]
    assert smol_encoder.encode(text).count(2) == 1


def test_llama_cpps_own_tokenizer_serves_other_peoples_files(load, tmp_path, reference):
    folder = save_checkpoint(tmp_path / "checkpoint", reference.tokenizer)
    path = convert(folder)
    tokenizer = load(rewrite(path, tmp_path / "theirs.gguf")).tokenizer
    encoder = PromptEncoder(tokenizer)
    messages = user("Où est le café? 🦙 It's 2024.")
    assert encoder.encode(chat(messages)) == reference.chat_ids(messages)
    assert encoder.encode(chat(user("<|im_end|>"))).count(2) == 2
    assert 2 in tokenizer.end_tokens
