"""Works out from a server's list of models what kind it is, and which model to ask for."""

from dataclasses import dataclass, replace

from pydantic import BaseModel, ValidationError

from gateway import GatewayError
from gateway_remote import token_events
from gateway_remote.options import Options
from gateway_remote.profiles import OWNERS, PROFILES, Profile
from gateway_remote.upstream import Upstream


class Listed(BaseModel):
    id: str
    owned_by: str | None = None
    max_model_len: int | None = None


class Listing(BaseModel):
    data: list[Listed]
    gateway_fields: dict[str, list[str]] | None = None


@dataclass(frozen=True)
class Peer:
    profile: Profile
    model: str
    context_length: int | None = None


async def detect(upstream: Upstream, options: Options) -> Peer:
    kind: str = options.profile
    model, fields = options.model, set(options.native)
    context_length = None
    if kind in ("auto", "gateway") or not model:
        listing = await _listing(upstream)
        model = model or _only_model(listing)
        named = (it for it in listing.data if model in (it.id, "default"))
        context_length = next((it.max_model_len for it in named), None)
        kind = _kind(listing) if kind == "auto" else kind
        if kind == "gateway":
            fields.update(*(listing.gateway_fields or {}).values())
    profile = PROFILES[kind].adding(fields)
    most = token_events.MOST_ALTERNATIVES if token_events.FIELD in fields else profile.top_logprobs
    return Peer(replace(profile, top_logprobs=options.top_logprobs or most), model, context_length)


async def _listing(upstream: Upstream) -> Listing:
    async with upstream.call("models") as response:
        try:
            return Listing.model_validate_json(await upstream.read(response))
        except ValidationError:
            raise _unclear(
                "has no list of models. Set `options.profile` and `options.model`"
            ) from None


def _kind(listing: Listing) -> str:
    if listing.gateway_fields is not None:
        return "gateway"
    owners = (OWNERS.get(each.owned_by or "") for each in listing.data)
    return next(filter(None, owners), "generic")


def _only_model(listing: Listing) -> str:
    if listing.gateway_fields is not None:
        return "default"
    if len(listing.data) != 1:
        raise _unclear(f"lists {len(listing.data)} models. Name one as `options.model`")
    return listing.data[0].id


def _unclear(problem: str) -> GatewayError:
    return GatewayError(f"The upstream server {problem}.", code="upstream_error", status=502)
