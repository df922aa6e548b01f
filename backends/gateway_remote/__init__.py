"""The `remote` backend, and the field through which one gateway reads another's tokens."""

from pydantic import BaseModel

from gateway import Backend, Fit, Generation, Generator, ModelSettings, Transform, hookimpl
from gateway_remote import token_events
from gateway_remote.options import Options


@hookimpl
def gateway_backend() -> Backend:
    return Backend("remote", Options, _load, _fit)


@hookimpl
def gateway_request_fields() -> type[BaseModel]:
    return token_events.Fields


@hookimpl
def gateway_prepare(generation: Generation) -> Generation | None:
    return token_events.ask_for_tokens(generation)


@hookimpl
def gateway_transform(generation: Generation) -> Transform | None:
    return token_events.write_tokens if generation.fields.get(token_events.FIELD) else None


def _fit(settings: ModelSettings) -> Fit:
    if settings.source.lower().startswith(("http://", "https://")):
        return Fit(3, "the source is a URL")
    return Fit(0, "it serves an HTTP URL")


def _load(settings: ModelSettings, options: Options) -> Generator:
    from gateway_remote.generator import Remote

    return Remote(settings, options)
