"""OpenAI's SDK, with whisper-tiny and recordings of real people."""

import re
from itertools import pairwise

import httpx
import numpy as np
import openai
import pytest
from openai.types.audio import Transcription, TranscriptionVerbose

from gateway import LogitsProcessor
from tests.support import recordings
from tests.support.plugins import plugin
from tests.support.recordings import RATE, WHISPER, encoded, errors, silence, wav, words
from tests.support.server import error_in, running, user

pytestmark = recordings.needs_recordings
VERBOSE = {"response_format": "verbose_json", "timestamp_granularities": ["word", "segment"]}


def transcribe(client, samples, extra=None, **fields):
    create = client.sdk.audio.transcriptions.create
    return create(model="default", file=wav(samples), extra_body=extra, **fields)


def post(client, file, **fields):
    return httpx.post(f"{client.url}/v1/audio/transcriptions", data=fields, files={"file": file})


def test_a_sentence_in_every_format(whisper):
    samples, said = recordings.sentences()[0]
    reply = transcribe(whisper, samples, include=["logprobs"])
    Transcription.model_validate(reply.to_dict())
    assert words(reply.text) == words(said)
    assert "".join(it.token for it in reply.logprobs).strip() == reply.text
    assert (reply.usage.seconds, reply.languages[0].code) == (8, "en")
    assert transcribe(whisper, samples, response_format="text") == reply.text + "\n"

    verbose = TranscriptionVerbose.model_validate(transcribe(whisper, samples, **VERBOSE).to_dict())
    assert (verbose.text, verbose.language, verbose.duration) == (reply.text, "english", 7.1)
    assert "".join(it.text for it in verbose.segments).strip() == reply.text
    assert len(verbose.words) == len(said.split())

    for kind, head, point in [("srt", "1\n", ","), ("vtt", "WEBVTT\n\n", ".")]:
        text = transcribe(whisper, samples, response_format=kind)
        assert text.startswith(f"{head}00:00:{verbose.segments[0].start:06.3f}".replace(".", point))
        assert re.findall("[a-z']+", text.removeprefix(head)) == re.findall("[a-z']+", reply.text)


def test_a_long_recording_loses_no_word_keeps_its_times_and_streams(whisper):
    clips = [*recordings.sentences(), *recordings.sentences()[::-1]]
    pauses = [0.3, 0.1, 0.5, 0.2, 0.1, 0.3, 40, 0.2, 0.1, 0.1]
    parts = [np.append(it, silence(pause)) for (it, _), pause in zip(clips, pauses, strict=True)]
    starts = np.cumsum([0, *map(len, parts)]) / RATE
    reply = transcribe(whisper, np.concatenate(parts), **VERBOSE)
    for (samples, said), start in zip(clips, starts, strict=False):
        end = start + len(samples) / RATE
        heard = [it.word for it in reply.words if start < (it.start + it.end) / 2 < end]
        assert abs(len(words(" ".join(heard))) - len(said.split())) <= 2, (said, heard)
    assert errors(" ".join(said for _, said in clips), reply.text) < 0.12 * len(reply.words)
    assert all(one.start <= one.end <= two.start for one, two in pairwise(reply.words))

    *deltas, done = transcribe(whisper, np.concatenate(parts), stream=True)
    assert len(deltas) >= 2
    assert errors(reply.text, done.text) <= 2
    assert "".join(it.delta for it in deltas) == done.text


def test_a_language_is_detected_given_or_translated(whisper):
    samples, said = next(
        it for it in recordings.announcements("es") if 15 < len(it[1].split()) < 25
    )
    reply = transcribe(whisper, samples, response_format="verbose_json")
    assert reply.language == "spanish"
    assert all("ya ha sido" in text for text in (said, reply.text))
    assert transcribe(whisper, samples, language="pt-BR").languages[0].code == "pt"
    english = whisper.sdk.audio.translations.create(model="default", file=wav(samples)).text
    assert {"the", "please", "your"} & {*words(english)}


def test_speech_after_a_long_pause_is_heard(whisper):
    (first, one), (second, two) = recordings.sentences()[1:3]
    heard = transcribe(whisper, np.concatenate([first, silence(15), second])).text
    assert errors(f"{one} {two}", heard) <= 3


