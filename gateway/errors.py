"""Every error that the gateway reports.

GatewayError          a request failed through no fault of the client's (500 unless said)
└── RequestError      a request cannot be served as it stands (400 unless said)
    ├── UnsupportedError  ... by this backend
    └── ContextError      ... since its prompt is too long
StartupError          the server cannot start; shown without a traceback
└── SettingError      ... because of one setting
"""

import difflib
import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

KeyPath: TypeAlias = tuple[str | int, ...]

LONGEST_SPELLING = 8
INDEX = re.compile(r"\[\d+\]")


class GatewayError(Exception):
    """Fails one request. The client sees the message, `param` and `code`."""

    status = 500
    is_clients_spelling = False
    """Whether `param` is in the client's own terms already."""

    def __init__(
        self,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        status: int | None = None,
        retry_after: float | None = None,
    ) -> None:
        super().__init__(message)
        self.param = param
        self.code = code
        self.status = status or self.status
        self.retry_after = retry_after

    @property
    def path(self) -> KeyPath:
        """`param`, as its keys and indices."""
        parts = re.findall(r"\[(\d{1,9})\]|([^.[]+)", self.param or "")
        return tuple(int(index) if index else key for index, key in parts)

    def respell(self, spellings: Mapping[str, str]) -> None:
        """Renames the longest start of its path that is listed.

        `[*]` stands for any index. After a name, `.*` takes the rest of the path too.
        """
        param, path = self.param or "", () if self.is_clients_spelling else self.path
        for size in range(min(len(path), LONGEST_SPELLING), 0, -1):
            start = spell_path(path[:size])
            own, rest = spellings.get(f"{start}.*"), param.removeprefix(start)
            if own is None and (
                own := spellings.get(start, spellings.get(INDEX.sub("[*]", start)))
            ):
                for index in INDEX.findall(start):
                    own = own.replace("[*]", index, 1)
                own += rest
            if own is None or own == param:
                continue
            if self.code == "unknown_parameter":
                self.args = (f"Unknown field '{param}'. Use '{own}'.",)
            else:
                self.args, self.param = (str(self).replace(param, own, 1),), own
            return


class RequestError(GatewayError):
    """Refuses one request. Name the field at fault in `param`."""

    status = 400


class UnsupportedError(RequestError):
    """Refuses a field that a backend cannot honour. The core adds the backend's name."""

    def __init__(self, param: str | None, reason: str) -> None:
        super().__init__(f"{param}: {reason}.", param=param, code="unsupported_parameter")
        self._reason = reason

    def _locate(self, model: str, backend: str) -> None:
        what = self.param or "this request"
        self.args = (f"The backend '{backend}' cannot honour {what} for {model}: {self._reason}.",)


class ContextError(RequestError):
    """In OpenAI's words, by which clients know to shorten a conversation."""

    def __init__(self, tokens: int | None, limit: int | None, param: str) -> None:
        """A remote server may not say how long the prompt is, or its context."""
        message = "The prompt exceeds the context window of this model."
        if tokens and limit:
            message = (
                f"This model's maximum context length is {limit} tokens. However, your {param} "
                f"resulted in {tokens} tokens, which leaves no room for a reply."
            )
        super().__init__(
            f"{message} Please shorten it.", param=param, code="context_length_exceeded"
        )
        self.tokens, self.limit = tokens, limit


class StartupError(Exception):
    """Stops start-up. The message should say what to do about it."""


class SettingError(StartupError):
    """A backend gives the path from its model's settings, as in `("options", "threads")`."""

    def __init__(self, path: KeyPath, problem: str) -> None:
        super().__init__(f"{spell_path(path)}: {problem}")
        self.path = path
        self.problem = problem


def shutting_down() -> GatewayError:
    return GatewayError("The model is shutting down.", code="shutting_down", status=503)


def spell_path(path: KeyPath) -> str:
    """("messages", 0, "role") as messages[0].role."""
    parts = (f"[{key}]" if isinstance(key, int) else f".{key}" for key in path)
    return "".join(parts).removeprefix(".")


def spell_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def nearest(name: object, valid: Iterable[str]) -> str | None:
    return next(iter(difflib.get_close_matches(str(name)[:200], list(valid), n=1)), None)


def suggest(name: object, valid: Iterable[str]) -> str:
    """A sentence with the nearest valid name, or with all of them when none is near."""
    names = sorted(valid)
    if match := nearest(name, names):
        return f"Did you mean '{match}'?"
    return f"Valid here: {', '.join(names) or 'nothing'}."
