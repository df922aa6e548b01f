"""A transcript in each of OpenAI's formats."""

import math
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from gateway_speech.languages import NAMES, WITHOUT_SPACES
from gateway_speech.request import AudioRequest
from gateway_speech.transcript import (
    Heard,
    Word,
    compression_ratio,
    mean_logprob,
    segments_of,
    text_of,
)

Json: TypeAlias = dict[str, Any]
LINE_LENGTH = 42
SHORTEST_CUE = 0.02
PUNCTUATION = ' \n.,;:!?"“”¿¡。、，！？…'  # noqa: RUF001


def joining(heard: Heard, *, is_first: bool) -> str:
    """Its text, as it follows that of the windows before it."""
    gap = "" if is_first or (heard.language in WITHOUT_SPACES and not heard.text.isascii()) else " "
    return gap + heard.text.strip()


def whole_text(transcript: Sequence[Heard]) -> str:
    return "".join(joining(heard, is_first=not at) for at, heard in enumerate(transcript))


def logprobs_of(transcript: Sequence[Heard]) -> list[Json]:
    return [
        {
            "token": it.bytes.decode(errors="backslashreplace"),
            "logprob": it.logprob,
            "bytes": list(it.bytes),
        }
        for heard in transcript
        for it in heard.tokens
    ]


def as_json(transcript: Sequence[Heard], body: AudioRequest) -> Json:
    languages = dict.fromkeys(heard.language for heard in transcript)
    reply: Json = {"text": whole_text(transcript), "languages": [{"code": it} for it in languages]}
    return reply | ({"logprobs": logprobs_of(transcript)} if body.include else {})


def usage(seconds: float) -> Json:
    return {"usage": {"type": "duration", "seconds": math.ceil(round(seconds, 2))}}


def as_verbose(
    transcript: Sequence[Heard], body: AudioRequest, seconds: float, *, translates: bool
) -> Json:
    tokens = Counter[str]({body.language or "en": 0})
    for heard in transcript:
        tokens[heard.language] += len(heard.tokens)
    reply: Json = {
        "task": "translate" if translates else "transcribe",
        "language": NAMES["en" if translates else tokens.most_common(1)[0][0]],
        "duration": round(seconds, 2),
        "text": whole_text(transcript),
    }
    wanted = body.timestamp_granularities or ["segment"]
    if "segment" in wanted:
        reply["segments"] = [{"id": at, **it} for at, it in enumerate(_segments(transcript))]
    if "word" in wanted:
        words = (word for heard in transcript for word in heard.words)
        spelt = ({"word": it.text.strip(PUNCTUATION), **_times([it])} for it in words)
        reply["words"] = [each for each in spelt if each["word"]]
    return reply


def as_subtitles(transcript: Sequence[Heard], *, is_vtt: bool) -> str:
    cues = ["WEBVTT"] if is_vtt else []
    for number, segment in enumerate(_segments(transcript), 1):
        start, end = segment["start"], max(segment["end"], segment["start"] + SHORTEST_CUE)
        times = " --> ".join(_clock(each, "." if is_vtt else ",") for each in (start, end))
        text = " ".join(segment["text"].replace("-->", "->").split())
        width = LINE_LENGTH if len(text) <= LINE_LENGTH else len(text) // 2 + 8
        text = textwrap.fill(text, width, break_on_hyphens=False)
        escaped = text.replace("&", "&amp;").replace("<", "&lt;")
        cues.append(f"{times}\n{escaped}" if is_vtt else f"{number}\n{times}\n{text}")
    return "".join(f"{cue}\n\n" for cue in cues)


def _segments(transcript: Sequence[Heard]) -> Iterator[Json]:
    for heard in transcript:
        for words in segments_of(heard.words):
            tokens = [token for word in words for token in word.tokens]
            yield {
                "seek": round(100 * heard.start),
                **_times(words),
                "text": text_of(tokens),
                "tokens": [token.id for token in tokens],
                "temperature": heard.temperature,
                "avg_logprob": mean_logprob(tokens),
                "compression_ratio": compression_ratio(heard.text),
                "no_speech_prob": heard.no_speech,
            }


def _times(words: Sequence[Word]) -> dict[str, float]:
    return {"start": round(words[0].start, 2), "end": round(words[-1].end, 2)}


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(1000 * seconds), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"
