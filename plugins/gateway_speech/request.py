"""The forms of `/v1/audio/transcriptions` and `/v1/audio/translations`."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from gateway import RequestError, Sampling, Upload
from gateway_speech.languages import code_of

Language = Annotated[str, AfterValidator(code_of)]
TIMED_FORMATS = ("srt", "vtt", "verbose_json")
# Other values would cut each window's text, or give it more than one. No default replaces these.
UNCUT: dict[str, Any] = {
    "n": 1,
    "max_tokens": None,
    "min_tokens": 0,
    "stop": [],
    "stop_token_ids": [],
    "ignore_eos": False,
}


class AudioRequest(Sampling):
    file: Upload
    model: str = "default"
    prompt: str = Field("", description="Text whose style and spellings the model should follow.")
    format: Literal["json", "text", "srt", "verbose_json", "vtt"] = Field(
        "json", alias="response_format"
    )
    language: Language | Literal[""] = Field("", description="By default it is detected.")
    languages: list[Language] = Field([], description="Those that the detection may find.")
    timestamp_granularities: list[Literal["word", "segment"]] = []
    include: list[Literal["logprobs"]] = []
    stream: bool = False
    cache_salt: str = Field("", max_length=4096)
    chunking_strategy: Any = Field(None, description="A recording is always cut at its pauses.")
    known_speaker_names: SkipJsonSchema[Any] = None
    known_speaker_references: SkipJsonSchema[Any] = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        for name in self.model_fields_set.intersection(UNCUT):
            advice = " For the number of beams, give best_of." if name == "n" else ""
            raise _refusal(name, f"it does not apply to a transcription.{advice}")
        for name in self.model_fields_set & {"known_speaker_names", "known_speaker_references"}:
            raise _refusal(name, "this server does not tell speakers apart.")
        if self.language and self.languages:
            raise _refusal("languages", "give this or `language`, and not both.")
        if self.timestamp_granularities and self.format != "verbose_json":
            raise _refusal("timestamp_granularities", "it needs the response_format verbose_json.")
        if self.include and self.format != "json":
            raise _refusal("include", "logprobs need the response_format json.")
        if self.stream and self.format in TIMED_FORMATS:
            raise _refusal("stream", "it needs the response_format json or text.")
        return self


def _refusal(param: str, problem: str) -> RequestError:
    return RequestError(f"{param}: {problem}", param=param)
