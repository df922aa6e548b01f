"""In a real browser."""

import json
import math
import re
import subprocess

import pytest
from playwright.sync_api import expect

from gateway.testing.scripted import ScriptedRunner, saying
from tests.support.browser import chromium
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
    client = serve(ScriptedRunner(saying(MARKUP)), plugins={"speculation": False})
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
