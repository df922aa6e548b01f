"""How models mark their thinking, and whether a prompt leaves it open."""

from contextlib import suppress
from typing import Literal, NamedTuple

from gateway import Chat, Model, RequestError

PROBE = (
    {"role": "user", "content": "Go"},
    {"role": "assistant", "content": "Yes", "reasoning_content": "Hm"},
)


class Markers(NamedTuple):
    opening: str
    closing: str
    frames: tuple[str, ...] = ()
    """What else stands around the parts of a reply."""
    headers: tuple[str, ...] = ()
    """The frames after which only an answer can come."""

    def is_closed_by(self, prompt: str) -> bool:
        """Where the closing only begins the next message, every prompt ends with it."""
        return prompt.rstrip().endswith(self.closing) and self.closing not in self.frames


NEXT_MESSAGE = "<|end|><|start|>assistant"
HARMONY_TYPES = (
    "",
    " json",
    *(f"{gap}<|constrain|>{it}" for gap in ("", " ") for it in ("json", "JSON")),
)
KNOWN = [
    Markers("<think>", "</think>"),
    Markers("[THINK]", "[/THINK]"),  # Mistral
    Markers("<seed:think>", "</seed:think>"),
    Markers("<mm:think>", "</mm:think>"),  # MiniMax
    Markers("<ifm|think>", "</ifm|think>"),
    Markers("<think:opensource>", "</think:opensource>"),  # Tencent
    Markers(  # Cohere
        "<|START_THINKING|>",
        "<|END_THINKING|>",
        ("<|END_RESPONSE|>", "<|END_TEXT|>"),
        ("<|START_RESPONSE|>", "<|START_TEXT|>"),
    ),
    Markers("<|channel>thought", "<channel|>"),  # Gemma 4
    Markers(  # gpt-oss. Commentary that is for the user, such as a plan, is content.
        "<|channel|>analysis<|message|>",
        NEXT_MESSAGE,
        (NEXT_MESSAGE,),
        tuple(
            f"<|channel|>{channel}{kind}<|message|>"
            for channel in ("final", "commentary")
            for kind in HARMONY_TYPES
        ),
    ),
    Markers(  # Kimi K3
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|>",
        ("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
    ),
    Markers(  # Muse
        " to=self<|message|>",
        "<|eom|><|start|>assistant",
        ("<|eom|><|start|>assistant",),
        (" to=user<|message|>", " to=commentary<|message|>"),
    ),
    Markers(  # Inkling
        "<|content_thinking|>",
        "<|end_message|>",
        ("<|message_model|>", "<|content_text|>", "<|end_message|>"),
    ),
    Markers(  # Solar
        "<|think|>", "<|end|><|begin|>assistant", ("<|end|><|begin|>assistant",), ("<|content|>",)
    ),
]


def find_markers(model: Model) -> Markers | None:
    """Some templates put their markers together from parts, so this renders a thought too."""
    text = model.chat_template
    with suppress(RequestError):
        text += model.render(Chat(PROBE, add_generation_prompt=False))
    return next((each for each in KNOWN if each.opening in text or each.closing in text), None)


def thinking_after(chat: Chat, markers: Markers, model: Model) -> Literal["open", "may"] | None:
    """Whether the reply begins within the thinking, may begin it, or comes after it."""
    said = chat.messages[-1]["content"] if chat.continue_final_message else ""
    if markers.opening in said or markers.closing in said:
        return "open" if said.rfind(markers.opening) > said.rfind(markers.closing) else None
    ending = model.render(chat).rstrip().removesuffix(said.strip()).rstrip()
    if ending.endswith(markers.opening):
        return "open"
    return None if said.strip() or markers.is_closed_by(ending) else "may"
