"""What a request's line in the log says of its generations. None of it is text."""

from gateway.context import current_request
from gateway.server import Outcome


def log_outcome(outcome: Outcome, loading_seconds: float) -> None:
    """Of several generations, tokens are added up, and the rest is that of the first to end."""
    context, usage = current_request(), outcome.usage
    once: dict[str, object] = {}
    if usage:
        cached = max(usage.cached_tokens, 0)
        context.count(
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            cached_tokens=cached,
        )
        if usage.draft_tokens:
            context.count(
                draft_tokens=usage.draft_tokens, accepted_draft_tokens=usage.accepted_draft_tokens
            )
        once = {
            "cache_tier": (usage.cache_tier or "backend") if cached else None,
            "diverged_at_token": usage.diverged_at_token,
            "diverged_in_message": usage.diverged_in_message,
            "queue_seconds": round(loading_seconds + usage.queue_seconds, 3),
        }
    if outcome.first_token_seconds is not None:
        once["first_token_seconds"] = round(outcome.first_token_seconds, 3)
    for name, value in once.items():
        if value is not None:
            context.log_fields.setdefault(name, value)
