"""What must hold of a scripted model `m` in another process, whatever carries its messages."""

from tests.support.agents import LAMP, gist
from tests.support.server import text_of, user

SEEDED = {"prompt": "Go", "seed": 1, "max_tokens": 12}


def the_api_is_the_same(apart, local):
    calling = {"messages": user("Go"), "tools": [LAMP], "tool_choice": "required", "seed": 1}
    calling["parallel_tool_calls"] = False
    assert gist(apart.choice(**calling)) == gist(local.choice(**calling))
    request = SEEDED | {"n": 2, "use_beam_search": True, "echo": True, "logprobs": 1}
    assert apart.reply(**request)["choices"] == local.reply(**request)["choices"]
    assert text_of(apart.chunks(**SEEDED)) == local.text(**SEEDED)
    assert apart.error(prompt=[999], stream=True) == local.error(prompt=[999], stream=True)
    tokenized = (each.http.post("/tokenize", json=calling).json() for each in (apart, local))
    assert next(tokenized) == next(tokenized)
    assert (
        'gateway_completion_tokens_total{backend="slow",model="m"}'
        in apart.http.get("/metrics").text
    )
    assert apart.http.get("/ready").is_success
