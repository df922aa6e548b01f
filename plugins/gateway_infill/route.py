"""`/infill`, as llama.vim and llama.vscode send it."""

import re
import time
from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any, TypeAlias

from pydantic import BaseModel, Field

from gateway import Delta, Exchange, Generation, Reply, RequestObject, Sampling, Usage
from gateway_infill.prompt import Infill

Json: TypeAlias = dict[str, Any]

# A completion's fields that have another name here, or no meaning.
REFUSED = ("suffix", "stream_options")
PARAMS = {"suffix": "input_suffix", "prompt": "input_prefix", "n": "n_cmpl"}
NOT_APPLIED = ("samplers", "t_max_prompt_ms")
LINE = re.compile(r"\n([ \t]*)(?=[^ \t\r\n])")


class File(RequestObject):
    text: str
    filename: str = "tmp"
    time: Any = Field(None, description="The editor's own bookkeeping.")


class InfillRequest(BaseModel, strict=True, extra="allow"):
    """Further fields, such as `n_predict` and `top_k`, mean what they do in a completion."""

    model: str = "default"
    input_prefix: str = Field(examples=["def add(a, b):\n"])
    input_suffix: str
    input_extra: list[File] = Field([], max_length=1024)
    prompt: str = Field("", description="The line so far.")
    n_cmpl: int = Field(1, ge=1, le=128)
    n_indent: int = Field(0, description="A later line that is indented less ends the reply.")
    t_max_predict_ms: float = Field(0, description="After this long, a line break ends the reply.")
    stream: bool = False
    response_fields: list[str] = Field([], max_length=64, description="As `timings/prompt_n`.")
    cache_prompt: bool = Field(True, description="Every prefix is cached.")
    id_slot: int = Field(-1, description="The engine chooses.")
    samplers: list[str] = []
    t_max_prompt_ms: float = 0


async def respond(exchange: Exchange[InfillRequest]) -> None:
    body = exchange.body
    files = tuple((each.filename, each.text) for each in body.input_extra)
    infill = Infill(body.input_prefix, body.input_suffix, body.prompt, files)
    asked = Generation("-", body.model, Sampling(n=body.n_cmpl), stream=body.stream, params=PARAMS)
    generation = exchange.with_fields(asked, refused=REFUSED).attach(infill)
    async with exchange.generate(generation) as [reply]:
        exchange.omit(*(name for name in NOT_APPLIED if getattr(body, name)))
        results = _results(body, reply, exchange.arrived_at)
        if body.stream:
            async with exchange.stream("data") as send:
                async for result in results:
                    await send(result)
        else:
            whole = [result async for result in results]
            await exchange.send(whole[0] if body.n_cmpl == 1 else whole)


@dataclass
class Choice:
    text: str = ""
    tokens: int = 0
    stop_type: str | None = None
    stopping_word: str = ""

    def add(self, delta: Delta, indent: int, *, is_late: bool) -> str:
        """Returns the new text, as far as the limits allow."""
        start, line = len(self.text), max(self.text.rfind("\n"), 0)
        self.text += delta.text
        self.tokens += len(delta.tokens)
        if short := next(
            (it for it in LINE.finditer(self.text, line) if len(it[1]) < indent), None
        ):
            self.text, self.stop_type = self.text[: short.end()], "limit"
        elif delta.finish_reason == "length" or (is_late and "\n" in delta.text):
            self.stop_type = "limit"
        elif delta.finish_reason:
            self.stopping_word = delta.stop_string or ""
            self.stop_type = "word" if delta.stop_string else "eos"
        return self.text[start:]


async def _results(body: InfillRequest, reply: Reply, arrived_at: float) -> AsyncIterator[Json]:
    """A stream's pieces, if it is one, and then a last result for each choice."""
    choices, usage, began_at, is_cut = defaultdict[int, Choice](Choice), Usage(), 0.0, False
    async for event in reply.events:
        if isinstance(event, Usage):
            usage = event
        elif isinstance(event, Delta) and not (choice := choices[event.index]).stop_type:
            usage = Usage(event.prompt_tokens or usage.prompt_tokens)
            began_at, is_cut = began_at or time.monotonic(), "truncated" in event.extra
            is_late = 0 < body.t_max_predict_ms < (time.monotonic() - began_at) * 1000
            if (text := choice.add(event, body.n_indent, is_late=is_late)) and body.stream:
                yield {"index": event.index, "content": text, "stop": False}
        elif sum(bool(each.stop_type) for each in choices.values()) == body.n_cmpl:
            break  # The model has gone on past one of this route's own limits.
    for index, choice in sorted(choices.items()):
        prefill = _timings(
            "prompt", usage.prompt_tokens - usage.cached_tokens, began_at - arrived_at
        )
        result: Json = {
            "index": index,
            "content": "" if body.stream else choice.text,
            "model": reply.model_name,
            "stop": True,
            "stop_type": choice.stop_type,
            "stopping_word": choice.stopping_word,
            "truncated": is_cut,
            "tokens_evaluated": usage.prompt_tokens,
            "tokens_predicted": choice.tokens,
            "tokens_cached": usage.cached_tokens,
            "timings": prefill | _timings("predicted", choice.tokens, time.monotonic() - began_at),
        }
        flat = result | {f"timings/{key}": it for key, it in result["timings"].items()}
        yield {key: flat[key] for key in body.response_fields or result if key in flat}


def _timings(name: str, tokens: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": seconds * 1000,
        f"{name}_per_token_ms": seconds * 1000 / max(tokens, 1),
        f"{name}_per_second": tokens / max(seconds, 1e-6),
    }
