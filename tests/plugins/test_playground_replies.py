"""In a real browser: decisions, and that the page says what is so about each reply."""

import json
import re
import subprocess
import threading
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect

from gateway import Delta
from gateway.testing.scripted import ScriptedBackend, ScriptedRunner, babble, saying
from tests.plugins import test_playground
from tests.plugins.test_playground import AWKWARD, asked_of, said_in, send
from tests.support.agents import HERMES, LAMP, OPENER
from tests.support.documents import pdf
from tests.support.plugins import plugin
from tests.support.seeing import Seeing, data_url, letters
from tests.support.server import CHAT, running, user

pytestmark = pytest.mark.slow
browser, visit = test_playground.browser, test_playground.visit


def copied(page, language):
    page.get_by_text(f"Copy as {language}").last.click()
    return page.evaluate("navigator.clipboard.readText()")


def field(page, name):
    page.locator("#more").evaluate("details => details.open = true")
    return page.get_by_label(name)


def test_an_answer_from_before_the_list_of_models_or_another_model_is_sent(serve, visit):
    client = serve(
        ScriptedRunner(saying("Hm.</think>Yes")),
        model={"chat_template": OPENER},
        others={"other": {}},
        server={"api_keys": ["a"]},
    )
    page, held = visit(client), []
    bodies = asked_of(page)
    page.route("**/v1/models", lambda route: held.append(route))
    send(page, "1", key="a")
    expect(page.locator("h3")).to_have_text("default")
    expect(page.locator(".choice details p")).to_have_text("Hm.")
    held.pop().continue_()
    expect(page.locator("[name=model]")).to_have_value("fake")
    send(page, "2")
    page.select_option("[name=model]", "other")
    send(page, "3", max_tokens=1)
    assert list(map(said_in, bodies[1:])) == [["1", "Yes", "2"], ["1", "Yes", "2", "Yes", "3"]]


def test_a_model_that_has_gone_refreshes_the_list(serve, visit):
    models = {"old": {"source": "old", "backend": "scripted"}}
    with running({"models": models}, {"scripted": ScriptedBackend(old=ScriptedRunner())}) as client:
        page = visit(client)
        expect(page.locator("[data-field]").first).to_be_attached()
    serve(ScriptedRunner(saying("New")), server={"port": client.http.base_url.port})
    send(page, "Go")
    expect(page.locator(".error")).to_contain_text("old")
    expect(page.locator("[name=model] option")).to_have_text(["fake"])
    page.press("#prompt", "Enter")
    expect(page.locator(".text")).to_have_text("New")


def test_an_echoed_prompt_shows_once_and_its_first_token_has_no_figure(serve, visit):
    page = visit(client := serve())
    page.get_by_text("Completion", exact=True).click()
    field(page, "echo").select_option("true")
    send(page, "Go", temperature=0, max_tokens=2)
    choice = client.choice(prompt="Go", echo=True, temperature=0, max_tokens=2, logprobs=0)
    expect(page.locator(".text")).to_have_text(choice["text"])
    expect(page.locator(".text [data-level]")).to_have_text(choice["logprobs"]["tokens"][1:])


def test_a_phone_follows_a_long_reply_and_keeps_stop_in_reach(serve, visit):
    page = visit(serve(ScriptedRunner(saying("a\n" * 60 + "z"))))
    page.set_viewport_size({"width": 360, "height": 640})
    page.fill("[name=max_tokens]", "200")  # This scrolls down to the settings.
    page.fill("#prompt", "Go")
    page.press("#prompt", "Enter")
    expect(page.locator(".count")).to_contain_text("out")
    # Stop takes the place of Send.
    for part in (".text [data-level]", "#send", "#clear"):
        expect(page.locator(part).last).to_be_in_viewport(ratio=1)
    assert page.evaluate("document.documentElement.scrollWidth") == 360


def test_lists_are_typed_as_lists_under_their_plugins_with_help(serve, visit):
    page = visit(client := serve())
    bodies = asked_of(page)
    field(page, "bad_words").fill("pirate\n\n[INST] a, b\n")
    field(page, "dry_multiplier").fill("0.8")
    field(page, "dry_sequence_breakers").fill('["\\n"]')
    field(page, "allowed_token_ids").fill("97, 98 99")
    send(page, "Go", max_tokens=2)
    expect(page.locator(".text")).to_have_text(re.compile("^[abc]{2}$"))
    assert (
        json.loads(bodies[0]).items()
        >= {
            "bad_words": ["pirate", "[INST] a, b"],
            "dry_sequence_breakers": ["\n"],
            "allowed_token_ids": [97, 98, 99],
        }.items()
    )
    body = client.http.get("/openapi.json").json()["paths"][CHAT]["post"]["requestBody"]
    schemas = body["content"]["application/json"]["schema"]["properties"]
    for name in ("bad_words", "dry_multiplier"):
        group = page.get_by_role("group", name=schemas[name]["x-plugin"], exact=True)
        expect(group.get_by_label(name)).to_be_visible()
        expect(group.get_by_text(schemas[name]["description"])).to_be_visible()
    expect(page.locator("legend", has_text="infill")).to_be_hidden()


