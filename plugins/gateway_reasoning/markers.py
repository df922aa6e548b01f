"""How models mark their thinking, and whether a prompt leaves it open."""

from typing import Literal, NamedTuple

from gateway import Chat, Model


class Markers(NamedTuple):
    opening: str
    closing: str


KNOWN = [
    Markers("<think>", "</think>"),
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("<seed:think>", "</seed:think>"),
    Markers("<mm:think>", "</mm:think>"),  # MiniMax
    Markers("<|START_THINKING|>", "<|END_THINKING|>"),  # Cohere
    Markers("<|channel>thought", "<channel|>"),  # Gemma 4
    Markers(  # gpt-oss
        "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
    ),
]
# By the opening: what a model writes when it goes straight to its answer.
BYPASSES = {"<|channel|>analysis<|message|>": "<|channel|>final<|message|>"}


def find_markers(template: str) -> Markers | None:
    return next((pair for pair in KNOWN if any(marker in template for marker in pair)), None)


def thinking_after(chat: Chat, markers: Markers, model: Model) -> Literal["open", "may"] | None:
    """Whether the reply begins within the thinking, may begin it, or comes after it."""
    said = chat.messages[-1]["content"] if chat.continue_final_message else ""
    if markers.opening in said or markers.closing in said:
        return "open" if said.rfind(markers.opening) > said.rfind(markers.closing) else None
    ending = model.render(chat).rstrip().removesuffix(said.strip()).rstrip()
    if ending.endswith(markers.opening):
        return "open"
    return None if said.strip() or ending.endswith(markers.closing) else "may"
