"""Holds a plugin's logits processor to its contract, by comparing replies on a scripted model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeAlias

import httpx

from gateway.decoding.drafts import BatchDrafter, Draft
from gateway.decoding.logits import Logits
from gateway.hookspecs import hookimpl
from gateway.testing.conformance import Report, Result
from gateway.testing.scripted import Script, ScriptedRunner, babble
from gateway.testing.serving import serve

Ask: TypeAlias = Callable[..., list[str]]

PROMPTS = ("Go on", "One, two, one, two", "abcabcabcabc", "Say more")
LENGTH = 40
DELAY = 0.001  # For each pass, so that requests which are sent together do run together.


class SelfDrafter(BatchDrafter):
    """Drafts from the model's own rows, with a wrong one now and then."""

    def __init__(self, script: Script) -> None:
        self._script = script

    @hookimpl(tryfirst=True)
    def gateway_drafter(self) -> BatchDrafter:
        return self

    def extend(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            ids = draft.ids.tolist()
            draft.add_sample(Logits(self._script(ids if len(ids) % 5 else ids[:-1])))


def check_processor(plugin: object, *, script: Script = babble, **fields: Any) -> Report:
    """Checks that a reply is the same alone, forked, batched, preempted and drafted.

    `plugin` is None for one that is installed. `fields` go into each request for a completion, and
    must make the processor change what `script` says.
    """

    @contextmanager
    def asking(extra: Mapping[str, object] = {}, **capacity: Any) -> Iterator[Ask]:
        plugins = {"checked": plugin, **extra} if plugin else extra
        runner = ScriptedRunner(script, **capacity)
        with serve(runner, plugins=plugins) as url, httpx.Client(trust_env=False) as http:

            def ask(prompt: str, own: Mapping[str, Any] = fields, n: int = 1) -> list[str]:
                usual = {"seed": 1, "max_tokens": LENGTH, "prompt_lookup": False, "n": n}
                body = {**usual, **own, "prompt": prompt}
                reply = http.post(f"{url}/completions", json=body, timeout=60).json()
                if "error" in reply:
                    return [f"An error: {reply['error']['message']}"] * n
                return [choice["text"] for choice in reply["choices"]]

            yield ask

    with asking() as ask:
        alone, plain = _in_turn(ask), [ask(prompt, {}) for prompt in PROMPTS]
        found = {
            "a request leaves nothing behind": _in_turn(ask),
            "its forks are independent": [ask(prompt, n=3)[:1] for prompt in PROMPTS],
        }
    with asking(delay=DELAY) as ask:
        found["a batch changes nothing"] = _together(ask)
    with asking(delay=DELAY, context_length=3 * LENGTH, tokens=3 * LENGTH) as ask:
        found["preemption changes nothing"] = _together(ask)
    with asking({"drafter": SelfDrafter(script)}) as ask:
        found["drafts change nothing"] = _in_turn(ask)
    errors = [text for [text] in alone if text.startswith("An error: ")]
    problem = next(iter(errors), "every reply is as without the fields" if alone == plain else "")
    acts = Result("it changes the reply", "fail" if problem else "pass", problem)
    return Report((acts, *(_compared(name, replies, alone) for name, replies in found.items())))


def _in_turn(ask: Ask) -> list[list[str]]:
    return list(map(ask, PROMPTS))


def _together(ask: Ask) -> list[list[str]]:
    with ThreadPoolExecutor(len(PROMPTS)) as pool:
        return list(pool.map(ask, PROMPTS))


def _compared(name: str, found: list[list[str]], expected: list[list[str]]) -> Result:
    for [text], [wanted] in zip(found, expected, strict=True):
        if text != wanted:
            return Result(name, "fail", f"{text!r}, and alone {wanted!r}")
    return Result(name, "pass", "")
