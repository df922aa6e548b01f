"""The second models that one model's requests use, such as its draft model."""

import asyncio
import logging
import threading
from collections import Counter
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, closing
from typing import NamedTuple

from gateway.backend import Runner
from gateway.engine.companion_model import CompanionModel
from gateway.errors import GatewayError, RequestError, StartupError, UnsupportedError, shutting_down
from gateway.model import Model

logger = logging.getLogger("gateway")

MOST_BESIDE_DEFAULTS = 2


class Copy(NamedTuple):
    model: CompanionModel
    resources: ExitStack


class AuxiliaryModels:
    """Each is a copy of its own, since only the model's engine may run it, between its passes."""

    def __init__(
        self,
        owner: Model,
        is_a_model: Callable[[str], bool],
        open_runner: Callable[[str], AbstractContextManager[Runner | None]],
    ) -> None:
        self._owner = owner
        self._is_a_model, self._open_runner = is_a_model, open_runner
        self._copies: dict[str, Copy] = {}
        self._chosen: list[str] = []  # Those that are not in the defaults, least recent first.
        self._problems: dict[str, str] = {}
        self._users = Counter[str]()
        self._loading, self._counting = threading.Lock(), threading.Lock()
        self._is_closed = False

    def __getitem__(self, name: str) -> CompanionModel:
        return self._copies[name].model

    @property
    def tried(self) -> set[str]:
        """The names of those that are loaded, or have failed to."""
        return {*self._copies, *self._problems}

    def load_default(self, field: str, name: str) -> None:
        if name not in self._copies and (problem := self._problem_with(name) or self._open(name)):
            raise StartupError(f"models.{self._owner.name}.defaults.{field}: '{name}' {problem}.")

    @asynccontextmanager
    async def using(self, field: str, name: str) -> AsyncIterator[None]:
        self._owner.require_tokenizer(field)
        if self._owner.settings.deterministic:
            raise UnsupportedError(field, "it is deterministic, and a second model is not")
        if problem := self._problem_with(name):
            raise RequestError(f"{field}: '{name}' {problem}.", param=field)
        with self._counting:
            self._users[name] += 1
            if name in self._chosen:
                self._chosen.append(self._chosen.pop(self._chosen.index(name)))
        try:
            if name not in self._copies and (problem := await asyncio.to_thread(self._load, name)):
                raise RequestError(f"{field}: '{name}' {problem}.", param=field)
            yield
        finally:
            self._users[name] -= 1

    def close(self) -> None:
        with self._loading, ExitStack() as stack:
            self._is_closed = True
            for copy in self._copies.values():
                stack.enter_context(copy.resources)

    def _problem_with(self, name: str) -> str | None:
        is_another = self._is_a_model(name) and name != self._owner.name
        return self._problems.get(name) if is_another else "is no other model's name"

    def _load(self, name: str) -> str | None:
        """Returns what is wrong with it. That is kept, so that no request makes it load again."""
        with self._loading:
            if self._is_closed:
                raise shutting_down()
            if name in self._copies or name in self._problems:
                return self._problems.get(name)
            if len(self._chosen) == MOST_BESIDE_DEFAULTS:
                self._unload_one()
            try:
                problem = self._open(name)
            except Exception:
                logger.exception("The auxiliary model '%s' cannot load.", name)
                problem = "cannot load. See the server's log"
            with self._counting:
                if problem:
                    self._problems[name] = problem
                else:
                    self._chosen.append(name)
            return problem

    def _unload_one(self) -> None:
        with self._counting:
            if not (idle := [name for name in self._chosen if not self._users[name]]):
                message = f"This model's {len(self._chosen)} auxiliary models are both in use."
                raise GatewayError(message, code="queue_full", status=429)
            self._chosen.remove(idle[0])
            copy = self._copies.pop(idle[0])
        copy.resources.close()

    def _open(self, name: str) -> str | None:
        with ExitStack() as stack:
            if not (runner := stack.enter_context(self._open_runner(name))):
                return "does not run here a token at a time"
            if not self._owner.require_tokenizer(None).has_vocabulary_of(runner.tokenizer):
                return f"and '{self._owner.name}' differ in vocabulary"
            model = stack.enter_context(closing(CompanionModel(runner)))
            self._copies[name] = Copy(model, stack.pop_all())
        return None
