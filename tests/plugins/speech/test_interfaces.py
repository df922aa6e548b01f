"""The README, the command, a `Pipeline` and the playground."""

import json
import re

import pytest
from playwright.sync_api import expect

from gateway import Pipeline
from gateway.cli import main
from tests.support import recordings
from tests.support.browser import chromium
from tests.support.pages import examples
from tests.support.recordings import WHISPER, encoded, errors, wav

pytestmark = recordings.needs_recordings


@pytest.fixture
def talk(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    samples, said = recordings.sentences()[0]
    (tmp_path / "talk.mp3").write_bytes(encoded(samples, "mp3", "mp3"))
    return said


def test_the_readmes_examples(whisper, talk, tmp_path, capsys):
    *_, subtitles, steered = examples("README.md", "python")
    exec(subtitles + steered, {"client": whisper.sdk})
    assert re.match(r"1\n00:00:00,\d+ --> .*\nAnd Mr. John", (tmp_path / "talk.srt").read_text())
    assert errors(talk, capsys.readouterr().out) <= 1


def test_the_command_writes_subtitles_goes_on_past_a_bad_file_and_replaces_nothing(
    talk, tmp_path, capsys
):
    (tmp_path / "notes.wav").write_text("Not a sound")
    command = ["transcribe", "notes.wav", "talk.mp3", "--model", WHISPER]
    assert main([*command, "--field", "bad_words[]=leisure"]) == 1
    assert "notes.wav: it is not audio" in capsys.readouterr().err
    written = (tmp_path / "talk.srt").read_text()
    assert "Dashwood" in written
    assert "leisure" not in written
    assert main(command) != 0
    assert "talk.srt exists" in capsys.readouterr().err
    assert {it.name for it in tmp_path.iterdir()} == {"notes.wav", "talk.mp3", "talk.srt"}


def test_a_pipeline_transcribes_in_a_process_of_its_own(talk):
    progress = []
    with Pipeline(WHISPER, isolate=True) as pipeline:
        reply = pipeline.transcribe(
            "talk.mp3",
            response_format="verbose_json",
            use_beam_search=True,
            keywords=["Dashwood"],
            on_progress=lambda *seconds: progress.append(seconds),
        )
    assert errors(talk, reply["text"]) <= 1, json.dumps(reply)
    assert reply["segments"][-1]["end"] == pytest.approx(6.8, abs=0.3)
    assert progress == [pytest.approx((7.1, 7.1), abs=0.1)]


def test_the_playground_takes_a_file_and_the_microphone(whisper, talk, tmp_path):
    (tmp_path / "voice.wav").write_bytes(wav(recordings.sentences()[1][0]))
    (tmp_path / "<b>.wav").write_text("Not a sound")
    microphone = [
        "--use-fake-ui-for-media-stream",
        "--use-fake-device-for-media-stream",
        f"--use-file-for-fake-audio-capture={tmp_path}/voice.wav",
    ]
    with chromium(*microphone) as browser:
        page = browser.new_page()
        page.goto(whisper.url)
        expect(page.locator("[value=speech]")).to_be_checked()
        page.set_input_files("#recording", "<b>.wav")
        expect(page.locator(".error")).to_contain_text("not audio")
        expect(page.locator(".asked")).to_have_text("<b>.wav")
        page.fill("[name=names]", "Dashwood\n")
        page.set_input_files("#recording", "talk.mp3")
        expect(page.locator(".segments")).to_contain_text("00:00And Mr. John", timeout=60_000)
        page.click("#record")
        expect(page.locator("#record")).to_have_text("Finish")
        page.wait_for_timeout(3500)
        page.click("#record")
        expect(page.locator(".segments").nth(1)).to_contain_text("young man", timeout=60_000)
