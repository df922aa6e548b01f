"""Shares the passes between interactive requests and flex ones, which never share a pass."""

import math

from gateway.engine.request.request import Request

# Beside interactive requests, flex ones get this much time for each second of theirs.
SHARE = 0.1
# For a while after an interactive request, flex passes are short. The next such request then has
# little to wait for, or on a runner that can interrupt a pass, wastes little work.
RECENT_SECONDS, RECENT_SECONDS_IF_INTERRUPTIBLE = 300, 5
PASS_SECONDS, FEWEST_TOKENS = 0.04, 16
# When no flex request has run for so long, as for lack of room, one is treated as interactive.
STARVED_SECONDS = 10


class FlexShare:
    def __init__(self, batch_tokens: int, *, can_interrupt: bool) -> None:
        self._recent = RECENT_SECONDS_IF_INTERRUPTIBLE if can_interrupt else RECENT_SECONDS
        self.requests: dict[Request, None] = {}
        """The unfinished flex ones, a promoted one included."""
        self._batch_tokens = batch_tokens
        self._short_tokens = min(FEWEST_TOKENS, batch_tokens)
        self._credit = 0.0  # In seconds.
        self._interactive_at, self._flex_at = -math.inf, 0.0

    def add(self, request: Request, now: float) -> None:
        if not request.is_flex:
            self._interactive_at = now
            return
        if not self.requests:
            self._flex_at = now
        self.requests[request] = None

    def remove(self, request: Request, now: float) -> None:
        if request in self.requests:
            del self.requests[request]
            self._flex_at = now
        else:
            self._interactive_at = now

    def promote_one(self, now: float) -> bool:
        is_starved = now - self._flex_at > STARVED_SECONDS
        if not (is_starved and all(request.is_flex for request in self.requests)):
            return False
        next(iter(self.requests)).is_flex = False
        return True

    def choose(self, ready: list[Request], now: float) -> tuple[list[Request], int]:
        """Those for the next pass, and how many tokens it should have at most."""
        flex = [request for request in ready if request.is_flex]
        interactive = [request for request in ready if not request.is_flex]
        if not (flex and interactive):
            self._credit = 0
        if not flex or (interactive and self._credit < PASS_SECONDS):
            return interactive, self._batch_tokens
        is_recent = interactive or now - self._interactive_at < self._recent
        return flex, self._short_tokens if is_recent else self._batch_tokens

    def note_pass(self, tokens: int, began: float, now: float, *, is_flex: bool) -> None:
        seconds = now - began
        self._credit += -seconds if is_flex else SHARE * seconds
        if not is_flex:
            return
        self._flex_at = now
        if tokens >= self._short_tokens or seconds > PASS_SECONDS:
            fitting = min(int(tokens * PASS_SECONDS / max(seconds, 1e-6)), 2 * tokens)
            self._short_tokens = min(max(fitting, FEWEST_TOKENS), self._batch_tokens)
