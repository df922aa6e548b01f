import random
from dataclasses import replace

import numpy as np
import pytest

from gateway import Alternative, Aside, Constraint, Generation, MaskProcessor, Outline
from gateway.structure.mask import OutlineMask, outline_processor
from tests.support.agents import vocabulary

TOKENIZER = vocabulary(
    added=["</think>"], words=["\n\n", "\n{", "<call>x", "><call>", "ll>1", "{a"]
)
SIZE = len(TOKENIZER.pieces)
LIKELY = [*b"<cal>{a}1x\n ", *range(258, SIZE)]


class Literal(MaskProcessor):
    """A grammar of one text, and then the end token."""

    def __init__(self, text):
        self.rest = text

    def bitmask(self, branch):
        allowed = [self.rest.startswith(piece) for piece in TOKENIZER.pieces]
        allowed[min(TOKENIZER.end_tokens)] = not self.rest
        return np.packbits(allowed, bitorder="little")

    def advance(self, token):
        self.rest = self.rest.removeprefix(TOKENIZER.pieces[token])

    def allows(self, tokens):
        return self.rest.startswith(b"".join(TOKENIZER.pieces[token] for token in tokens))


def random_outline(chance):
    aside = Aside(
        "aside", "<think>", "</think>", chance.random() < 0.5, chance.choice([None, 0, 4])
    )
    call = Alternative("call", Constraint("regex", b"<call>1", "call"), ("<call>",))
    call = replace(call, ends_aside=chance.choice([(), ("<call>",)]))
    frames = chance.choice([(), ("<a>", "<c>")])
    answer = chance.choice([None, Constraint("regex", b"{a}", "answer")])
    return Outline(
        chance.choice([None, aside]), answer, (call,), chance.random() < 0.7, frames=frames
    )


@pytest.mark.parametrize("seed", range(60))
def test_an_outlines_bitmask_allows_just_what_its_float_path_does(seed):
    chance = random.Random(seed)
    outline = random_outline(chance)
    grammars = [Literal(each.value) for each in outline.constraints]
    processor = outline_processor(Generation("", outline=outline), TOKENIZER, grammars)
    assert isinstance(processor, OutlineMask)
    for _ in range(25):
        processor.apply(logits := np.zeros(SIZE, np.float32), None)
        if (bitmask := processor.bitmask(None)) is None:
            bitmask = np.full(SIZE, 255, np.uint8)
        allowed = np.unpackbits(bitmask, count=SIZE, bitorder="little").astype(bool)
        assert allowed.tolist() == (logits == 0).tolist()
        if not (options := [token for token in LIKELY if allowed[token]]):
            break
        processor.advance(chance.choice(options))