@pytest.mark.parametrize(
    ("keep_alive", "status"),
    [(600, r"nothing from the server for 2\d s"), (0.1, "waiting for the model")],
)
def test_a_reply_that_stalls_says_so_and_may_go_on(serve, visit, keep_alive, status):
    go_on = threading.Event()

    def stalling(tokens):
        if tokens[-1] == ord("2"):
            go_on.wait(20)
        return saying("123")(tokens)

    page = visit(serve(ScriptedRunner(stalling), server={"keep_alive_seconds": keep_alive}))
    page.clock.install()
    page.fill("#prompt", "Go")
    page.press("#prompt", "Enter")
    expect(page.locator(".text")).to_have_text("12")
    page.clock.fast_forward(20_000)
    expect(page.locator(".speed")).to_have_text(re.compile(status))
    expect(page.locator("#stop")).to_be_visible()
    go_on.set()
    expect(page.locator(".count")).to_contain_text("out")
    expect(page.locator(".text")).to_have_text("123")


def test_a_tool_call_as_python_prints_the_call(agent, visit, capsys):
    page = visit(client := agent(HERMES))
    client.say('<tool_call>\n{"name": "set_lamp", "arguments": {"state": "on"}}\n</tool_call>')
    field(page, "tools").fill(json.dumps([LAMP]))
    send(page, "Go", temperature=0)
    expect(page.locator(".text")).to_have_text('set_lamp {"state": "on"}')
    exec(copied(page, "Python"), {})
    assert capsys.readouterr().out == 'set_lamp {"state": "on"}\n'


def test_a_forced_reply_claims_no_rate(serve, visit):
    page = visit(serve(ScriptedRunner(delay=0.1, batch_logits=32)))
    page.check("[name=constrain]")
    send(page, "Go", schema=json.dumps({"const": "a" * 40}))
    expect(page.locator(".text")).to_have_text(json.dumps("a" * 40))
    expect(page.locator(".speed")).to_have_text(re.compile(r"^all in \d+ ms$"))


def undecided(tokens):
    """Every label has a chance, which depends on all that was read."""
    logits = np.full_like(babble(tokens), -50)
    logits[[*b"ABCN"]] = babble(tokens)[[*b"abcn"]] / 4
    logits[[*b"Yeos"]] = 0
    return logits


def expect_bars(page, chances):
    rows = page.locator(".decision").last.locator(".bars > div")
    expect(rows).to_have_text([f"{name}{100 * it:.1f}%" for name, it in chances.items()])
    widths = rows.locator("i").evaluate_all("all => all.map(it => parseFloat(it.style.width))")
    assert widths == pytest.approx([100 * it for it in chances.values()], abs=0.01)
    expect(page.locator(".decision .chosen").last).to_contain_text(max(chances, key=chances.get))


@pytest.mark.parametrize("template", [None, OPENER], ids=["plain", "thinking"])
def test_a_decision_shows_each_options_chance_and_its_request_as_code(
    serve, visit, capsys, template
):
    page = visit(client := serve(Seeing(undecided), model={"chat_template": template}))

    def answer_to(input, **question):
        body = {"input": input, "questions": [{"instructions": "Well?", **question}]}
        return client.http.post("/v1/decisions", json=body).json()["answers"][0]

    page.check("[name=constrain]")
    page.fill("[name=schema]", "{")  # It is no part of a decision.
    page.get_by_text("Decision", exact=True).click()
    expect(page.locator("[name=temperature]")).to_be_hidden()
    send(page, AWKWARD, instructions="Well?")
    yes = answer_to(AWKWARD, type="predicate")["probability"]
    expect_bars(page, {"Yes": yes, "No": 1 - yes})
    send(page, "Go", options="a\na")
    expect(page.locator(".error")).to_contain_text("listed twice")

    page.set_input_files("#files", {"name": "a", "mimeType": "image/png", "buffer": letters("a")})
    expect(page.locator("#attached img")).to_have_count(1)
    send(page, "Go", options=f"a cat \n\n{AWKWARD}\ndog\n")
    image = {"type": "input_image", "image_url": data_url(letters("a"))}
    answer = answer_to(
        user([image, {"type": "input_text", "text": "Go"}]),
        type="choice",
        choices=[{"value": it} for it in ("a cat", AWKWARD, "dog")],
    )
    expect_bars(page, {it["value"]: it["probability"] for it in answer["probabilities"]})
    reply = subprocess.run(["sh", "-c", copied(page, "curl")], capture_output=True, check=True)
    assert json.loads(reply.stdout)["answers"] == [answer]
    exec(copied(page, "Python"), {})
    assert json.loads(capsys.readouterr().out) == answer


