"""`watermark: true` marks a reply, and `/v1/watermark/detect` finds the mark."""

import asyncio
from typing import Any

from pydantic import BaseModel, Field, SecretStr

from gateway import Endpoint, Exchange, Generation, Model, RequestError, hookimpl, omit
from gateway_watermark.scheme import Marker, p_value

LONGEST_TEXT = 2**18


class Fields(BaseModel, strict=True):
    watermark: bool = Field(False, description="Mark the reply. Its distribution stays the same.")


class DetectRequest(BaseModel, strict=True):
    model: str = "default"
    text: str = Field(max_length=LONGEST_TEXT, examples=["A reply, or a part of one."])


class Watermark:
    class Settings(BaseModel):
        secret: SecretStr | None = Field(None, min_length=16)

    def __init__(self, settings: Settings) -> None:
        self._secret = settings.secret

    @hookimpl
    def gateway_request_fields(self) -> type[BaseModel]:
        return Fields

    # Last, since it makes the draw.
    @hookimpl(trylast=True)
    def gateway_logits_processor(self, generation: Generation) -> Marker | None:
        if not generation.fields.get("watermark"):
            return None
        secret = self._require_secret("watermark")
        if generation.sampling.temperature < 1e-5 or generation.sampling.top_k == 1:
            if "watermark" not in generation.defaulted:
                message = "watermark: a greedy reply cannot be marked. Raise the temperature."
                raise RequestError(message, param="watermark")
            omit("watermark")
            return None
        return Marker(secret)

    @hookimpl
    def gateway_endpoints(self) -> list[Endpoint[Any]]:
        return [Endpoint("/v1/watermark/detect", DetectRequest, self._detect)]

    async def _detect(self, exchange: Exchange[DetectRequest]) -> None:
        def test(model: Model) -> tuple[float, int]:
            tokens = model.require_tokenizer("model").encode(exchange.body.text, control=False)
            return p_value(self._require_secret(None), tokens)

        async with exchange.prepare(Generation("", exchange.body.model)) as (_, model):
            chance, count = await asyncio.to_thread(test, model)
        await exchange.send({"model": model.name, "p_value": chance, "scored_tokens": count})

    def _require_secret(self, param: str | None) -> bytes:
        if not self._secret:
            message = "A watermark needs the setting plugins.watermark.secret."
            raise RequestError(message, param=param, code="unsupported_parameter")
        return self._secret.get_secret_value().encode()
