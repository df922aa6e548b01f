"""In a real browser."""

import json
import math
import re
import subprocess
from typing import Literal

import numpy as np
import pytest
from playwright.sync_api import expect
from pydantic import BaseModel

from gateway.testing.scripted import ScriptedRunner, babble, saying
from tests.support.browser import chromium
from tests.support.plugins import SLOW_BACKEND, plugin
from tests.support.process import serving_process
from tests.support.seeing import Seeing, letters
from tests.support.server import user, wait_until

MARKUP = "<img src=x onerror=alert(1)> & é🦙"
AWKWARD = 'It\'s "$HOME" `id` \\ <b>é</b>'


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser):
    """Opens the page, and fails the test if the page throws, or asks another site for anything."""
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []

    def open(client):
        page = context.new_page()
        page.on("pageerror", lambda error: faults.append(error))
        page.on("request", lambda it: it.url.startswith(client.url) or faults.append(it.url))
        with page.expect_response("**/v1/models"):
            page.goto(client.url)
        return page

    yield open
    context.close()
    assert not faults


def send(page, prompt, **settings):
    for name, value in settings.items():
        page.fill(f"[name={name}]", str(value))
    page.fill("#prompt", prompt)
    page.press("#prompt", "Enter")
    expect(page.locator("#stop")).to_be_hidden()


def test_a_chat_by_keyboard_stays_text_and_shows_true_alternatives(serve, visit):
    # With no drafts, the runner is fed only what the page sent and the reply.
    client = serve(ScriptedRunner(saying(MARKUP), delay=0.04), plugins={"speculation": False})
    page = visit(client)
    page.keyboard.type(AWKWARD + "\n")
    expect(page.locator(".speed")).to_contain_text("tokens/s")
    expect(page.locator(".asked")).to_have_text(AWKWARD)
    expect(page.locator(".text")).to_have_text(MARKUP)
    assert not page.locator("#transcript img, .asked b").count()
    for key in ("Shift+Tab", "Shift+Tab", "Shift+Tab", "ArrowRight"):
        page.keyboard.press(key)
    expect(page.locator("#alternatives .chosen")).to_have_text("i100.0%")
    send(page, "More")
    assert bytes(id for id in client.runner.fed if id < 256).endswith(
        f"user: Moreassistant: {MARKUP}".encode()
    )

    client = serve()
    page = visit(client)
    send(page, "Go", temperature=0, max_tokens=3)
    choice = client.choice(
        messages=user("Go"), temperature=0, max_tokens=3, logprobs=True, top_logprobs=5
    )
    page.locator(".text [data-level]").nth(1).hover()
    top = choice["logprobs"]["content"][1]["top_logprobs"]
    expect(page.locator("#alternatives > div")).to_have_text(
        [f"{each['token']}{100 * math.exp(each['logprob']):.1f}%" for each in top]
    )
    light = page.evaluate("getComputedStyle(document.body).backgroundColor")
    page.emulate_media(color_scheme="dark")
    dark = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (
        min(map(int, re.findall(r"\d+", light)))
        > 200
        > 50
        > max(map(int, re.findall(r"\d+", dark)))
    )


def test_beams_on_two_models_and_their_requests_as_code(serve, visit, capsys, monkeypatch):
    client = serve(others={"other": {}}, server={"api_keys": ["secret"]})
    page = visit(client)
    expect(page.locator("[name=key]")).to_be_focused()
    page.keyboard.type("secret\n")
    page.select_option("[name=rival]", "other")
    page.get_by_text("Completion").click()
    send(page, AWKWARD, beams=2, max_tokens=4)
    request = {"prompt": AWKWARD, "n": 2, "use_beam_search": True, "max_tokens": 4}
    choices = client.with_key("secret").reply(**request)["choices"]
    texts = [each["text"] for each in choices]
    expect(page.locator("h3")).to_have_text(["fake", "other"])
    expect(page.locator(".text")).to_have_text([AWKWARD + each for each in texts] * 2)
    expect(page.locator(".score")).to_have_text(
        [f"#{n} {it['beam_score']:.3f}" for n, it in enumerate(choices, 1)] * 2
    )
    expect(page.locator(".speed")).to_contain_text(["tokens/s"] * 2)

    def copied(language):
        page.get_by_text(f"Copy as {language}").first.click()
        code = page.evaluate("navigator.clipboard.readText()")
        assert "secret" not in code
        return code

    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    reply = subprocess.run(["sh", "-c", copied("curl")], capture_output=True, check=True).stdout
    assert [each["text"] for each in json.loads(reply)["choices"]] == texts
    exec(copied("Python"), {})
    assert capsys.readouterr().out.split() == texts


