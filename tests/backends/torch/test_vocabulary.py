import tokenizers
from transformers import PreTrainedTokenizerFast

from tests.support.checkpoints import save_checkpoint
from tests.support.server import BACKENDS, float32, running


def test_a_sentencepiece_vocabulary_is_read_as_llama_cpp_reads_it(tiny):
    with running({"models": {name: float32(tiny, name) for name in BACKENDS}}) as client:
        theirs, mine = (model.tokenizer for model in client.gateway.models)
    assert mine.pieces == theirs.pieces
    assert {b" the", b"\xf0"} < set(mine.pieces)
    assert (mine.prompt_prefix, mine.end_tokens) == ((1,), {2})


def test_other_vocabularies_are_spelt_by_their_decoder_and_padded_to_the_logits(load, tmp_path):
    words = {"[UNK]": 0, "a": 1, "lamp": 2, "##s": 3}
    inner = tokenizers.Tokenizer(tokenizers.models.WordPiece(words))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    inner.decoder = tokenizers.decoders.WordPiece()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, unk_token="[UNK]")
    folder = save_checkpoint(tmp_path, tokenizer, vocab_size=6)
    pieces = load(folder, backend="torch").tokenizer.pieces
    assert pieces == [b"[UNK]", b" a", b" lamp", b"s", b"", b""]
