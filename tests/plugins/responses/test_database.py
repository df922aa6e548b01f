"""The store's file: where it is, how it grows, a full disk, and its earlier formats."""

import asyncio
import json
import os
import random
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from gateway import state_directory, transaction
from gateway_responses.database import connect
from gateway_responses.store import Store
from gateway_responses.tables import Tables
from tests.support.pages import ROOT
from tests.support.responses import PATH, whole
from tests.support.server import user, wait_until

# Commit cc6ffc6 wrote it, for the keys `one` and `two`, and was then killed. Never change it.
FORMAT_1 = ROOT / "tests/data/responses-v1"
# Commit b27e456 wrote it for the key `one`, and gave these replies. Never change it.
FORMAT_2 = ROOT / "tests/data/responses-v2"
DIE_AT = """
import os, sqlite3, sys
from itertools import count
from pathlib import Path
from gateway_responses.database import connect

def mortal(*given, real=sqlite3.connect, **more):
    db, counts = real(*given, **more), count()
    db.execute("PRAGMA cache_size = 1")  # So that changes reach the file before their commit.
    db.set_trace_callback(lambda _: next(counts) == int(sys.argv[2]) and os.kill(os.getpid(), 9))
    return db

sqlite3.connect = mortal
connect(Path(sys.argv[1]))
"""


def default_path():
    return state_directory() / "responses.db"


def test_by_default_a_response_outlasts_its_server_in_a_private_file(serve):
    response = whole(serve(), max_output_tokens=2)
    assert serve().http.get(f"{PATH}/{response['id']}").json() == response
    assert default_path().is_relative_to(os.environ["XDG_STATE_HOME"])
    assert {it.stat().st_mode & 0o077 for it in default_path().parent.iterdir()} == {0}


@pytest.mark.parametrize("blocked", ["gateway", "gateway/responses.db"])
def test_a_default_that_cannot_be_used_only_keeps_responses_from_being_stored(serve, blocked):
    (path := default_path().parents[1] / blocked).parent.mkdir(parents=True)
    path.write_text("Dear diary\n" * 100)
    assert whole(serve(), max_output_tokens=2)["store"] is False
    assert path.read_text() == "Dear diary\n" * 100


@pytest.mark.parametrize("by_id", [True, False])
def test_storage_grows_with_the_conversation_and_goes_with_it(serve, by_id):
    client, said, ids = serve(), [], []
    for turn in range(40):
        new = user(f"Secret {turn}. " + "word " * 25)
        body = {"input": new, "previous_response_id": ids[-1]} if by_id and ids else {}
        response = whole(client, **{"input": said + new, "max_output_tokens": 1} | body)
        said += new + response["output"]
        ids.append(response["id"])
    assert default_path().read_bytes().count(b"Secret 0.") == 1
    for id in ids[:-1]:
        client.sdk.responses.delete(id)
    assert len(client.sdk.responses.input_items.list(ids[-1], limit=100).data) == len(said) - 1
    client.sdk.responses.delete(ids[-1])
    assert b"Secret" not in default_path().read_bytes()


@pytest.mark.parametrize("seed", range(20))
def test_responses_that_share_items_read_back_whatever_is_deleted(seed):
    chance, kept = random.Random(seed), {}

    def items():
        values = ((chance.choice("ab"), chance.choice("xy")) for _ in range(chance.randrange(3)))
        return [{"id": id, "text": text} for id, text in values]

    def rows(items):
        return [(it["id"], json.dumps(it, separators=(",", ":")).encode()) for it in items]

    with closing(connect(None)) as db, transaction(db):
        tables = Tables(db)
        for id in map(str, range(40)):
            owner, (before, earlier) = chance.choice("pq"), ([], {"output": []})
            if kept:
                before, earlier = chance.choice([*kept.values(), (before, earlier)])
            inputs, response = before + earlier["output"] + items(), {"id": id, "output": items()}
            tables.add(owner, rows(inputs), response, 0)
            kept[owner, id] = inputs, response
            for name, text in dict(rows(inputs + response["output"])).items():
                assert tables.latest_item(owner, name) == text
            if chance.random() < 0.4:
                del kept[key := chance.choice(list(kept))]
                assert tables.delete(*key)
            for key, (inputs, response) in kept.items():
                assert tables.response(*key) == response
                assert tables.conversation(*key, with_output=False) == rows(inputs)
        tables.expire(0)
        left = "SELECT count(*) FROM items UNION SELECT count(*) FROM links"
        assert db.execute(f"{left} UNION SELECT size FROM owners").fetchall() == [(0,)]


