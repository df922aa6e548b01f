"""Files and batches, through OpenAI's and Anthropic's SDKs."""

import codecs
import json
import random
import shutil
import time
from types import SimpleNamespace

import openai
import pytest
from openai.types import Batch, FileObject

from gateway import BatchRequest, state_directory
from gateway.testing.scripted import ScriptedBackend, ScriptedRunner
from tests.support.batches import COMPLETIONS, ended, jsonl, results, submit, waited
from tests.support.plugins import SLOW_BACKEND, plugin
from tests.support.process import serving_process
from tests.support.server import running, user, wait_until, wait_until_still


def prompts(count, **fields):
    return [{"prompt": f"Line {at}", "max_tokens": 4, "seed": 1, **fields} for at in range(count)]


def test_a_file_is_kept_whole_listed_private_and_deleted(serve):
    client = serve(server={"api_keys": ["a", "b"]})
    mine, theirs = (client.sdk.with_options(api_key=key).files for key in "ab")
    data = random.Random(0).randbytes(2**21 + 5)
    made = [mine.create(file=(name, data), purpose="user_data") for name in ("é 1.bin", "2", "3")]
    first = FileObject.model_validate(made[0].to_dict())
    assert (first.filename, first.bytes) == ("é 1.bin", len(data))
    assert first.expires_at - first.created_at == 30 * 86400
    assert mine.content(first.id).content == data
    assert [it.id for it in mine.list(limit=2, order="asc")] == [it.id for it in made]
    assert not [*theirs.list(), *mine.list(purpose="batch")]
    for attempt in (theirs.retrieve, theirs.content, theirs.delete):
        with pytest.raises(openai.NotFoundError):
            attempt(first.id)
    assert all(mine.delete(it.id).deleted for it in made)
    assert not [*mine.list()]
    store = state_directory() / "files.db"
    assert store.stat().st_mode & 0o077 == 0
    assert store.stat().st_size < 2**18
    assert data[:64] not in store.read_bytes()


def test_limits_and_expiry(serve):
    files = serve(plugins={"batches": {"bytes_per_key": 1500, "file_bytes": 2000}}).sdk.files
    brief = {"anchor": "created_at", "seconds": 2}
    file = files.create(file=bytes(1000), purpose="batch", expires_after=brief)
    for data, problem in [(bytes(1000), "bytes_per_key"), (bytes(2000), "2000"), (b"", "empty")]:
        with pytest.raises(openai.APIStatusError, match=problem):
            files.create(file=data, purpose="batch")
    time.sleep(file.expires_at - time.time())
    assert not [*files.list()]
    assert files.create(file=bytes(1000), purpose="batch")


def test_each_line_gets_the_routes_own_answer_as_its_key_and_outside_its_rate(serve):
    seen = []
    observer = plugin(gateway_finished=lambda generation: seen.append(generation.is_flex))
    keys = [{"key": "none", "name": "mine", "concurrent_requests": 2}, "other"]
    client = serve(server={"api_keys": keys}, extra={"observer": observer}).with_key("none")
    bodies = [*prompts(30), {"prompt": "a", "temperature": 9}]
    data = codecs.BOM_UTF8 + jsonl(bodies).replace(b"\n", b"\r\n\r\n")
    batch = Batch.model_validate(waited(client.sdk, submit(client.sdk, data)).to_dict())
    assert batch.status == "completed"
    assert batch.request_counts.to_dict() == {"total": 31, "completed": 30, "failed": 1}
    assert seen == [True] * 30
    [usage] = client.http.get("/v1/usage").json()["data"]
    assert (usage["key"], usage["completion_tokens"]) == ("mine", 120)
    found = results(client.sdk, batch)
    assert found.pop("30")["response"]["body"]["error"]["param"] == "temperature"
    for name, line in found.items():
        assert line["response"]["body"]["choices"][0]["text"] == client.text(**bodies[int(name)])

    other = client.sdk.with_options(api_key="other")
    assert [it.id for it in client.sdk.batches.list()] == [batch.id]
    assert not [*other.batches.list(), *other.files.list()]
    for attempt, id in [
        (other.batches.cancel, batch.id),
        (other.files.content, batch.output_file_id),
    ]:
        with pytest.raises(openai.NotFoundError):
            attempt(id)