def test_curl_runs_with_a_large_photo(serve, visit, tmp_path):
    page = visit(serve(Seeing(saying("A cat"))))
    photo = letters("a") + np.random.default_rng(0).bytes(134_000)
    page.set_input_files("#files", {"name": "a.png", "mimeType": "image/png", "buffer": photo})
    expect(page.locator("#attached img")).to_have_count(1)
    send(page, AWKWARD + "\nJSON\n")
    (script := tmp_path / "pasted").write_text(copied(page, "curl"))
    assert script.stat().st_size > 2**17
    reply = json.loads(subprocess.run(["sh", script], capture_output=True, check=True).stdout)
    assert reply["choices"][0]["message"]["content"] == "A cat"


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_a_double_click_on_stop_only_stops(serve, visit, mode):
    page = visit(serve(ScriptedRunner(delay=0.05)))
    bodies = asked_of(page)
    page.get_by_text(mode, exact=True).click()
    page.fill("#prompt", "Go")
    page.press("#prompt", "Enter")
    expect(page.locator(".speed")).to_have_text("writing")
    page.fill("#prompt", "Half a dra")
    page.hover("#stop")
    for count in (1, 2):
        page.mouse.down(click_count=count)
        page.mouse.up(click_count=count)
        expect(page.locator("#send")).to_be_visible()
    expect(page.locator(".speed")).to_have_text(["stopped"])
    expect(page.locator("#prompt")).to_have_value("Half a dra")
    assert len(bodies) == 1


def test_whatever_a_plugin_adds_to_a_reply_is_shown(serve, visit):
    async def stamping(events):
        async for event in events:
            is_last = isinstance(event, Delta) and event.finish_reason
            yield replace(event, extra={**event.extra, "stamp": AWKWARD}) if is_last else event

    client = serve(extra={"stamping": plugin(gateway_transform=lambda: stamping)})
    page, schema = visit(client), {"enum": ["north", "south"]}
    page.check("[name=constrain]")
    field(page, "confidence").select_option("true")
    field(page, "prompt_logprobs").fill("1")
    send(page, "Go", temperature=0, schema=json.dumps(schema))
    format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    asked = {"temperature": 0, "confidence": True, "prompt_logprobs": 1, "response_format": format}
    reply = client.post(
        {"messages": user("Go"), "logprobs": True, "top_logprobs": 5, **asked}
    ).json()
    whole = reply | reply["choices"][0]
    for name in ("stamp", "confidence", "prompt_logprobs"):
        shown = page.locator(".extras details").filter(has=page.get_by_text(name, exact=True))
        expect(shown.locator("pre")).not_to_be_empty()
        assert json.loads(shown.locator("pre").inner_text()) == whole[name]
    expect(page.locator(".extras details")).to_have_count(3)


def test_a_tool_call_can_be_answered_and_both_are_sent(agent, visit):
    page = visit(client := agent(HERMES))
    bodies = asked_of(page)
    call = '<tool_call>\n{"name": "set_lamp", "arguments": {"state": "on"}}\n</tool_call>'
    field(page, "tools").fill(json.dumps([LAMP]))
    client.say(call)
    send(page, "Light", temperature=0)
    page.get_by_label("Result of set_lamp").fill(AWKWARD)
    client.say("Done")
    page.get_by_text("Send results").click()
    expect(page.locator(".text").last).to_have_text("Done")
    expect(page.get_by_text("Send results")).to_have_count(0)
    client.say(call)
    send(page, "Again")
    client.say("Fine")
    send(page, "Never mind")
    expect(page.locator(".text").last).to_have_text("Fine")
    _, answered, _, last = (json.loads(each)["messages"] for each in bodies)
    assert last[:3] == answered
    assert [(it["role"], it["content"]) for it in last] == [
        *[("user", "Light"), ("assistant", ""), ("tool", AWKWARD), ("assistant", "Done")],
        *[("user", "Again"), ("assistant", ""), ("tool", "No result was given.")],
        ("user", "Never mind"),
    ]
    [made] = last[1]["tool_calls"]
    assert made["function"] == {"name": "set_lamp", "arguments": '{"state": "on"}'}
    assert made["id"] == last[2]["tool_call_id"]


def test_the_page_says_what_is_attached_and_which_fields_are_set(serve, visit):
    page = visit(client := serve(ScriptedRunner(saying("Read"))))

    def choose(name, kind, data):
        page.set_input_files("#files", {"name": name, "mimeType": kind, "buffer": data})
        expect(page.locator("#attached button")).to_have_count(1)

    choose("bill.pdf", "application/pdf", pdf("Pay 42 euros"))
    expect(page.locator("#attached")).to_have_text("bill.pdf")
    send(page, "Go")
    expect(page.locator(".asked")).to_contain_text("bill.pdf")
    assert b"Pay 42 euros" in bytes(id for id in client.runner.fed if id < 256)
    choose("a.zip", "application/zip", b"PK\0\xff")
    send(page, "And this?")
    expect(page.locator(".error")).to_contain_text("reads only PDFs")
    page.click("#clear")
    expect(page.locator("#attached button")).to_have_count(0)

    field(page, "bad_words").fill("pirate")
    page.click("#more summary")
    expect(page.locator("#more summary")).to_have_text("Plugins' fields: bad_words")
    field(page, "bad_words").fill("")
    expect(page.locator("#more summary")).to_have_text("Plugins' fields")
