"""For the commands that ask a running gateway."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from gateway.cli.agents import KEY_VARIABLE
from gateway.errors import StartupError

if TYPE_CHECKING:
    import httpx

USUAL_URL = "http://127.0.0.1:8000"
KEY_ADVICE = f"If the gateway needs a key, put it in the variable {KEY_VARIABLE}."


def api_key() -> str:
    return os.environ.get(KEY_VARIABLE, "").strip() or "unused"


def root_of(url: str) -> str:
    url = url if "://" in url else f"http://{url}"
    return url.rstrip("/").removesuffix("/v1")


@contextmanager
def connected(url: str, seconds: float, key: str | None = None) -> Iterator["httpx.Client"]:
    import httpx

    try:
        headers = {"authorization": f"Bearer {key or api_key()}"}
        with httpx.Client(base_url=root_of(url), headers=headers, timeout=seconds) as http:
            yield http
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
        raise StartupError(f"no gateway answers at {root_of(url)}: {error}") from None


def read(response: "httpx.Response", *needed: str) -> dict[str, Any]:
    """A JSON object that has these keys."""
    if response.status_code == 401:
        raise StartupError(f"the gateway needs a valid key in the variable {KEY_VARIABLE}.")
    with suppress(ValueError):
        match response.json():
            case dict(found) if found.keys() >= set(needed):
                return found
            case {"error": {"message": str(message)}}:
                raise StartupError(message)
    raise StartupError(
        f"{response.url} answered {response.status_code}, and not as a gateway does."
    )


def print_table(rows: list[tuple[str, ...]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