def test_the_page_takes_a_schema_shows_errors_and_stops_a_reply(serve, visit):
    client = serve(ScriptedRunner(delay=0.002))
    page = visit(client)
    page.check("[name=constrain]")
    send(page, "Go", schema="{")
    expect(page.locator("#schema-note")).to_contain_text("JSON")
    expect(page.locator(".reply")).to_have_count(0)
    send(page, "Go", schema='{"type": "array", "uniqueItems": true}')
    expect(page.locator(".error")).to_contain_text("uniqueItems")
    expect(page.locator("#prompt")).to_have_value("Go")
    send(page, "Go", schema='{"const": {"a": 1}}')
    expect(page.locator(".text")).to_have_text('{"a": 1}')

    page.uncheck("[name=constrain]")
    page.fill("[name=max_tokens]", "8000")
    page.fill("#prompt", "On and on")
    page.press("#prompt", "Enter")
    expect(page.locator(".speed").last).to_have_text("writing")
    page.keyboard.press("Escape")
    expect(page.locator(".speed").last).to_have_text("stopped")
    wait_until(lambda: not client.gateway.models[0].load)


def test_the_api_reference_needs_no_other_site(visit, serve):
    page = visit(client := serve())
    page.goto(f"{client.url}/docs")
    page.get_by_text("/v1/messages", exact=True).click()
    expect(page.get_by_text("Request body")).to_be_visible()


def test_an_image_goes_with_a_message_and_stays_in_the_conversation(visit, serve):
    page = visit(client := serve(Seeing(saying("Red."))))
    for name in "ab":
        file = {"name": f"{name}.png", "mimeType": "image/png", "buffer": letters(name)}
        page.set_input_files("#files", file)
    expect(page.locator("#attached img")).to_have_count(2)
    page.locator("#attached button").first.click()
    send(page, "What?")
    send(page, "Why?")
    assert page.locator(".asked img").evaluate("image => image.naturalWidth") == 1
    assert client.runner.last_read().startswith(
        "user: [bbb]What?<end>assistant: Red.<end>user: Why?"
    )


def asked_of(page):
    """A list that gets the text of each request for a reply."""
    bodies = []
    page.on("request", lambda it: it.post_data and bodies.append(it.post_data))
    return bodies


def said_in(body):
    return [each["content"] for each in json.loads(body)["messages"]]


@pytest.mark.parametrize("mode", ["Chat", "Completion"])
def test_a_character_shows_all_its_tokens_and_a_line_break_is_marked(serve, visit, mode):
    def unsure(tokens):
        logits = saying("中\nb")(tokens)
        return np.where(logits == 40, 0, np.where(np.arange(len(logits)) == 0, -0.4, -99))

    page = visit(serve(ScriptedRunner(lambda tokens: unsure(tokens).astype(np.float32))))
    page.get_by_text(mode, exact=True).click()
    send(page, "Go", temperature=0)
    character, line_break, _ = page.locator(".text [data-level]").all()
    character.hover()
    expect(page.locator("#alternatives p")).to_have_text(
        ["中 as a whole: 21.5%", "Token 1 of 3", "Token 2 of 3", "Token 3 of 3"]
    )
    expect(page.locator("#alternatives span:last-child")).to_have_text(
        ["59.9%", "40.1%", "<0.1%"] * 3
    )
    expect(page.locator("#alternatives p + .chosen")).to_contain_text(["xe4", "xb8", "xad"])
    assert [it.get_attribute("data-level") for it in (character, line_break)] == ["2", "3"]
    box = line_break.evaluate("span => span.getClientRects()[0].toJSON()")
    assert box["width"] > 5
    page.mouse.move(box["x"] + 3, box["y"] + 5)
    expect(page.locator("#alternatives .chosen")).to_have_text("↵59.9%")


def test_a_tapped_token_keeps_its_popup(serve, browser):
    with browser.new_context(has_touch=True) as context:
        page = context.new_page()
        page.goto(serve(ScriptedRunner(saying("ab"))).url)
        send(page, "Go")
        page.locator(".text [data-level]").last.tap()
        page.wait_for_timeout(100)
        expect(page.locator("#alternatives .chosen")).to_be_visible()
        page.locator(".asked").tap()
        expect(page.locator("#alternatives")).to_be_hidden()