def test_every_route_that_generates_can_be_batched(serve):
    from tests.gateway.api.test_every_route import GENERATING, READING

    client = serve(model={"defaults": {"max_tokens": 3}})
    working = {"/v1/embeddings", "/api/embed", "/api/embeddings", "/v1/rerank", "/v2/rerank"}
    assert client.gateway.batch_routes.keys() == {*GENERATING, *working, "/v1/decisions", "/infill"}
    for path in client.gateway.batch_routes:
        body = (GENERATING | READING)[path] | {"model": "fake"}
        body |= {"max_tokens": 3} if "max_tokens" in body else {}
        [line] = results(
            client.sdk, waited(client.sdk, submit(client.sdk, jsonl([body], path), path))
        ).values()
        status = client.http.post(path, json=body).status_code
        assert line["response"]["status_code"] == status
        assert status == 200 or (path not in GENERATING and line["error"]["message"])


def test_a_bad_file_fails_with_its_lines_named_and_runs_nothing(serve):
    client = serve(others={"other": {}})
    good = jsonl(prompts(1))
    bad = [b"{\n", good, jsonl([{}], "/chat"), jsonl([{"stream": True}]), jsonl([{"model": "x"}])]
    batch = submit(client.sdk, b"".join([good, *bad]))
    assert batch.status == "failed"
    problems = {it.line: it.message for it in batch.errors.data}
    for line, word in enumerate(["JSON", "custom_id", "url", "stream", "'x'"], 2):
        assert word in problems.pop(line)
    assert not problems
    for data, word in [(good.decode().encode("utf-16"), "UTF-16"), (b"\n", "no lines")]:
        assert word in submit(client.sdk, data).errors.data[0].message
    with pytest.raises(openai.BadRequestError, match="endpoint"):
        submit(client.sdk, good, "/admin/reload")
    assert not client.runner.batches


def test_cancelling_keeps_what_was_answered_and_names_the_rest(serve):
    client = serve(ScriptedRunner(delay=0.01))
    batch = submit(client.sdk, jsonl(prompts(600)))
    client.sdk.files.delete(batch.input_file_id)
    wait_until(lambda: client.sdk.batches.retrieve(batch.id).request_counts.completed)
    assert client.sdk.batches.cancel(batch.id).status == "cancelling"
    batch = waited(client.sdk, batch)
    codes = [it["error"] and it["error"]["code"] for it in results(client.sdk, batch).values()]
    assert (batch.status, len(codes)) == ("cancelled", 600)
    assert (
        0
        < codes.count(None)
        == batch.request_counts.completed
        == 600 - codes.count("batch_cancelled")
    )
    assert not client.gateway.models[0].load


def test_batches_share_their_room_and_outlast_a_requests_time(serve):
    loads = []
    observer = plugin(gateway_finished=lambda model: loads.append(model.load))
    config = {"plugins": {"batches": {"lines_at_once": 4}}, "limits": {"request_seconds": 0.5}}
    client = serve(ScriptedRunner(delay=0.01), extra={"observer": observer}, **config)
    batches = [submit(client.sdk, jsonl(prompts(n, max_tokens=60))) for n in (4, 3, 1)]
    assert [waited(client.sdk, it).request_counts.completed for it in batches] == [4, 3, 1]
    assert max(loads) < 4


@pytest.mark.slow
def test_a_batch_outlasts_two_kills():
    model = {"source": "fake", "backend": "slow", "options": {"delay": 0.03}}
    config = {"models": {"fake": model}, "plugins": SLOW_BACKEND}
    batch, done = None, 0
    for _ in range(2):
        with serving_process(config) as client:
            batch = batch or submit(client.sdk, jsonl(prompts(300)))

            def completed(batch=batch):
                return client.sdk.batches.retrieve(batch.id).request_counts.completed

            wait_until(lambda done=done: completed() > done + 10)
            done = completed()
            client.process.popen.kill()
    assert done < 300
    with serving_process(config) as client:
        found = results(client.sdk, waited(client.sdk, batch))
    assert {name: it["error"] for name, it in found.items()} == dict.fromkeys(map(str, range(300)))


def test_a_server_with_another_model_or_no_key_leaves_it_and_two_with_the_same_share_none():
    def server(name, delay=0, keys=("none",)):
        runner = ScriptedRunner(delay=delay)
        models = {name: {"source": name, "backend": "scripted"}}
        config = {"models": models, "server": {"drain_seconds": 0, "api_keys": [*keys]}}
        return running(config, {"scripted": ScriptedBackend(**{name: runner})})

    with server("first", 0.05) as client:
        batch = submit(client.sdk, jsonl(prompts(200)))
    with server("first", keys=()) as keyless:
        waited(keyless.sdk, submit(keyless.sdk, jsonl(prompts(1))))
        assert keyless.gateway.models[0].prompt_tokens < 20
    with server("second") as other:
        waited(other.sdk, submit(other.sdk, jsonl(prompts(1))))
        assert not ended(other.sdk, batch)
        with server("first", 0.002) as one, server("first", 0.002) as two:
            found = results(other.sdk, waited(other.sdk, batch))
            assert [bool(it.gateway.models[0].prompt_tokens) for it in (one, two)].count(True) == 1
    assert [it["response"]["body"]["model"] for it in found.values()] == ["first"] * 200


