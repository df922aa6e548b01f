"""Loads the draft models of one model."""

import logging
import threading
from contextlib import ExitStack

from gateway import Gateway, Model, RequestError, StartupError
from gateway_speculation.draft_model import DraftModel
from gateway_speculation.drafter import Speculator

logger = logging.getLogger("gateway")


class Drafts:
    """It keeps the one in the model's `defaults`, and the last other one that was asked for.

    Each is a copy of its own, since only the model's engine may run it, between its own passes.
    """

    def __init__(self, gateway: Gateway, model: Model) -> None:
        self._gateway, self._model = gateway, model
        self._usual, self._other = ExitStack(), ExitStack()
        self._loaded: dict[str, Speculator | UnsuitableError] = {}
        self._loading = threading.Lock()
        self._is_closed = False

    def load_usual(self, name: str) -> None:
        try:
            self._loaded[name] = self._load(name, self._usual)
        except UnsuitableError as error:
            raise StartupError(f"models.{self._model.name}.defaults.{error}") from None

    def loaded(self, name: str) -> Speculator | None:
        if isinstance(found := self._loaded.get(name), UnsuitableError):
            raise RequestError(str(found), param="draft_model")
        return found

    def load_other(self, name: str) -> Speculator | None:
        if problem := self._problem_with(name):
            raise RequestError(problem, param="draft_model")
        with self._loading:
            if name not in self._loaded and not self._is_closed:
                self._other.close()
                self._other.callback(self._loaded.pop, name, None)
                try:
                    self._loaded[name] = self._load(name, self._other)
                except UnsuitableError as error:
                    self._other.close()
                    self._loaded[name] = UnsuitableError(str(error))  # Without its frames.
                except Exception:
                    logger.exception("The draft model '%s' cannot load. Requests go on.", name)
                    self._loaded[name] = Speculator()
            return self.loaded(name)

    def close(self) -> None:
        with self._loading, self._usual, self._other:
            self._is_closed = True

    def _problem_with(self, name: str) -> str | None:
        others = [each.name for each in self._gateway.models if each is not self._model]
        return None if name in others else f"draft_model: '{name}' is no other model's name."

    def _load(self, name: str, stack: ExitStack) -> Speculator:
        target, tokenizer = self._model.name, self._model.require_tokenizer("draft_model")
        if problem := self._problem_with(name):
            raise UnsuitableError(problem)
        runner = stack.enter_context(self._gateway.open_runner(name))
        if not runner or not runner.capacity.can_trim:
            problem = "does not run here a token at a time, or cannot roll back"
            raise UnsuitableError(f"draft_model: '{name}' {problem}, so it cannot draft.")
        if not tokenizer.has_vocabulary_of(runner.tokenizer):
            raise UnsuitableError(f"draft_model: '{name}' and '{target}' differ in vocabulary.")
        model = DraftModel(name, runner, len(tokenizer.pieces))
        stack.callback(model.stop)
        return Speculator(model)


class UnsuitableError(Exception):
    pass
