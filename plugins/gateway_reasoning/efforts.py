"""What a model's chat template makes of an effort, learnt by rendering it."""

import re
from contextlib import suppress
from typing import Any

from gateway import Chat, Model, RequestError
from gateway_reasoning.markers import Markers

PROBE = ({"role": "user", "content": "Go"},)
# Granite's name for the switch, and DeepSeek's.
OTHER_SWITCH = re.compile(r"\b(if|elif|not|and) thinking\b")
HAS_DEFAULT = re.compile(r"enable_thinking\s*(is (not |un)?defined|\|\s*d|is (not )?false|=)")
NONE = re.compile(r"""['"]none['"]""")


def switches(effort: str, model: Model) -> dict[str, Any]:
    """The template's variables."""
    template, is_on = model.chat_template, effort != "none"
    found: dict[str, Any] = {"enable_thinking": is_on}
    if "enable_thinking" not in template and OTHER_SWITCH.search(template):
        found["thinking"] = is_on
    if "reasoning_effort" in template and (is_on or NONE.search(template)):
        found["reasoning_effort"] = effort
    return found


def closes_unasked(markers: Markers, model: Model) -> bool:
    """Some templates have no default for the switch, since llama-server always sets it."""
    if "enable_thinking" not in model.chat_template or HAS_DEFAULT.search(model.chat_template):
        return False
    with suppress(RequestError):
        return markers.is_closed_by(model.render(Chat(PROBE)))
    return False


def stands(effort: str, chat: Chat, model: Model, param: str) -> bool:
    """Where it contradicts `enable_thinking`, the one that is the model's default gives way."""
    switch, defaults = chat.template_kwargs.get("enable_thinking"), model.settings.defaults
    usual = defaults.get("chat_template_kwargs", {}).get("enable_thinking")
    if switch in (None, effort != "none", usual):
        return True
    if effort == defaults.get("reasoning_effort"):
        return False
    message = f"{param}: '{effort}' contradicts chat_template_kwargs.enable_thinking."
    raise RequestError(message, param=param)


def reads(effort: str, model: Model, param: str, *, can_close: bool) -> bool:
    """Whether the template sees to the effort. Refuses one that nothing would see to."""

    def render(effort: str) -> str | None:
        try:
            return model.render(Chat(PROBE, template_kwargs=switches(effort, model)))
        except RequestError:
            return None

    if "reasoning_effort" not in model.chat_template:
        if effort != "none" and not can_close:
            raise _refusal(model, param, "is not known to think. Leave it out, or send 'none'")
        return False
    # A template that names the variable may know only some of its levels.
    prompt, fullest = render(effort), render("high")
    if prompt is None and fullest is not None:
        raise _refusal(model, param, f"has no level '{effort}'")
    if effort == "none" and not can_close and prompt == fullest:
        raise _refusal(model, param, "cannot be kept from thinking")
    return prompt != fullest


def takes(effort: str, model: Model, *, can_close: bool) -> bool:
    with suppress(RequestError):
        reads(effort, model, "", can_close=can_close)
        return True
    return False


def _refusal(model: Model, param: str, problem: str) -> RequestError:
    message = f"{param}: the model '{model.name}' {problem}."
    return RequestError(message, param=param)