def test_a_batch_waits_for_its_budget_and_for_room_on_the_disk(serve, monkeypatch):
    monkeypatch.setattr("gateway_batches.runner.RETRY_SECONDS", 0.05)
    keys = [{"key": "none", "tokens_per_day": 50}]
    client = serve(server={"api_keys": keys}, plugins={"batches": {"lines_at_once": 2}})
    batch = submit(client.sdk, jsonl(prompts(20)))
    wait_until(
        lambda: client.with_key("none").post({"prompt": "a", "max_tokens": 0}).status_code == 429
    )
    wait_until_still(lambda: client.sdk.batches.retrieve(batch.id).request_counts.completed)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2**20))
        with pytest.raises(openai.APIStatusError, match="disk is full") as caught:
            client.sdk.files.create(file=b"a", purpose="batch")
        assert caught.value.status_code == 507
        before = len(client.runner.batches)
        time.sleep(0.1)
        settings = client.gateway.settings
        richer = [it.model_copy(update={"tokens_per_day": None}) for it in settings.server.api_keys]
        server = settings.server.model_copy(update={"api_keys": richer})
        client.gateway.reconfigure(settings.model_copy(update={"server": server}))
        wait_until(lambda: len(client.runner.batches) > before)
        time.sleep(0.2)
        assert not ended(client.sdk, batch)
    assert waited(client.sdk, batch).request_counts.completed == 20


@pytest.mark.parametrize("seed", range(3))
def test_lines_that_share_a_prefix_come_together(seed):
    chance = random.Random(seed)
    system, *texts = (chance.randbytes(size).hex() for size in (2000, 3000, 3500, 4000))
    lines = [(text, f"{system}{text}{chance.random()}") for text in texts for _ in range(9)]
    chance.shuffle(lines)
    lines.sort(
        key=lambda it: BatchRequest(
            custom_id="", url=COMPLETIONS, body={"prompt": it[1]}
        ).prefix_key()
    )
    assert all(len({text for text, _ in lines[at : at + 9]}) == 1 for at in (0, 9, 18))


@pytest.mark.slow
def test_anthropics_batches_and_files(serve):
    import anthropic

    client = serve()
    with anthropic.Anthropic(base_url=client.url, api_key="a", max_retries=0) as sdk:
        batches, params = sdk.messages.batches, {"model": "fake", "max_tokens": 3, "temperature": 0}
        good, bad = params | {"messages": user("Hi")}, params | {"messages": []}
        batch = batches.create(
            requests=[{"custom_id": "a", "params": good}, {"custom_id": "b", "params": bad}]
        )
        wait_until(lambda: batches.retrieve(batch.id).processing_status == "ended")
        batch = type(batch).model_validate(batches.retrieve(batch.id).to_dict())
        assert (batch.request_counts.succeeded, batch.request_counts.errored) == (1, 1)
        one, two = batches.results(batch.id)
        assert one.result.message.content[0].text == client.text(
            messages=user("Hi"), max_tokens=3, temperature=0
        )
        assert (two.custom_id, two.result.error.error.type) == ("b", "invalid_request_error")
        assert [it.id for it in batches.list()] == [batches.cancel(batch.id).id]
        assert not [*client.sdk.batches.list(), *client.sdk.files.list()]
        with pytest.raises(anthropic.BadRequestError, match=r"requests\[1\]: custom_id"):
            batches.create(requests=[{"custom_id": "a", "params": good}] * 2)
        batches.delete(batch.id)
        with pytest.raises(anthropic.NotFoundError) as caught:
            batches.retrieve(batch.id)
        assert caught.value.body["error"]["type"] == "not_found_error"

        file = sdk.files.upload(file=("a.json", json.dumps({}).encode()))
        assert (file.size_bytes, file.mime_type, file.created_at.year > 2000) == (
            2,
            "application/json",
            True,
        )
        assert [it.id for it in sdk.files.list()] == [sdk.files.delete(file.id).id]
