"""The bodies of `/generate`, `/chat` and `/abort_request`, and the generations that they mean."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from gateway import Chat, Embeddings, Generation, RequestError, Sampling, read_embeddings

# For a text prompt, unless the model has `defaults` of its own.
PLAIN_DEFAULTS = {"temperature": 0.8, "top_p": 0.5, "max_tokens": 100}
TOKEN_DEFAULTS = {"max_tokens": 16}


class Body(Sampling):
    model: str = "default"
    max_length: int | None = Field(None, ge=0, description="Another name for `max_tokens`.")
    stream: bool = Field(False, description="JSON frames, each with a NUL byte after it.")
    cache_salt: str = Field(
        "", max_length=4096, description="Shares cached prefixes only with the same salt."
    )
    trace_id: str | None = Field(
        None, max_length=256, description="A name to give to `/abort_request`."
    )

    def _generation(
        self, usual: Mapping[str, Any], dialect: str, fields: Mapping[str, Any]
    ) -> Generation:
        sampling, limit = self.extract(**usual), self.max_length
        if limit is not None:
            if self.max_tokens not in (None, limit):
                message = "max_length and max_tokens differ. Give one."
                raise RequestError(message, param="max_length")
            sampling = sampling.model_copy(update={"max_tokens": limit})
        if usual is PLAIN_DEFAULTS and self.top_p == 0:  # As rwkv.cpp reads it.
            sampling = sampling.model_copy(update={"top_p": 1.0})
        return Generation(
            "",
            self.model,
            sampling,
            dialect,
            fields,
            stream=self.stream,
            cache_scope=self.cache_salt,
        )


def _read_rows(value: object) -> Embeddings | None:
    rows, *others = read_embeddings(value)
    if others:
        raise ValueError(f"should be one prompt, and is a batch of {1 + len(others)}")
    return None if rows.rows.shape == (0,) else rows


class GenerateBody(Body):
    prompt: str | None = Field(None, min_length=1, description="Text. Or give the next two.")
    prompt_token_ids: list[int] | None = Field(None, min_length=1)
    prompt_embeds: Annotated[
        Any, BeforeValidator(_read_rows, json_schema_input_type=list[float] | list[list[float]])
    ] = Field(None, description="A row for each id, or for each placeholder among them.")

    def generation(self, fields: Mapping[str, Any]) -> Generation:
        ids, rows = tuple(self.prompt_token_ids or ()), self.prompt_embeds
        if (self.prompt is None) != bool(ids or rows):
            message = "Give either prompt, or prompt_token_ids and any prompt_embeds."
            param = "prompt_token_ids" if self.prompt is None else "prompt"
            raise RequestError(message, param=param)
        if self.prompt is not None:
            return replace(
                self._generation(PLAIN_DEFAULTS, "completions", fields), prompt=self.prompt
            )
        prompt = replace(rows, ids=ids or None) if rows else ids
        generation = self._generation(TOKEN_DEFAULTS, "completions", fields)
        return replace(
            generation, prompt=prompt, report_ids=True, params={"prompt": "prompt_token_ids"}
        )


class ChatBody(Body):
    prompt: str = Field(description="The user's message.")
    system: str = ""

    def generation(self, fields: Mapping[str, Any]) -> Generation:
        system = [{"role": "system", "content": self.system}] if self.system else []
        chat = Chat((*system, {"role": "user", "content": self.prompt}))
        return replace(
            self._generation(PLAIN_DEFAULTS, "chat", fields),
            prompt=chat,
            params={"messages.*": "prompt"},
        )


class AbortBody(BaseModel, strict=True):
    trace_id: str = Field(max_length=256)
