"""The disk tier is on by default, so it has to be safe. Each server here starts from the files."""

import errno
import os
import random
import shutil
import signal
import stat
import time
from collections import namedtuple
from contextlib import contextmanager

import numpy as np
import pytest

from gateway.cli import main
from gateway.engine import worker
from gateway.prompt_cache import disk
from gateway.testing.scripted import ScriptedBackend, ScriptedRunner
from tests.support.plugins import SLOW_BACKEND
from tests.support.process import serving_process
from tests.support.responses import whole
from tests.support.seeing import Seeing, letters, showing
from tests.support.server import running, user, wait_until

SECRET = "The password is swordfish. " * 8 + "!"
ASK = {"messages": user(SECRET), "seed": 1, "max_tokens": 6}
WHOLE = len(f"user: {SECRET}") + 1


@contextmanager
def server(runner=None, model=None, **config):
    plugins = {"scripted": ScriptedBackend(m=runner or ScriptedRunner(can_save=True))}
    models = {"m": {"source": "m", "backend": "scripted", **(model or {})}}
    with running({"models": models, **config}, plugins) as client:
        yield client


def cached(client, **body):
    return client.reply(**ASK | body)["usage"]["prompt_tokens_details"]["cached_tokens"]


def once(*arguments, body=None, **config):
    with server(*arguments, **config) as client:
        return cached(client, **body or {})


def files(folder):
    return sorted(folder.rglob("*.state"))


def test_a_restart_finds_a_private_file_that_holds_no_text(prompts_folder, caplog):
    caplog.set_level("INFO")
    assert (once(), once()) == (0, WHOLE)
    [file] = files(prompts_folder)
    assert f"saves prompts in {file.parent.parent}." in caplog.text
    modes = [stat.S_IMODE(it.stat().st_mode) for it in (file, file.parent, file.parent.parent)]
    assert modes == [0o600, 0o700, 0o700]
    for kind in (np.uint8, np.int32, np.int64):
        assert np.array([*b"swordfish"], kind).tobytes() not in file.read_bytes()


def test_keys_and_salts_share_no_entry_after_a_restart():
    keys = {"api_keys": ["a", "b"]}
    with server(server=keys) as client:
        cached(client.with_key("a"), cache_salt="mine")
    with server(server=keys) as client:
        assert cached(client.with_key("b"), cache_salt="mine") == 0
        assert cached(client.with_key("a"), cache_salt="other") == cached(client) == 0
        assert cached(client, cache_salt="mine") == WHOLE


@pytest.mark.parametrize(
    ("path", "body"),
    [("/v1/chat/completions", ASK), ("/v1/responses", {"input": SECRET, "max_output_tokens": 2})],
)
def test_in_memory_retention_keeps_a_request_off_the_disk(prompts_folder, path, body):
    runner = ScriptedRunner(can_save=True, sequences=1)
    with server(runner, prompt_cache={"memory_bytes": 0}) as client:
        client.http.post(
            path, json=body | {"prompt_cache_retention": "in_memory"}
        ).raise_for_status()
        client.reply(prompt="Short", max_tokens=1)
        client.http.post(
            path, json=body | {"prompt_cache_retention": "in_memory"}
        ).raise_for_status()
    assert not files(prompts_folder)


@pytest.mark.parametrize(
    "settings", [{"prompt_cache": {"disk": False}}, {"model": {"deterministic": True}}]
)
def test_it_can_be_off(prompts_folder, settings):
    assert (once(**settings), once(**settings)) == (0, 0)
    assert not prompts_folder.exists()


def test_another_fingerprint_is_a_miss_even_for_a_file_that_is_moved_there(prompts_folder):
    once()
    [file] = files(prompts_folder)
    other = ScriptedRunner(can_save=True)
    other.fingerprint = "other weights"
    assert once(other) == 0
    [theirs] = set(files(prompts_folder)) - {file}
    shutil.move(file, theirs)
    assert once(other) == 0


def test_any_damage_to_a_file_is_a_miss(prompts_folder):
    with server() as client:
        expected = client.text(**ASK)
    [file] = files(prompts_folder)
    whole, chance = file.read_bytes(), random.Random(0)
    damaged = [b"", whole[:10], whole[:100], whole[:-1], chance.randbytes(len(whole))]
    for at in (0, 19, 30, 70, len(whole) // 2, len(whole) - 1):
        damaged.append(whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :])
    for data in damaged:
        for each in files(prompts_folder):
            each.unlink()
        file.write_bytes(data)
        with server() as client:
            reply = client.reply(**ASK)
        assert reply["choices"][0]["message"]["content"] == expected
        assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
        assert not file.exists()


def test_files_expire_a_day_after_their_last_use_and_killed_writes_go(prompts_folder):
    once()
    [file] = files(prompts_folder)
    (killed := file.with_name("killed.partial")).write_bytes(file.read_bytes()[:-9])
    for hours, expected in [(23, WHOLE), (25, 0)]:
        for each in prompts_folder.rglob("*.*"):
            os.utime(each, (then := time.time() - hours * 3600, then))
        assert once() == expected
        assert not killed.exists()


