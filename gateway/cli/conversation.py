"""The state of `gateway chat`: its model, its system prompt and its turns."""

import copy
from argparse import Namespace
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from typing import Any

from gateway.api.openai.chat import ChatRequest
from gateway.cli.flags import configured
from gateway.cli.remote import connected, read
from gateway.errors import GatewayError, StartupError, suggest
from gateway.events import Delta, Progress
from gateway.generation import Generation
from gateway.pipeline.loop_thread import LoopThread
from gateway.pipeline.pipeline import read_generation
from gateway.workers.isolated import isolate_models

FIELDS = {"temperature": float, "top_p": float, "seed": int, "max_tokens": int}
WAITING_SECONDS = 10


class Conversation:
    def __init__(self, flags: Namespace) -> None:
        self.system: str | None = flags.system
        self.turns: list[dict[str, Any]] = []
        self._is_remote = "://" in (flags.source or "")
        self._first, self.name = flags, ""
        self._open(flags)
        self._configured = set(self._names_in_settings())

    def name_the_servers_model(self) -> None:
        """Where none was named. A server need not list its models, so this may learn nothing."""
        if self._is_remote and not self._flags.upstream_model:
            with suppress(StartupError):
                self.name = next(iter(self._servers_models()), self.name)

    def ask(self, text: str, on_progress: Callable[[Progress], None]) -> Iterable[Delta]:
        return self._host.deltas(self._generation(text), on_progress)

    def add(self, asked: str, answered: str) -> None:
        self.turns += {"role": "user", "content": asked}, {"role": "assistant", "content": answered}

    def other_models(self) -> list[str]:
        if self._is_remote:
            names = self._servers_models()
        else:
            found = self._gateway.discovery.everything().items()
            names = self._gateway.registry.names(None)
            names += [name for name, it in found if it.info and "chat" in it.info.abilities]
        return [name for name in dict.fromkeys(names) if name != self.name]

    def switch(self, name: str) -> None:
        """`name` is the server's, one in the settings, or a source. A failure changes nothing."""
        flags, earlier = copy.copy(self._first), self._flags
        if self._is_remote:
            if name not in (names := self._servers_models()):
                raise StartupError(f"the server has no '{name}'. {suggest(name, names)}")
            flags.upstream_model = name
        elif name in self._configured:
            flags.model = name
        else:  # These flags were for the first model's files.
            flags.source, flags.model, flags.config = name, None, None
            flags.quantization = flags.backend = flags.draft = None
        self.close()  # The other may need its memory.
        try:
            self._open(flags)
        except BaseException:
            self._open(earlier)
            raise

    def close(self) -> None:
        self._resources.close()

    def _open(self, flags: Namespace) -> None:
        self._flags = flags
        with configured(flags) as gateway, ExitStack() as stack:
            self._gateway = gateway
            isolate_models(gateway)
            if flags.model and flags.model not in self._names_in_settings():
                raise StartupError(
                    f"--model: the settings have no '{flags.model}'. To run a model from the hub, "
                    "give it without a flag."
                )
            try:
                model = gateway.registry.find(flags.model or "default", None)
                self._generation("")  # A wrong flag is refused before the model loads.
                self._host = stack.enter_context(closing(LoopThread(gateway, model)))
            except GatewayError as error:
                raise StartupError(str(error)) from None
            self.name = flags.model or getattr(flags, "upstream_model", None) or model.name
            self._resources = stack.pop_all()

    def _names_in_settings(self) -> list[str]:
        aliases = (alias for each in self._gateway.models for alias in each.settings.aliases)
        return [*self._gateway.registry.names(None), *aliases, "default"]

    def _servers_models(self) -> list[str]:
        key = self._flags.upstream_key or "unused"  # That of our own gateway must not go elsewhere.
        with connected(self._flags.source, WAITING_SECONDS, key) as http:
            return [each["id"] for each in read(http.get("/v1/models"), "data")["data"]]

    def _generation(self, text: str) -> Generation:
        opening = [{"role": "system", "content": self.system}] if self.system else []
        messages = [*opening, *self.turns, {"role": "user", "content": text}]
        body = {name: getattr(self._flags, name) for name in (*FIELDS, "model")}
        body |= {"n": 1, "messages": messages, "stream": True}
        return read_generation(self._gateway, ChatRequest, body)
