"""The models, as Ollama lists and describes them. Looking loads none."""

import asyncio
from datetime import UTC, datetime, timedelta
from hashlib import sha256
from typing import Any

from pydantic import BaseModel, Field

from gateway import Exchange, Gateway, Generation, Message, Model, RequestError, Thinking
from gateway_common.sources import weight_bytes
from gateway_ollama.requests import Json

FAMILY = "gateway"
FOR_EVER = 100 * 365 * 86400
DETAILS = {
    "family": FAMILY,
    "families": [FAMILY],
    **dict.fromkeys(["parent_model", "format", "parameter_size", "quantization_level"], ""),
}


class Named(BaseModel, strict=True):
    model: str = ""
    name: str = Field("", description="As `model`.")

    @property
    def wanted(self) -> str:
        return self.model or self.name or "default"


class ShowRequest(Named):
    verbose: bool = Field(False, description="There is no more to show.")


class PullRequest(Named):
    stream: bool = True


class Catalogue:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._started = datetime.now(UTC)

    async def own_name(self, name: str) -> str:
        """Clients add Ollama's default tag."""
        await self._gateway.refresh_models(name)
        aliases = (alias for model in self._gateway.models for alias in model.settings.aliases)
        is_known = name in self._gateway.model_names() or name in aliases
        return name if is_known else name.removesuffix(":latest")

    async def all(self, exchange: Exchange[Any]) -> None:
        await self._gateway.refresh_models()
        entries = [await _entry(name, model) for name, model in self._models()]
        await exchange.send({"models": [it | {"modified_at": self._started} for it in entries]})

    async def loaded(self, exchange: Exchange[Any]) -> None:
        loaded = [(name, it) for name, it in self._models() if it and it.state == "loaded"]
        await exchange.send(
            {"models": [await _entry(name, it) | _running(it) for name, it in loaded]}
        )

    def _models(self) -> list[tuple[str, Model | None]]:
        return [(name, self._gateway.find_model(name)) for name in self._gateway.model_names()]

    async def show(self, exchange: Exchange[ShowRequest]) -> None:
        name = await self.own_name(exchange.body.wanted)
        model, info = self._gateway.find_model(name), {"general.basename": name}
        known = await model.describe() if model else None
        context = (model and model.context_length) or (known and known.context_length)
        sizes = {f"{FAMILY}.context_length": context}
        shown: Json = {
            "modified_at": self._started,
            "details": DETAILS,
            "model_info": {"general.architecture": FAMILY, **info}
            | {key: size for key, size in sizes.items() if size},
            "capabilities": ["completion", "tools"],
        }
        if model and (system := model.settings.defaults.get("system_prompt")):
            shown["system"] = system
        if known and "chat" not in known.abilities:
            shown["capabilities"] = ["embedding"] if "embed" in known.abilities else []
        elif model and known and (model.state != "loaded" or model.tokenizer):
            if "see" in known.abilities:
                shown["capabilities"].append("vision")
            if model.state == "loaded":
                shown["template"] = model.chat_template
                if await _can_think(exchange, name):
                    shown["capabilities"].append("thinking")
                if await _can_insert(exchange, name):
                    shown["capabilities"].append("insert")
                    shown["template"] += "{# .Suffix #}"  # Continue looks for Go's name for it.
        await exchange.send(shown)


async def _entry(name: str, model: Model | None) -> Json:
    """Clients tell models apart by their digests, so each gets that of its name."""
    size = (
        model.generator.architecture.get("weight_bytes") if model and model.state == "loaded" else 0
    )
    if model and not size:
        size = await asyncio.to_thread(weight_bytes, model.settings)
    digest = sha256(name.encode()).hexdigest()
    return {
        "name": name,
        "model": name,
        "digest": digest,
        "size": int(size or 0),
        "details": DETAILS,
    }


def _running(model: Model) -> Json:
    is_loaded = model.state == "loaded"
    return {
        "context_length": model.context_length,
        "size_vram": int(model.generator.architecture.get("gpu_bytes", 0)) if is_loaded else 0,
        "expires_at": datetime.now(UTC) + timedelta(seconds=min(model.seconds_left, FOR_EVER)),
    }


async def _can_think(exchange: Exchange[ShowRequest], name: str) -> bool:
    generation = Generation.of_chat([Message("user", "Hi")], model=name, thinking=Thinking("high"))
    try:
        async with exchange.prepare(generation):
            return True
    except RequestError:
        return False


async def _can_insert(exchange: Exchange[ShowRequest], name: str) -> bool:
    try:
        async with exchange.prepare(Generation("a", name, fields={"suffix": "b"})) as (prepared, _):
            return prepared.prompt != "a"
    except RequestError:
        return False
