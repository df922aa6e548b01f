"""Every setting of the core."""

import os
import re
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, SecretStr, field_validator, model_validator

from gateway.errors import KeyPath, SettingError
from gateway.settings.section import Section

DEFAULT_SOURCE = "HuggingFaceTB/SmolLM2-360M-Instruct"
EVERY_MODEL = "*"


class ApiKey(Section):
    key: SecretStr
    name: str = ""
    admin: bool = False
    metrics: bool = False
    models: list[str] | None = None
    requests_per_minute: int | None = Field(None, ge=1, le=10**7)
    concurrent_requests: int | None = Field(None, ge=1)
    tokens_per_day: int | None = Field(None, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _bare(cls, given: object) -> object:
        return given if isinstance(given, dict) else {"key": given}

    @field_validator("key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr) -> SecretStr:
        if not re.fullmatch(r"[!-~]([ -~]*[!-~])?", key.get_secret_value()):
            raise ValueError("should be printable ASCII, and not empty or padded")
        return key


def _host(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+", name):
        raise ValueError("should be one name, such as gateway.example, with no port or wildcard")
    return name.lower()


def _host_and_port(name: str) -> str:
    if not re.fullmatch(r"[\w.-]+(:\d+)?", name):
        raise ValueError("should be one name, such as pictures.example, with any unusual port")
    return name.lower()


def _origin(origin: str) -> str:
    """As a browser would send it."""
    if not re.fullmatch(r"\*|[A-Za-z-]+://[^/*]+", origin):
        raise ValueError('should be "*" or one origin, such as https://app.example:8443')
    return origin.lower()


class ServerSettings(Section):
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    api_keys: list[ApiKey] = []
    share_cache: bool = False
    allowed_hosts: list[Annotated[str, AfterValidator(_host)]] = []
    image_hosts: list[Annotated[str, AfterValidator(_host_and_port)]] = []
    cors_origins: list[Annotated[str, AfterValidator(_origin)]] = []
    unknown_fields: Literal["refuse", "ignore"] = "refuse"
    keep_alive_seconds: float = Field(10, gt=0)
    drain_seconds: float = Field(25, ge=0, le=86400)
    max_lazy_models: int | None = Field(None, ge=1)
    log_format: Literal["text", "json"] = "text"
    log_prompts: bool = False
    ray: str | None = Field(None, min_length=1)

    @field_validator("api_keys")
    @classmethod
    def _named(cls, keys: list[ApiKey]) -> list[ApiKey]:
        keys = [
            it.model_copy(update={"name": it.name or f"key-{n}"}) for n, it in enumerate(keys, 1)
        ]
        if len({it.key for it in keys}) < len(keys) or len({it.name for it in keys}) < len(keys):
            raise ValueError("two have the same key, or the same name")
        return keys

    @property
    def is_loopback(self) -> bool:
        with suppress(ValueError):
            return ip_address(self.host).is_loopback
        return self.host == "localhost"


class Limits(Section):
    body_bytes: int = Field(2**24, ge=1)
    prompt_embeds_bytes: int = Field(2**28, ge=1)
    json_depth: int = Field(64, ge=4, le=128)
    json_values: int = Field(2**21, ge=64)
    batch_size: int = Field(2048, ge=1)
    messages: int = Field(4096, ge=1)
    images: int = Field(64, ge=0)
    image_bytes: int = Field(2**25, ge=1)
    image_pixels: int = Field(2**26, ge=1, le=2**26 + 2**24)
    documents: int = Field(64, ge=0)
    document_bytes: int = Field(2**26, ge=1)
    n: int = Field(128, ge=1, le=128)
    stop_strings: int = Field(64, ge=0)
    stop_length: int = Field(256, ge=1)
    stop_token_ids: int = Field(300_000, ge=0)
    logit_bias: int = Field(300_000, ge=0)
    schema_bytes: int = Field(2**18, ge=1)
    header_bytes: int = Field(2**16, ge=1024)
    header_seconds: float = Field(20, gt=0)
    request_seconds: float = Field(3600, gt=0, le=10**7)


class PromptCacheSettings(Section):
    memory_bytes: int | None = Field(None, ge=0)
    disk: bool = True
    directory: str | None = Field(None, min_length=1)
    disk_bytes: int = Field(2**35, ge=0)
    max_age_seconds: float = Field(86400, gt=0)

    def parent_directory(self) -> Path:
        return Path(os.path.expanduser(self.directory)) if self.directory else cache_directory()


def cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "gateway"


def state_directory() -> Path:
    """For what must outlast a restart, and is no cache."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state) / "gateway"


class Replicas(Section):
    min: int = Field(1, ge=0)
    max: int = Field(1, ge=1)
    target_requests: float = Field(8, gt=0)
    cpus: float = Field(1, ge=0)
    gpus: float = Field(0, ge=0)

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.min > self.max:
            raise ValueError("max should be at least min")
        return self


class ModelSettings(Section):
    source: str = Field(min_length=1)
    revision: str | None = None
    backend: str = "auto"
    aliases: list[str] = []
    adapters: dict[Annotated[str, Field(min_length=1)], Annotated[str, Field(min_length=1)]] = {}
    context_length: int | None = Field(None, ge=2)
    chat_template: str | None = Field(None, min_length=1)
    max_requests: int = Field(256, ge=1)
    lazy: bool = False
    idle_seconds: float | None = Field(None, gt=0)
    isolate: bool = False
    watchdog_seconds: float = Field(300, gt=0)
    replicas: Replicas = Replicas()
    check_memory: bool = True
    deterministic: bool = False
    jump_forward: bool = True
    placeholder_token: int | str | None = Field(None, union_mode="left_to_right")
    model_defaults: bool = False
    defaults: dict[str, Any] = {}
    options: dict[str, Any] = {}

    @field_validator("source")
    @classmethod
    def _without_the_hubs_name(cls, source: str) -> str:
        """As Ollama's and Docker's users write a hub id."""
        short = re.sub(r"^(hf|huggingface)\.co/(?=.)", "", source)
        return source if short != source and Path(source).exists() else short

    @field_validator("chat_template")
    @classmethod
    def _read_template(cls, template: str | None) -> str | None:
        if template is None or "{{" in template or "{%" in template:
            return template
        try:
            return Path(os.path.expanduser(template)).read_text(encoding="utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"is neither Jinja nor a readable file: {error}") from error


class Settings(Section):
    server: ServerSettings = ServerSettings()
    limits: Limits = Limits()
    prompt_cache: PromptCacheSettings = PromptCacheSettings()
    models: dict[str, ModelSettings] = Field(min_length=1)
    plugins: dict[str, bool | dict[str, Any]] = {}

    @model_validator(mode="after")
    def _one_model_for_each_name(self) -> Self:
        owners = {name: name for name in self.models}
        for name, model in self.models.items():
            for index, alias in enumerate(model.aliases):
                if (owner := owners.setdefault(alias, name)) != name:
                    path: KeyPath = ("models", name, "aliases", index)
                    raise SettingError(path, f"'{alias}' names the model '{owner}' already.")
        for name, model in self.models.items():
            for adapter in model.adapters:
                if adapter in owners or adapter in ("default", "*"):
                    path = ("models", name, "adapters", adapter)
                    raise SettingError(
                        path, "a model, an alias or an adapter has this name already."
                    )
                owners[adapter] = name
        return self

    @model_validator(mode="after")
    def _a_limit_has_models(self) -> Self:
        def may_be_lazy(model: ModelSettings) -> bool:
            is_folder = os.path.isdir(os.path.expanduser(model.source))
            return model.lazy or model.source == EVERY_MODEL or is_folder

        if self.server.max_lazy_models and not any(map(may_be_lazy, self.models.values())):
            raise SettingError(("server", "max_lazy_models"), "no model has `lazy: true`.")
        return self
