"""Which backend a model runs on: the one that is named, or for `auto` the one that fits best."""

from collections.abc import Mapping

from pydantic import BaseModel

from gateway.backend import Backend, ModelInfo
from gateway.errors import KeyPath, SettingError, StartupError, suggest
from gateway.settings.schema import ModelSettings
from gateway.settings.section import validate_section


class Candidates:
    """The backends that the settings allow. Finding them is quick, and choosing one may not be."""

    def __init__(
        self, settings: ModelSettings, backends: Mapping[str, Backend], path: KeyPath
    ) -> None:
        self._settings = settings
        wanted = settings.backend
        if wanted != "auto" and wanted not in backends:
            hint = suggest(wanted, ["auto", *backends])
            raise SettingError((*path, "backend"), f"no backend '{wanted}'. {hint}")
        self._allowed: list[tuple[Backend, BaseModel]] = []
        self._refusals: dict[str, SettingError] = {}
        for backend in backends.values() if wanted == "auto" else [backends[wanted]]:
            try:
                options = validate_section(backend.options, settings.options, (*path, "options"))
                self._allowed.append((backend, options))
            except SettingError as error:
                self._refusals[backend.name] = error
        if self._refusals and not self._allowed:
            raise self._likeliest_refusal(backends)

    def choose(self, *, installed: bool = True) -> tuple[Backend, BaseModel, str]:
        """A backend, its options and, for `auto`, the reason. It must be `installed`, or not."""
        if self._settings.backend != "auto":
            [(backend, options)] = self._allowed
            if installed and (missing := backend.missing()):
                raise StartupError(f"the {backend.name} backend cannot run: {missing}.")
            return backend, options, ""

        usable, passed_over = [], []
        for backend, options in self._allowed:
            fit = backend.fit(self._settings)
            if obstacle := (installed and backend.missing()) if fit.rank else fit.reason:
                passed_over.append((fit.rank, f"{backend.name}: {obstacle}"))
            else:
                usable.append((fit, backend, options))
        if usable:
            fit, backend, options = max(usable, key=lambda each: each[0].rank)
            # One that cannot serve the source is worth a mention only if the rest is a fallback.
            rivals = [why for rank, why in passed_over if rank > fit.rank or fit.rank == 1]
            return backend, options, ". Not ".join([fit.reason, *rivals])
        reasons = [why for _, why in passed_over] + [
            f"{name}: it refuses the option '{error.path[-1]}'"
            for name, error in self._refusals.items()
        ]
        listed = "".join(f"\n  {reason}" for reason in reasons) or " None is on."
        raise SettingError(("source",), f"no backend serves it.{listed}")

    def inspect(self) -> ModelInfo | None:
        for backend, _ in self._allowed:
            if backend.inspect and (info := backend.inspect(self._settings)):
                return info
        return None

    def effective_options(self) -> BaseModel | Mapping[str, object]:
        """With their defaults, if only one backend takes them."""
        return self._allowed[0][1] if len(self._allowed) == 1 else self._settings.options

    def _likeliest_refusal(self, backends: Mapping[str, Backend]) -> SettingError:
        """That of the backend which the options were most likely written for."""
        given = self._settings.options.keys()
        name = max(self._refusals, key=lambda it: len(given & backends[it].options.model_fields))
        error = self._refusals[name]
        owners = [
            other for other, each in backends.items() if error.path[-1] in each.options.model_fields
        ]
        if owners and name not in owners:
            own = ", ".join(backends[name].options.model_fields) or "none"
            problem = f"this is an option of {' and '.join(owners)}. Those of {name}: {own}."
            return SettingError(error.path, problem)
        return error
