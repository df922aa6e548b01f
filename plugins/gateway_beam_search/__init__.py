"""`use_beam_search`: returns the likeliest continuations that a beam search finds."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from pydantic import BaseModel, Field

from gateway import Generation, Model, RequestError, Search, UnsupportedError, hookimpl
from gateway_beam_search.search import Beams


class BeamFields(BaseModel, strict=True):
    use_beam_search: bool = Field(
        False, description="Search with `best_of` beams, or else `n`, and return the best `n`."
    )
    length_penalty: float = Field(
        1.0,
        ge=-10,
        le=10,
        description="A beam's score is its logprob over its length to this power.",
    )
    early_stopping: bool | Literal["never"] = Field(
        False,
        description="When to stop, once as many beams have ended as the search is wide: at once, "
        "when a better one is unlikely (false), or when none is possible.",
    )

    @staticmethod
    def defaults_for(given: Mapping[str, Any], defaults: Mapping[str, Any]) -> Mapping[str, Any]:
        return defaults if {**defaults, **given}.get("use_beam_search") else {}


class BeamSearch:
    class Settings(BaseModel):
        max_width: int = Field(32, ge=1)

    def __init__(self, settings: Settings) -> None:
        self._max_width = settings.max_width

    @hookimpl
    def gateway_request_fields(self) -> type[BaseModel]:
        return BeamFields

    @hookimpl(tryfirst=True)
    def gateway_prepare(self, generation: Generation) -> Generation | None:
        is_asked = generation.fields.get("use_beam_search")
        return replace(generation, compares_branches=True) if is_asked else None

    @hookimpl
    def gateway_search(self, generation: Generation, model: Model) -> Search | None:
        fields = BeamFields.model_validate(generation.fields)
        if not fields.use_beam_search:
            for name in fields.model_dump(exclude_defaults=True):
                raise RequestError(f"{name} needs `use_beam_search: true`.", param=name)
            return None
        sampling = generation.sampling
        param, width = ("best_of", sampling.best_of) if sampling.best_of else ("n", sampling.n)
        if width > self._max_width:
            raise RequestError(
                f"{param}: a beam width of {width} is over this server's limit of "
                f"{self._max_width}.",
                param=param,
            )
        if not model.tokenizer:
            raise UnsupportedError("use_beam_search", "it has no tokenizer to search with")
        return Beams(width, sampling, model.tokenizer, fields.length_penalty, fields.early_stopping)