def test_silence_noise_and_music_give_no_words(whisper):
    noise = np.random.default_rng(0).normal(size=12 * RATE)
    tunes = [piece[10 * RATE : 38 * RATE] for piece in recordings.music()[1::3]]
    for samples in [silence(40), silence(0.01), 0.001 * noise, 0.2 * noise, *tunes]:
        assert transcribe(whisper, samples).text == ""
    assert transcribe(whisper, silence(1), response_format="vtt") == "WEBVTT\n\n"
    samples, said = recordings.sentences()[2]
    for mixed in (samples / 50, np.append(tunes[0][: 20 * RATE], samples)):
        assert errors(said, transcribe(whisper, mixed).text) <= 2


def test_the_decoding_plugins_are_fields_and_combine(whisper):
    samples, _ = recordings.sentences()[0]
    beams = {"use_beam_search": True, "best_of": 3}
    fields = beams | {"bad_words": ["John"], "keywords": ["Jon", "Dashwoode", "Ferrars"]}
    text = transcribe(whisper, samples, fields).text
    assert "Jon Dashwoode had then" in text
    assert "Ferrars" not in text
    assert (
        "John" not in transcribe(whisper, samples, {"logit_bias": {"2619": -100}}).text.split()[:2]
    )
    assert "Mister" in transcribe(whisper, samples, prompt="Mister Smith met Mister Brown.").text

    suits = "(clubs|spades|hearts|diamonds)"
    samples, said = recordings.cards()[2]
    pattern = {"guided_regex": f" ?(Two|Four|Seven|Ten) of {suits}[.]"}
    assert words(transcribe(whisper, samples, beams | pattern).text) == said.split()
    choices = {"guided_choice": ["Seven of hearts", "Seven of clubs", "Ten of clubs"]}
    assert transcribe(whisper, samples, beams | choices).text == "Seven of clubs"


def test_a_third_partys_processor_applies_and_a_loop_is_decoded_again():
    """The processor makes the first window loop, as Whisper sometimes does."""
    seen = []

    class Stuck(LogitsProcessor):
        def apply(self, logits, branch):
            logits[264] += 100  # " the"

    def processor(generation):
        if generation.logprobs is not None:
            seen.append(len(generation.prompt.samples))
            return Stuck() if len(seen) == 1 else None
        return None

    (first, one), (second, two) = recordings.sentences()[1:3]
    samples = np.concatenate([silence(1), first, silence(0.6), second])
    extra = {"stuck": plugin(gateway_logits_processor=processor)}
    defaults = {"stop": ["not"], "max_tokens": 3}  # They must cut nothing.
    with running({"models": {"m": {"source": WHISPER, "defaults": defaults}}}, extra) as client:
        assert errors(f"{one} {two}", transcribe(client, samples).text) <= 3
    assert seen[0] == sum(seen[1:]) == len(samples)


def test_a_browsers_recording(whisper):
    samples, said = recordings.sentences()[0]
    reply = post(whisper, encoded(samples, "webm", "libopus", is_live=True))
    assert errors(said, reply.json()["text"]) <= 1


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"language": "klingon"}, "language"),
        ({"response_format": "diarized_json"}, "response_format"),
        ({"timestamp_granularities[]": "word"}, "timestamp_granularities"),
        ({"stream": "true", "response_format": "srt"}, "stream"),
        ({"max_tokens": "5"}, "max_tokens"),
        ({"known_speaker_names[]": "Ann"}, "known_speaker_names"),
        ({"keywords[]": " "}, "keywords[0]"),
        ({"guided_regex": "("}, "guided_regex"),
        ({"temprature": "0"}, "temprature"),
    ],
)
def test_a_bad_field_is_named(whisper, fields, param):
    response = post(whisper, wav(recordings.cards()[0][0]), **fields)
    assert error_in(response, 400)["param"] == param


def test_every_field_of_the_sdks_is_known(whisper):
    path = whisper.server.app.openapi()["paths"]["/v1/audio/transcriptions"]
    [content] = path["post"]["requestBody"]["content"].values()
    fields = openai.types.audio.transcription_create_params.TranscriptionCreateParamsBase
    refused = {"known_speaker_names", "known_speaker_references"}
    assert fields.__annotations__.keys() - content["schema"]["properties"].keys() == refused


def test_each_kind_of_model_refuses_the_others_requests(whisper, serve):
    assert whisper.sdk.models.retrieve("whisper").hears
    assert "/v1/audio/transcriptions" in whisper.error(messages=user("Hi"))["message"]
    for samples in (silence(1), recordings.cards()[0][0]):
        assert "hears no sound" in error_in(post(serve(), wav(samples)), 400)["message"]
    assert "not audio" in error_in(post(whisper, b"Hello"), 400)["message"]
    long = wav(np.tile(recordings.sentences()[0][0], 5))
    assert "30 seconds" in error_in(post(whisper, long, guided_regex="a"), 400)["message"]
