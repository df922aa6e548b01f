"""Loads the smaller models that one model is contrasted with."""

import logging
import threading
from contextlib import ExitStack, closing

from gateway import CompanionModel, Gateway, Model, RequestError, UnsupportedError

logger = logging.getLogger("gateway")

FIELD = "contrast_model"
MOST_COPIES = 2


class Amateurs:
    """Each is a copy of its own, which stays until the model unloads."""

    def __init__(self, gateway: Gateway, model: Model) -> None:
        self._gateway, self._model = gateway, model
        self._loaded: dict[str, CompanionModel] = {}
        self._problems: dict[str, str] = {}
        self._stack: ExitStack | None = ExitStack()
        self._loading = threading.Lock()
        self.get = self._loaded.get

    def load(self, name: str) -> CompanionModel:
        if self._model.settings.deterministic:
            raise UnsupportedError(FIELD, "it is deterministic, and a second model is not")
        if name not in (each.name for each in self._gateway.models if each is not self._model):
            raise RequestError(f"{FIELD}: '{name}' is no other model's name.", param=FIELD)
        with self._loading:
            if self._stack and name not in self._loaded and name not in self._problems:
                self._try_to_open(name, self._stack)
        if name not in self._loaded:
            problem = self._problems.get(name, "cannot load, since the model is unloading")
            raise RequestError(f"{FIELD}: '{name}' {problem}.", param=FIELD)
        return self._loaded[name]

    def close(self) -> None:
        with self._loading, self._stack or ExitStack():
            self._stack = None

    def _try_to_open(self, name: str, lasting: ExitStack) -> None:
        if len(self._loaded) == MOST_COPIES:
            self._problems[name] = f"is not among the {MOST_COPIES} that this model has loaded"
            return
        try:
            self._open(name, lasting)
        except RequestError:
            raise
        except Exception:
            logger.exception("The contrast model '%s' cannot load.", name)
            self._problems[name] = "cannot load. See the server's log"

    def _open(self, name: str, lasting: ExitStack) -> None:
        tokenizer = self._model.require_tokenizer(FIELD)
        with ExitStack() as stack:
            if not (runner := stack.enter_context(self._gateway.open_runner(name))):
                self._problems[name] = "does not run here a token at a time"
            elif not tokenizer.has_vocabulary_of(runner.tokenizer):
                self._problems[name] = f"and '{self._model.name}' differ in vocabulary"
            else:
                self._loaded[name] = stack.enter_context(closing(CompanionModel(runner)))
                lasting.enter_context(stack.pop_all())
                if runner.capacity.tokens < self._model.generator.gauges().get("cache_capacity", 0):
                    logger.warning("'%s' has a smaller KV cache than '%s'.", name, self._model.name)
