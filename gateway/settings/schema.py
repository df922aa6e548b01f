"""Every setting of the core."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SecretStr, field_validator, model_validator

from gateway.errors import SettingError
from gateway.settings.section import Section

DEFAULT_SOURCE = "HuggingFaceTB/SmolLM2-360M-Instruct"


class ServerSettings(Section):
    host: str = Field("127.0.0.1", min_length=1)
    port: int = Field(8000, ge=0, le=65535)
    api_keys: list[Annotated[SecretStr, Field(min_length=1)]] = []
    unknown_fields: Literal["refuse", "ignore"] = "refuse"
    keep_alive_seconds: float = Field(10, gt=0)


class ModelSettings(Section):
    source: str = Field(min_length=1)
    revision: str | None = None
    backend: str = "auto"
    aliases: list[str] = []
    context_length: int | None = Field(None, ge=2)
    chat_template: str | None = Field(None, min_length=1)
    max_requests: int = Field(256, ge=1)
    deterministic: bool = False
    jump_forward: bool = True
    placeholder_token: int | str | None = Field(None, union_mode="left_to_right")
    defaults: dict[str, Any] = {}
    options: dict[str, Any] = {}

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
    models: dict[str, ModelSettings] = Field(min_length=1)
    plugins: dict[str, bool | dict[str, Any]] = {}

    @model_validator(mode="after")
    def _one_model_for_each_name(self) -> Self:
        owners = {name: name for name in self.models}
        for name, model in self.models.items():
            for index, alias in enumerate(model.aliases):
                if (owner := owners.setdefault(alias, name)) != name:
                    path = ("models", name, "aliases", index)
                    raise SettingError(path, f"'{alias}' names the model '{owner}' already.")
        return self