@pytest.mark.parametrize("limit", ["setting", "free space"])
def test_the_oldest_files_make_way_within_the_limit(prompts_folder, monkeypatch, limit):
    usage = namedtuple("usage", "free")
    settings = {"disk_bytes": 3000} if limit == "setting" else {}
    if not settings:
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(9500))
    bodies = [{"messages": user(letter * 200)} for letter in "abcd"]
    for body in bodies:
        once(body=body, prompt_cache=settings)
        assert sum(each.stat().st_size for each in files(prompts_folder)) <= 3000
    with server(prompt_cache=settings) as client:
        assert [cached(client, **body) > 100 for body in bodies] == [False, False, True, True]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_disk_that_takes_no_write_harms_no_request(prompts_folder, monkeypatch, caplog, code):
    def fail(file, *_):
        file.write(b"half")
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(disk, "write_snapshot", fail)
    runner = ScriptedRunner(can_save=True, sequences=1)
    with server(runner, prompt_cache={"memory_bytes": 0}) as client:
        assert all(client.text(**ASK | {"messages": user(it * 200)}) for it in "abcd")
    assert caplog.text.count(os.strerror(code)) == 1
    assert not [each for each in prompts_folder.rglob("*") if each.is_file()]


@pytest.mark.parametrize("fault", ["a file", "another user's"])
def test_a_folder_that_cannot_be_had_is_not_used(prompts_folder, monkeypatch, caplog, fault):
    prompts_folder.mkdir(parents=True)
    if fault == "a file":
        (prompts_folder / "prompts-v2").touch()
    else:
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    assert (once(), once()) == (0, 0)
    assert "Prompts are not saved in" in caplog.text


def test_an_exit_does_not_wait_long_for_a_slow_disk(prompts_folder, monkeypatch):
    def slowly(file, snapshot, deadline):
        wait_until(lambda: deadline.has_passed)
        write(file, snapshot, deadline)

    write = disk.write_snapshot
    monkeypatch.setattr(disk, "write_snapshot", slowly)
    monkeypatch.setattr(worker, "SAVING_SECONDS", 0.2)
    once()
    assert not [each for each in prompts_folder.rglob("*") if each.is_file()]


def test_two_servers_share_a_folder_and_one_may_delete_the_others_files(prompts_folder):
    with server(ScriptedRunner(can_save=True, sequences=1)) as first:
        [store] = first.gateway._prompt_cache._stores
        for letter in "ab":
            once(body={"messages": user(letter * 200)})
        wait_until(lambda: len(store._files()) == 2)
        assert cached(first, messages=user("a" * 200)) > 200
        shutil.rmtree(prompts_folder)
        assert cached(first, messages=user("b" * 200)) < 10
    assert files(prompts_folder)


def test_an_unloaded_model_finds_its_prompts_again():
    with server(model={"lazy": True, "idle_seconds": 0.05}) as client:
        cached(client)
        wait_until(lambda: client.gateway.models[0].state == "unloaded")
        assert cached(client) == WHOLE


@pytest.mark.parametrize("shape", [{}, {"window": 16}, {"can_trim": False}])
@pytest.mark.parametrize("is_bidirectional", [False, True])
def test_an_image_is_not_encoded_again_and_another_is_a_miss(shape, is_bidirectional):
    def ask(text):
        runner = Seeing(length=9, is_bidirectional=is_bidirectional, can_save=True, **shape)
        with server(runner) as client:
            reply = client.reply(**ASK | {"messages": showing("See", letters(text), "What?")})
        return reply["choices"], runner.vision.events.count("tile")

    first, again, other = map(ask, ["a long picture", "a long picture", "a long pasture"])
    assert (first[1], again) == (14, (first[0], 0))
    assert other[0] != first[0]


def test_the_commands_list_and_delete_saved_prompts(prompts_folder, capsys):
    once()
    [file] = files(prompts_folder)
    assert main(["models"]) == 0
    assert f"prompts     {file.parent.name}\n" in capsys.readouterr().out
    assert main(["rm", "--yes", file.parent.name]) == 0
    assert once() == 0


@pytest.mark.slow
@pytest.mark.parametrize("isolate", [False, True])
def test_a_process_saves_as_it_exits_and_a_killed_one_leaves_the_files_usable(isolate):
    options = {"delay": 0, "capacity": {"can_save": True}}
    model = {"source": "m", "backend": "slow", "isolate": isolate, "options": options}
    found = []
    for ending in (signal.SIGTERM, signal.SIGKILL, signal.SIGINT):
        with serving_process({"models": {"m": model}, "plugins": SLOW_BACKEND}) as client:
            found.append(cached(client))
            client.process.popen.send_signal(ending)
            client.process.popen.wait()
    assert found == [0, WHOLE, WHOLE]


def test_a_copy_of_the_files_is_useless_without_the_secret(prompts_folder, tmp_path, monkeypatch):
    assert (once(), once()) == (0, WHOLE)
    [old] = files(prompts_folder)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    assert once() == 0
    [new] = set(files(prompts_folder)) - {old}
    shutil.move(old, new)
    assert once() == 0


@pytest.mark.parametrize("restarts_first", [False, True])
def test_nothing_of_a_deleted_response_stays(prompts_folder, restarts_first):
    with server() as client:
        id = whole(client, input=SECRET, max_output_tokens=3)["id"]
        if not restarts_first:
            client.sdk.responses.delete(id)
    if restarts_first:
        assert files(prompts_folder)
        with server() as client:
            client.sdk.responses.delete(id)
    assert (files(prompts_folder), once()) == ([], 0)