def test_a_file_that_cannot_grow_still_reads_and_deletes(tmp_path):
    async def fill():
        store = Store(str(path := tmp_path / "a.db"), 100, 2**28)
        async with store.opened():
            assert await store.add("me", user("a" * 1000), {"id": "old", "output": []})
            resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 8192, limits[1]))
            assert not await store.add("me", user("b" * 10**6), {"id": "new", "output": []})
            assert await store.get("me", "old")
            assert await store.delete("me", "old")

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        asyncio.run(fill())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def as_format_1_has_it(folder):
    """Each response's owner, JSON and items."""
    items = "SELECT id, json FROM items WHERE response = ? ORDER BY rowid"
    with closing(sqlite3.connect(shutil.copytree(FORMAT_1, folder) / "a.db")) as db:
        return [
            (owner, json.loads(text), db.execute(items, (number,)).fetchall())
            for number, owner, text in db.execute("SELECT number, owner, json FROM responses")
        ]


def assert_whole(path, expected):
    with closing(connect(path)) as db:
        assert db.execute("SELECT count(*) FROM responses").fetchone() == (len(expected),) > (5,)
        for owner, response, items in expected:
            assert Tables(db).response(owner, response["id"]) == response
            assert Tables(db).conversation(owner, response["id"], with_output=True) == items


def test_a_file_that_the_release_wrote_opens_whole_and_goes_on(serve, tmp_path):
    expected = as_format_1_has_it(tmp_path / "old")
    assert_whole(path := shutil.copytree(FORMAT_1, tmp_path / "new") / "a.db", expected)
    plugins = {"responses": {"path": str(path), "max_age_seconds": 1e10}}
    client = serve(server={"api_keys": ["one", "two"]}, plugins=plugins).with_key("one")
    first = expected[0][1]
    after = whole(client, previous_response_id=first["id"], max_output_tokens=1)
    assert after["usage"]["input_tokens"] > first["usage"]["total_tokens"]


@pytest.mark.slow
@pytest.mark.parametrize("statements", [10, 30, 150])
def test_a_kill_in_the_migration_loses_nothing(tmp_path, statements):
    path = shutil.copytree(FORMAT_1, tmp_path / "new") / "a.db"
    command = [sys.executable, "-c", DIE_AT, path, str(statements)]
    assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    assert_whole(path, as_format_1_has_it(tmp_path / "old"))


@pytest.mark.parametrize("killed_at", [None, 7, 8, 9])
def test_a_file_of_the_second_format_opens_whole_and_goes_on(serve, tmp_path, killed_at):
    path = shutil.copy(FORMAT_2 / "a.db", tmp_path)
    if killed_at:
        command = [sys.executable, "-c", DIE_AT, path, str(killed_at)]
        assert subprocess.run(command, check=False).returncode == -signal.SIGKILL
    plugins = {"responses": {"path": path, "max_age_seconds": 1e10}}
    client = serve(server={"api_keys": ["one"]}, plugins=plugins).with_key("one")
    for response, items in json.loads((FORMAT_2 / "replies.json").read_text()):
        assert client.http.get(f"{PATH}/{response['id']}").json() == response
        assert client.http.get(f"{PATH}/{response['id']}/input_items").json() == items
        after = whole(client, previous_response_id=response["id"], max_output_tokens=1)
        assert after["usage"]["input_tokens"] > response["usage"]["total_tokens"]


def test_a_response_keeps_the_life_that_it_was_given(serve):
    first, second = serve(), serve(plugins={"responses": {"max_age_seconds": 0.01}})
    lasting, brief = (whole(it, max_output_tokens=1)["id"] for it in (first, second))
    wait_until(lambda: second.http.get(f"{PATH}/{brief}").status_code == 404)
    assert [it.http.get(f"{PATH}/{lasting}").status_code for it in (first, second)] == [200, 200]
