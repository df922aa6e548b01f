"""The models, as Ollama lists and describes them. Looking loads none."""

from datetime import UTC, datetime
from hashlib import sha256

from pydantic import BaseModel, Field

from gateway import Exchange, Gateway, RequestError
from gateway_ollama.requests import Json

FAMILY = "gateway"
DETAILS = {
    "family": FAMILY,
    "families": [FAMILY],
    **dict.fromkeys(["parent_model", "format", "parameter_size", "quantization_level"], ""),
}


class ShowRequest(BaseModel, strict=True):
    model: str = ""
    name: str = Field("", description="As `model`.")
    verbose: bool = Field(False, description="There is no more to show.")


class Catalogue:
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._started = datetime.now(UTC)

    def own_name(self, name: str) -> str:
        """Clients add Ollama's default tag."""
        aliases = (alias for model in self._gateway.models for alias in model.settings.aliases)
        is_known = name in self._gateway.model_names() or name in aliases
        return name if is_known else name.removesuffix(":latest")

    def all(self) -> Json:
        names = self._gateway.model_names()
        return {"models": [_entry(name) | {"modified_at": self._started} for name in names]}

    def loaded(self) -> Json:
        models = {name: self._gateway.find_model(name) for name in self._gateway.model_names()}
        return {
            "models": [
                _entry(name) | {"context_length": model.context_length}
                for name, model in models.items()
                if model and model.state == "loaded"
            ]
        }

    async def show(self, exchange: Exchange[ShowRequest]) -> None:
        name = self.own_name(exchange.body.model or exchange.body.name or "default")
        model, info = self._gateway.find_model(name), {"general.basename": name}
        sizes = {f"{FAMILY}.context_length": model and model.context_length}
        shown: Json = {
            "modified_at": self._started,
            "details": DETAILS,
            "model_info": {"general.architecture": FAMILY, **info}
            | {key: size for key, size in sizes.items() if size},
            "capabilities": ["completion", "tools"],
        }
        if model and model.state == "loaded":
            if not model.generator.generates:
                shown["capabilities"] = ["embedding"] * model.generator.embeds
            elif model.tokenizer:
                shown["template"] = model.chat_template
                shown["capabilities"] += ["vision"] * model.generator.sees_images
                shown["capabilities"] += ["thinking"] * await _can_think(exchange, name)
        await exchange.send(shown)


def _entry(name: str) -> Json:
    """Clients tell models apart by their digests, so each gets that of its name."""
    digest = sha256(name.encode()).hexdigest()
    return {"name": name, "model": name, "digest": digest, "size": 0, "details": DETAILS}


async def _can_think(exchange: Exchange[ShowRequest], name: str) -> bool:
    chat = {"model": name, "messages": [{"role": "user", "content": "Hi"}]}
    try:
        async with exchange.prepare(exchange.read_chat(chat | {"reasoning_effort": "high"})):
            return True
    except RequestError:
        return False
