"""How each dialect writes a delta: as a frame, or as a whole choice."""

from typing import Any

from gateway import Delta


def token_layout(delta: Delta) -> dict[str, Any]:
    return {"token_ids": [token.id for token in delta.tokens], "text": delta.text, **_rest(delta)}


def text_layout(delta: Delta) -> dict[str, Any]:
    return {"generated_text": delta.text, **_rest(delta)}


class ChatLayout:
    """Drops the white space around a reply. Some that may be at the end waits for what follows."""

    def __init__(self) -> None:
        self._held: dict[int, str] = {}  # For each choice that has had more than white space.

    def __call__(self, delta: Delta) -> dict[str, Any]:
        held = self._held.get(delta.index)
        text = delta.text.lstrip(" ") if held is None else held + delta.text
        shown = text.rstrip()
        if text:
            self._held[delta.index] = text[len(shown) :]
        return {"bot_response": shown, **_rest(delta)}


def _rest(delta: Delta) -> dict[str, Any]:
    return {**delta.openai_extra, "finish_reason": delta.finish_reason, "index": delta.index}
