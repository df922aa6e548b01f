"""OpenAI's `usage`, over all the prompts of a request."""

from gateway.api.openai.request import Json
from gateway.events import Delta, Event, Usage


class UsageCounter:
    def __init__(self) -> None:
        self._usages: list[Usage] = []
        self._prompt_tokens: dict[int, int] = {}
        self._begun: set[tuple[int, int]] = set()
        self._completion_tokens = 0

    def add(self, prompt: int, event: Event) -> None:
        if isinstance(event, Delta):
            if event.prompt_tokens:
                self._begun.add((prompt, event.index))
                self._prompt_tokens[prompt] = event.prompt_tokens
            if (prompt, event.index) in self._begun:  # An echoed prompt's tokens come before that.
                self._completion_tokens += len(event.tokens)
        elif isinstance(event, Usage):
            self._usages.append(event)

    def so_far(self) -> Json:
        return _counts(sum(self._prompt_tokens.values()), self._completion_tokens)

    def total(self) -> Json:
        def total(name: str) -> int:
            return sum(getattr(usage, name) for usage in self._usages)

        names = ("accepted_prediction_tokens", "rejected_prediction_tokens")
        predicted = {name: total(name) for name in names}
        # OpenAI counts the rejected ones as part of the completion.
        completion = total("completion_tokens") + predicted["rejected_prediction_tokens"]
        return _counts(total("prompt_tokens"), completion) | {
            "prompt_tokens_details": {"cached_tokens": total("cached_tokens"), "audio_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": total("reasoning_tokens")}
            | {"audio_tokens": 0, **predicted},
        }


def _counts(prompt: int, completion: int) -> Json:
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }
