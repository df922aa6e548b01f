import json

import pytest

from tests.support.checkpoints import save_checkpoint
from tests.support.lazy import transformers

CORPUS = ["the quick brown fox jumps over the lazy dog.", "Hello, what does this mean? 12 34"]
TEMPLATE = "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}</s>{% endfor %}"


@pytest.fixture(scope="session")
def sentencepiece():
    """A tokenizer of Llama 2's kind: it adds a BOS and a space, and falls back on bytes."""
    import tokenizers

    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator(CORPUS * 3, vocab_size=120, special_tokens=[], show_progress=False)
    model = json.loads(trained.to_str())["model"]
    texts = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    return transformers.LlamaTokenizer(
        vocab={text: token for token, text in enumerate(texts)},
        merges=[tuple(pair) for pair in model["merges"]],
        add_bos_token=True,
        chat_template=TEMPLATE,
    )


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, sentencepiece):
    return save_checkpoint(tmp_path_factory.mktemp("tiny"), sentencepiece)
