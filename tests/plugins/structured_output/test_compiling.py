"""No grammar harms the server, and forced text is spelt right on any tokenizer."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import replace

import numpy as np
import psutil
import pytest
from llguidance import LLParserLimits

from gateway.testing import serve as serving
from gateway.testing.scripted import PIECES, TOKENIZER, ScriptedRunner, babble, encode
from gateway_structured_output import compiler, guide, trials
from tests.support.schemas import record
from tests.support.server import wait_until

ROOMY = {"schema_bytes": 10**7}
HELPER_THAT_STALLS_ON_SCHEMAS = """
import llguidance, pathlib, sys, time
real = llguidance.grammar_from
llguidance.grammar_from = lambda kind, text: time.sleep(600) if kind == "json" else real(kind, text)
exec(pathlib.Path(sys.argv[1]).read_text())
"""


@pytest.fixture
def tried(monkeypatch):
    """The texts that have gone to be compiled."""
    texts, run = [], trials.Trials.run
    monkeypatch.setattr(trials.Trials, "run", lambda *given: texts.append(given[2]) or run(*given))
    return texts


@pytest.fixture
def slow_schemas(monkeypatch):
    """A fast machine compiles even the largest real schema in a second."""
    command = [sys.executable, "-c", HELPER_THAT_STALLS_ON_SCHEMAS, trials.COMMAND[-1]]
    monkeypatch.setattr(trials, "COMMAND", command)


def helpers():
    """Those of an earlier test's server may be ending meanwhile."""
    found = set()
    for each in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            found |= {each} if trials.COMMAND[-1] in each.cmdline() else set()
    return found


def test_the_cache_keeps_the_latest_grammars(serve, tried):
    client = serve(plugins={"structured_output": {"cache_size": 2}})
    assert [client.text(prompt="Go", guided_regex=each) for each in "ABACAB"] == list("ABACAB")
    assert tried == list("ABCB")


def test_large_bounds_compile_once_for_a_whole_batch(serve, tried):
    notes = {"type": "array", "items": {"type": "string", "maxLength": 200}, "maxItems": 2000}
    schema = record(body={"type": "string", "maxLength": 50000}, refs=notes)
    texts = serve().texts(prompt=["Go", "On"], guided_json=schema)
    assert [text[:10] for text in texts] == ['{"body": "'] * 2
    assert len(tried) == 1


@pytest.mark.usefixtures("slow_schemas")
def test_a_slow_grammar_is_stopped_at_the_deadline_while_others_are_served(serve, tried):
    client = serve(plugins={"structured_output": {"compile_seconds": 3}})
    with ThreadPoolExecutor(1) as pool:
        refused = pool.submit(client.error, prompt="Go", guided_json={"const": "a"})
        wait_until(lambda: tried)
        assert client.text(prompt="Go", guided_regex="A") == "A"
        assert not refused.done()
        assert "over 3 seconds" in refused.result()["message"]


@pytest.mark.slow
@pytest.mark.usefixtures("slow_schemas")
def test_a_grammar_stops_compiling_when_its_last_client_leaves(serve, tried, caplog):
    before = helpers()
    client = serve(plugins={"structured_output": {"compile_seconds": 3600}})
    [model] = client.gateway.models
    with ExitStack() as stack:
        first, *_ = (
            stack.enter_context(client.unread(prompt="Go", guided_json={"const": name}))
            for name in "aabcdefghijk"
        )
        wait_until(lambda: model.load == 12 and len(tried) == trials.MOST_AT_ONCE)
        first.close()
        wait_until(lambda: model.load == 11)
        started = helpers() - before
        assert len(tried) == trials.MOST_AT_ONCE
    wait_until(lambda: sum(not each.is_running() for each in started) >= trials.MOST_AT_ONCE)
    assert client.text(prompt="Go", guided_regex="A") == "A"
    assert "ERROR" not in caplog.text


def test_a_grammar_that_would_crash_the_process_is_refused(serve):
    client = serve(limits=ROOMY)
    chain = {f"d{n}": {"items": {"$ref": f"#/$defs/d{n + 1}"}} for n in range(5000)}
    schema = {"$ref": "#/$defs/d0", "$defs": chain | {"d5000": {}}}
    rules = "".join(f'r{n}: "a" r{n + 1}\n' for n in range(20000))
    for field in ({"guided_json": schema}, {"guided_grammar": f'start: r0\n{rules}r20000: "b"'}):
        assert "too deeply nested" in client.error(prompt="Go", **field)["message"]
    assert client.text(prompt="Go", guided_regex="A") == "A"


def test_a_grammar_that_fails_midway_is_an_error_and_is_compiled_afresh(serve, tried, monkeypatch):
    monkeypatch.setattr(compiler, "LIMITS", LLParserLimits(max_items_in_row=2000))
    client = serve()
    grammar = "start: /[a-z]/ x\nx: " + " | ".join(f'"A" r{n}' for n in range(2100)) + "\n"
    grammar += "".join(f'r{n}: "{n}" | r{n} "B"\n' for n in range(2100))
    for _ in range(2):
        assert client.error(prompt="Go", guided_grammar=grammar)["param"] == "guided_grammar"
    assert len(tried) == 2


def test_an_ambiguous_grammar_is_stopped_once_it_slows_the_engine(serve, monkeypatch):
    monkeypatch.setattr(guide, "SECONDS_FOR_A_TOKEN", 0.002)
    monkeypatch.setattr(guide, "SECONDS_IN_HAND", 0.1)
    client, request = serve(), {"prompt": "Go", "max_tokens": 600}
    grammar = "root ::= x\nx ::= [a-z] | x x"
    assert "too slow" in client.error(**request, guided_grammar=grammar)["message"]
    assert len(client.text(**request, guided_grammar="root ::= [a-z]+")) == 600


def test_a_helper_that_has_died_is_replaced_and_none_outlives_the_server(serve):
    before = helpers()
    client = serve()
    assert client.text(prompt="Go", guided_regex="A") == "A"
    [helper] = helpers() - before
    helper.kill()
    wait_until(lambda: helper.status() == psutil.STATUS_ZOMBIE)
    assert client.text(prompt="Go", guided_regex="B") == "B"
    before = helpers()
    with serving():
        wait_until(lambda: helpers() - before)
    assert not helpers() - before


@pytest.mark.parametrize(
    "change",
    [lambda text: f" {text}", str.lower, lambda text: text.replace("é", "")],
    ids=["adds a space", "normalises", "drops a character"],
)
def test_forced_text_is_spelt_exactly_where_the_encoder_would_change_it(serve, change):
    tokenizer = replace(
        TOKENIZER,
        encode=lambda text, control: encode(change(text), control=control),
        pieces=[*PIECES, b"", b"Caf"],
    )
    runner = ScriptedRunner(
        lambda ids: np.append(babble(ids), np.float32([0, 0])), tokenizer=tokenizer
    )
    assert serve(runner).text(prompt="go", guided_choice=["Café <s>"]) == "Café <s>"