def test_the_page_outlives_its_server(visit, serve):
    model = {"source": "m", "backend": "slow"}
    with serving_process({"models": {"old": model}, "plugins": SLOW_BACKEND}) as client:
        page = visit(client)
        page.keyboard.type("Go\n")
        expect(page.locator(".speed")).to_have_text("writing")
        client.process.popen.kill()
    expect(page.locator(".error")).to_contain_text("The server went away")
    send(page, "Again")
    expect(page.locator(".error").last).to_have_text("The server cannot be reached.")
    expect(page.locator("#notice")).to_contain_text("keeps trying")
    serve(server={"port": client.http.base_url.port})
    expect(page.locator("[name=model]")).to_have_value("fake")
    expect(page.locator("#notice")).to_be_empty()


def test_each_model_is_sent_what_the_transcript_shows_for_it(serve, visit):
    client = serve(ScriptedRunner(saying("left")), others={"other": {}})
    client.runners["other"].script = saying("right")
    page = visit(client)
    bodies = asked_of(page)
    page.select_option("[name=rival]", "other")
    send(page, "1")
    client.runner.script = lambda tokens: 1 / 0
    send(page, "2")
    client.runner.script, client.runner.delay = babble, 0.5
    page.fill("#prompt", "3")
    page.locator("#send").dblclick()
    expect(page.locator(".speed").nth(4)).to_have_text("reading")
    page.keyboard.press("Escape")
    expect(page.locator(".speed")).to_contain_text(["stopped"] * 2)
    page.select_option("[name=model]", "other")
    page.select_option("[name=rival]", "")
    send(page, "4", system="Be kind.")
    expect(page.locator(".asked")).to_have_text([*"1234"])
    assert list(map(said_in, bodies[4:])) == [
        ["1", "left", "2", "3"],
        ["Be kind.", "1", "right", "2", "right", "3", "4"],
    ]


def test_focus_and_choices_stay_as_the_key_changes(serve, visit):
    page = visit(serve(others={"other": {}}, server={"api_keys": ["a", "b"]}))
    expect(page.locator("[name=key]")).to_be_focused()
    page.keyboard.type("wrong")
    page.click("#prompt")
    expect(page.locator("#notice")).to_contain_text("refuses")
    page.keyboard.type("Hello")
    expect(page.locator("#prompt")).to_have_value("Hello")
    for key in "ab":
        page.fill("[name=key]", key)
        with page.expect_response("**/openapi.json"):
            page.press("[name=key]", "Enter")
        if key == "a":
            page.select_option("[name=model]", "other")
    expect(page.locator("[name=model]")).to_have_value("other")


def test_a_third_partys_fields_get_controls_and_json_goes_as_typed(serve, visit, capsys):
    class Fields(BaseModel):
        mood: Literal["calm", "wild"] = "calm"
        motto: str = ""
        marks: list[int] = []
        zest: float = 0

    seen, big = [], 9007199254740993
    mine = plugin(
        gateway_request_fields=lambda dialect: Fields if dialect == "chat" else None,
        gateway_prepare=lambda generation: seen.append(generation),
    )
    page = visit(serve(extra={"mine": mine}))
    page.get_by_text("Plugins' fields").click()
    page.get_by_label("mood").select_option("wild")
    page.get_by_label("motto").fill('"$&')
    page.get_by_label("zest").fill("-.5")
    page.get_by_label("tool_choice").fill("none")
    page.get_by_label("marks").fill(f"[{big}")
    page.check("[name=constrain]")
    schema = {
        "properties": {"b": {"const": 1}, "2024": {"const": 2}},
        "required": ["b", "2024"],
        "title": "$'",
        "x-id": big,
    }
    send(page, "Go", seed=big, schema=json.dumps(schema | {"type": "object"}))
    assert not seen
    page.get_by_label("marks").fill(f"[{big}]")
    send(page, "Go")
    expect(page.locator(".text")).to_have_text('{"b": 1, "2024": 2}')
    page.get_by_text("Copy as Python").click()
    exec(page.evaluate("navigator.clipboard.readText()"), {})
    assert capsys.readouterr().out == '{"b": 1, "2024": 2}\n'
    for each in seen:
        assert {"mood": "wild", "motto": '"$&', "marks": [big]}.items() <= each.fields.items()
        assert {"zest": -0.5, "tool_choice": "none"}.items() <= each.fields.items()
        assert (
            each.sampling.seed == each.fields["response_format"].json_schema.schema_["x-id"] == big
        )
    page.get_by_text("Completion", exact=True).click()
    expect(page.get_by_label("mood")).to_be_hidden()
