import json

import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.testing.scripted import ScriptedRunner
from tests.support.pages import page
from tests.support.plugins import plugin
from tests.support.server import COMPLETIONS, user, wait_until

FAKE = {"model": "fake", "backend": "scripted"}


def families(client):
    return list(text_string_to_metric_families(client.http.get("/metrics").text))


def read(client, name, labels=FAKE, **more):
    samples = (each for family in families(client) for each in family.samples)
    wanted = f"gateway_{name}", labels | more
    return next((each.value for each in samples if (each.name, each.labels) == wanted), None)


def test_the_figures_are_those_of_the_traffic(serve):
    client = serve(ScriptedRunner(delay=0.002), others={"later": {"lazy": True}})
    usages = [client.reply(prompt="Hello", max_tokens=6, n=2)["usage"] for _ in range(2)]
    client.error(prompt=[999])
    client.error(404, prompt="Go", model="a model of the client's naming")
    client.http.get("/a/path/of/the/clients/naming")
    assert read(client, "prompt_tokens_total") == sum(each["prompt_tokens"] for each in usages)
    assert (read(client, "completion_tokens_total"), read(client, "cached_tokens_total")) == (24, 4)
    assert read(client, "generations_total", outcome="ok") == 2
    assert read(client, "errors_total", status="400") == 1
    assert read(client, "http_requests_total", {"route": COMPLETIONS, "status": "404"}) == 1
    assert read(client, "first_token_seconds_count") == read(client, "per_token_seconds_count") == 2
    parts = read(client, "first_token_seconds_sum") + 5 * read(client, "per_token_seconds_sum")
    assert parts == pytest.approx(read(client, "generation_seconds_sum"))
    assert read(client, "cache_tokens") == client.runner.cells_used
    assert (read(client, "loaded"), read(client, "loaded", model="later")) == (1, 0)
    assert "naming" not in client.http.get("/metrics").text
    for family in families(client):
        if family.name.startswith("gateway_") and not family.name.endswith("_created"):
            assert f"`{family.name.removeprefix('gateway_')}" in page("docs/operating.md")


def test_the_queue_and_those_who_leave_are_seen(serve):
    client = serve(ScriptedRunner(delay=0.002, sequences=1))
    body = {"prompt": ["a", "b", "c"], "max_tokens": 8000, "stream": True}
    with client.http.stream("POST", COMPLETIONS, json=body):
        wait_until(
            lambda: [read(client, each) for each in ("open", "running", "waiting")] == [3, 1, 2]
        )
    wait_until(lambda: read(client, "generations_total", outcome="left") == 3)


@pytest.mark.parametrize("admin_only", [False, True])
def test_a_key_reads_the_figures_of_its_own_models(serve, admin_only):
    keys = [{"key": "admin", "admin": True}, {"key": "own", "models": ["fake"]}]
    keys += [{"key": "nothing", "models": []}]
    client = serve(
        others={"hidden": {}},
        server={"api_keys": [*keys, {"key": "scraper", "models": [], "metrics": True}]},
        plugins={"metrics": {"admin_only": admin_only}},
    )

    def models_seen(key):
        found = families(client.with_key(key))
        return {each.labels.get("model") for family in found for each in family.samples}

    for model in ("fake", "hidden"):
        client.with_key("admin").reply(prompt="Go", model=model)
    assert models_seen("admin") == models_seen("scraper") == {"fake", "hidden", None}
    if admin_only:
        for key in ("own", "nothing"):
            assert client.with_key(key).http.get("/metrics").status_code == 403
    else:
        assert models_seen("nothing") == set()
        assert (models_seen("own"), read(client, "prompt_tokens_total")) == ({"fake"}, 2)


def test_one_who_leaves_has_used_what_was_written(serve):
    outcomes = []
    spy = plugin(gateway_finished=lambda outcome: outcomes.append(outcome))
    client = serve(ScriptedRunner(delay=0.002), extra={"spy": spy})
    body = {"prompt": "Hello", "max_tokens": 8000, "stream": True}
    with client.http.stream("POST", COMPLETIONS, json=body) as response:
        text, lines = "", filter(None, response.iter_lines())
        while len(text) < 100:
            text += json.loads(next(lines).removeprefix("data: "))["choices"][0]["text"]
    wait_until(lambda: outcomes and read(client, "completion_tokens_total"))
    [outcome] = outcomes
    assert (outcome.is_complete, outcome.usage.prompt_tokens) == (False, 5)
    assert 100 <= outcome.usage.completion_tokens == read(client, "completion_tokens_total") < 8000


def test_a_prediction_for_which_no_draft_ran_counts_zero(serve):
    prediction = {"type": "content", "content": "Hello"}
    usage = serve().reply(messages=user("Go"), max_tokens=1, prediction=prediction)["usage"]
    details = usage["completion_tokens_details"]
    assert details["accepted_prediction_tokens"] == details["rejected_prediction_tokens"] == 0
