"""A model's `defaults`: values for the fields that a request leaves out."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from gateway.errors import KeyPath, RequestError, SettingError, suggest
from gateway.generation import Chat, Generation, Sampling
from gateway.plugins.fields import PluginFields
from gateway.settings.section import validate_section
from gateway.text.tokenizer import Tokenizer

logger = logging.getLogger("gateway")

TRUNCATE = "truncate_prompt_tokens"


class _CoreDefaults(Sampling):
    system_prompt: str | None = None
    chat_template_kwargs: dict[str, Any] = {}
    truncate_prompt_tokens: Annotated[int, Field(ge=1)] | Literal[-1] | None = None


class Defaults:
    def __init__(
        self, section: Mapping[str, Any], fields: Mapping[str, PluginFields], path: KeyPath
    ) -> None:
        known = set(_CoreDefaults.model_fields).union(*(each.owners for each in fields.values()))
        for name in section.keys() - known:
            raise SettingError((*path, name), f"unknown key. {suggest(name, known)}")
        own = {name: section[name] for name in _CoreDefaults.model_fields if name in section}
        core = validate_section(_CoreDefaults, own, path)
        self._sampling = {
            name: getattr(core, name) for name in Sampling.model_fields if name in own
        }
        self._publishers: Mapping[str, float] = {}
        self._path = path
        self._declared = fields
        try:
            _check(core)
        except RequestError as error:
            raise SettingError((*path, str(error.param)), str(error)) from None
        self._truncation = core.truncate_prompt_tokens
        self._system_prompt = core.system_prompt
        self._template_kwargs = core.chat_template_kwargs
        self._fields = {name: _for_dialect(name, section, fields, path) for name in fields}

    def check_against(self, tokenizer: Tokenizer) -> None:
        for name in ("logit_bias", "stop_token_ids"):
            if problem := tokenizer.unknown_id(self._sampling.get(name, ())):
                raise SettingError((*self._path, name), problem)

    def adopt(self, name: str, publishers: Mapping[str, float], *, is_wanted: bool) -> None:
        """Takes the sampling settings of a model that has just loaded."""
        if not publishers:
            return
        listed = ", ".join(f"{key}: {value}" for key, value in publishers.items())
        if not is_wanted:
            logger.info("%s recommends %s. `model_defaults: true` applies that.", name, listed)
            return
        checked = validate_section(Sampling, publishers, (*self._path[:-1], "model_defaults"))
        self._publishers = {key: getattr(checked, key) for key in publishers}
        logger.info("%s recommends %s, which applies beneath `defaults`.", name, listed)

    def apply_publishers(self, generation: Generation) -> Generation:
        """To what both the request and `apply` have left out. The model must have loaded."""
        given = generation.sampling.model_fields_set
        missing = {key: value for key, value in self._publishers.items() if key not in given}
        if not missing:
            return generation
        return replace(generation, sampling=generation.sampling.model_copy(update=missing))

    def apply(self, generation: Generation) -> Generation:
        """Fill in a generation, and check the rules that span fields."""
        sampling = self._fill(generation.sampling)
        _check(sampling)
        prompt = generation.prompt
        if isinstance(prompt, Chat):
            kwargs = {**self._template_kwargs, **prompt.template_kwargs}
            prompt = replace(prompt, template_kwargs=kwargs)
            if generation.takes_default_fields:
                prompt = self._with_system_prompt(prompt)
        fields = generation.fields
        defaults = self._fields.get(generation.dialect)
        if defaults and generation.takes_default_fields:
            fields = self._declared[generation.dialect].filled(fields, defaults)
        elif generation.dialect == "embeddings" and self._truncation:
            fields = {TRUNCATE: self._truncation, **fields}
        defaulted = generation.defaulted.union(fields.keys() - generation.fields.keys())
        return replace(
            generation, prompt=prompt, sampling=sampling, fields=fields, defaulted=defaulted
        )

    def _with_system_prompt(self, chat: Chat) -> Chat:
        has_one = any(it["role"] in ("system", "developer") for it in chat.messages[:1])
        if has_one or not self._system_prompt:
            return chat
        system = {"role": "system", "content": self._system_prompt}
        return replace(chat, messages=(system, *chat.messages))

    def _fill(self, asked: Sampling) -> Sampling:
        given = asked.model_fields_set
        missing = {name: value for name, value in self._sampling.items() if name not in given}
        # A default gives way to what the request says.
        if "best_of" in missing:
            missing["best_of"] = max(missing["best_of"] or 0, missing.get("n", asked.n))
        max_tokens = missing.get("max_tokens", asked.max_tokens)
        if "min_tokens" in missing and max_tokens is not None:
            missing["min_tokens"] = min(missing["min_tokens"], max_tokens)
        return asked.model_copy(update=missing)


def _for_dialect(
    dialect: str, section: Mapping[str, Any], fields: Mapping[str, PluginFields], path: KeyPath
) -> dict[str, Any]:
    """Without the values that suit only another dialect's field of the same name."""
    try:
        return fields[dialect].from_settings(section, path)
    except SettingError as error:
        for name in section.keys() & error.path[len(path) :][:1]:
            others = (each for each in fields.values() if each is not fields[dialect])
            if any(each.takes(name, section[name]) for each in others):
                rest = {key: value for key, value in section.items() if key != name}
                return _for_dialect(dialect, rest, fields, path)
        raise


def _check(sampling: Sampling) -> None:
    if sampling.best_of is not None and sampling.best_of < sampling.n:
        raise RequestError(
            f"best_of is {sampling.best_of}, and must be at least n, which is {sampling.n}.",
            param="best_of",
        )
    if sampling.max_tokens is not None and sampling.min_tokens > sampling.max_tokens:
        raise RequestError(
            f"min_tokens is {sampling.min_tokens}, and must be at most max_tokens, which is "
            f"{sampling.max_tokens}.",
            param="min_tokens",
        )
