from typing import Literal

from pydantic import BaseModel, Field, SecretStr, field_validator


class Options(BaseModel):
    profile: Literal[
        "auto",
        "gateway",
        "vllm",
        "sglang",
        "llama_server",
        "trtllm_serve",
        "ollama",
        "openai",
        "generic",
    ] = "auto"
    model: str | None = None
    api_key: SecretStr | None = None
    native: list[str] = []
    tokenizer: str | None = None
    top_logprobs: int | None = Field(None, ge=1)
    connect_seconds: float = Field(5, gt=0)
    read_seconds: float = Field(300, gt=0)
    event_bytes: int = Field(2**24, ge=1)
    reply_bytes: int = Field(2**27, ge=1)
    retries: int = Field(2, ge=0, le=10)

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        text = key.get_secret_value().strip() if key else ""
        if not text.isascii() or not text.isprintable():
            raise ValueError("should be printable ASCII")
        return SecretStr(text) if text else None
