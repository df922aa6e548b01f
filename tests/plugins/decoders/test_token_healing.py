"""Token healing on SmolLM2, against the continuation of the text that was not cut."""

import pytest

from tests.support.server import text_of, user

GREEDY = {"temperature": 0, "token_healing": True}


@pytest.mark.parametrize(
    "start", ["The capital of France is", "Once upon a", "import numpy as np\nimport pandas"]
)
def test_a_prompt_that_is_cut_in_a_token_goes_on_as_the_whole_text_does(smol, reference, start):
    ids = reference.tokenizer.encode(start)
    tokens = reference.greedy(ids, 4)
    whole = reference.decode(tokens)
    for cut in range(1, len(reference.decode(tokens[:1]))):
        text = smol.text(**GREEDY, prompt=start + whole[:cut], max_tokens=4)
        assert whole[:cut] + text == whole


def test_the_text_that_is_written_again_is_not_reported_and_stops_nothing(smol):
    body = GREEDY | {"prompt": "The capital of France is Par", "max_tokens": 2}
    choice = smol.choice(**body, stop="Par", logprobs=0, bad_words=["Paris"])
    assert choice["logprobs"]["tokens"][0] == "is" == choice["text"][:2]
    assert text_of(smol.chunks(**body, echo=True)).startswith("The capital of France is Paris")
    assert smol.text(**body, use_beam_search=True, best_of=2).startswith("is")


def test_a_chats_last_message_is_healed_where_it_is_continued(smol):
    begun = {"role": "assistant", "content": "The capital of France is Par"}
    chat = {"messages": [*user("What is the capital of France?"), begun], "max_tokens": 1}
    assert smol.text(**GREEDY, **chat, continue_final_message=True) == "is"
