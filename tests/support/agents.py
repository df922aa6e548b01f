"""Templates with tools and thinking, a vocabulary for them, and a model that does as it is told."""

import re
from dataclasses import replace

import numpy as np
from openai.lib.streaming.chat import ChatCompletionStreamState

from gateway.testing.scripted import END, PIECES, TOKENIZER, ScriptedRunner
from tests.support.schemas import record


def tool(name, parameters=None, **more):
    given = {"parameters": parameters} if parameters else {}
    return {"type": "function", "function": {"name": name, **more, **given}}


LAMP = tool("set_lamp", record(state={"enum": ["on", "off"]}))
NOTE = tool("note", record(text={"type": "string"}, tags={"type": "array"}))


def template(call, opening="", separator="", closing="", *, before="", generation=""):
    """`call` is Jinja, with `c` as the call and `f` as its function."""
    return (
        before + "{% if tools %}Tools: {{ tools | tojson }}<end>{% endif %}"
        "{% for m in messages %}{{ m.role }}: {{ m.content }}"
        f"{{% for c in m.tool_calls or [] %}}{{% set f = c.function %}}"
        f"{{{{ {opening!r} if loop.first else {separator!r} }}}}{call}"
        f"{{{{ {closing!r} if loop.last }}}}{{% endfor %}}<end>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}assistant:{generation}{{% endif %}}"
    )


BODY = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
HERMES_CALL = "<tool_call>\n" + BODY + "}\n</tool_call>"
HERMES = template(HERMES_CALL, separator="\n")
THINKER = template(
    HERMES_CALL,
    separator="\n",
    generation="{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}",
)
OPENER = template(HERMES_CALL, separator="\n", generation="{{ '<think>\n' }}")


def vocabulary(*, control=(), added=(), words=()):
    """The scripted one, with more tokens."""
    pieces = [
        *PIECES,
        *(
            each if isinstance(each, bytes) else each.encode()
            for each in (*control, *added, *words)
        ),
    ]
    ids = iter(range(len(PIECES), len(pieces)))
    controls = TOKENIZER.control_tokens | {next(ids) for _ in control}
    whole = TOKENIZER.added_tokens | {next(ids) for _ in added}

    def encode(text, /, *, control):
        markers = {pieces[id].decode(): id for id in whole | (controls if control else set())}
        parts = re.split(f"({'|'.join(map(re.escape, markers))})", text)
        return [id for it in parts for id in ([markers[it]] if it in markers else it.encode())]

    return replace(
        TOKENIZER, encode=encode, pieces=pieces, control_tokens=controls, added_tokens=whole
    )


class Speaker(ScriptedRunner):
    """It wants its `lines`, and where a mask forbids that, the first of `otherwise` that may come.

    It finds its place by the bytes since the prompt, which ends at its last "assistant:".
    """

    def __init__(self, tokenizer=TOKENIZER, **capacity):
        roomy = {"batch_tokens": 4096, "batch_logits": 64, **capacity}
        super().__init__(self._logits, tokenizer=tokenizer, **roomy)
        self.say("")

    def say(self, *parts, after="", otherwise=b'"}]>\n'):
        """Parts are texts or ids. `after` is what the prompt has beyond "assistant:"."""
        encode = self.tokenizer.encode
        self.lines = [
            id for it in parts for id in ([it] if isinstance(it, int) else encode(it, control=True))
        ]
        self._opening, self._otherwise = b"assistant:" + after.encode(), [END, *otherwise]
        self.prompt = None

    def _logits(self, tokens):
        pieces = self.tokenizer.pieces
        before, _, said = b"".join(map(pieces.__getitem__, tokens)).rpartition(self._opening)
        self.prompt = before.decode(errors="replace")
        logits = np.zeros(len(pieces), np.float32)
        logits[self._otherwise] = np.linspace(60, 30, len(self._otherwise))
        rest = b"".join(pieces[id] for id in self.lines)
        if rest.startswith(said) and (rest := rest[len(said) :]):
            logits[rest[0]] = 80
            ends = np.cumsum([0, *(len(pieces[id]) for id in self.lines)]).tolist()
            if len(said) in ends:
                logits[self.lines[ends.index(len(said))]] = 100
        return logits


def streamed(client, **body):
    """The completion that the SDK's helper rebuilds from a stream."""
    state = ChatCompletionStreamState()
    known = {"messages": body.pop("messages")}
    options = {"stream": True, "stream_options": {"include_usage": True}}
    for chunk in client.sdk.chat.completions.create(
        model=client.model or "default", **known, **options, extra_body=body
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot.model_dump()


def gist(choice):
    """Reasoning, content, calls and the finish reason."""
    message = choice["message"]
    calls = [
        (each["function"]["name"], each["function"]["arguments"])
        for each in message.get("tool_calls") or ()
    ]
    thought = message.get("reasoning_content") or ""
    return thought, message["content"] or "", calls, choice["finish_reason"]


def both_ways(client, **body):
    """The gist of a reply, which must be the same streamed."""
    body = {
        "messages": [{"role": "user", "content": "Go"}],
        "temperature": 0,
        "max_tokens": 400,
        **body,
    }
    whole = gist(client.choice(**body))
    [choice] = streamed(client, **body)["choices"]
    assert gist(choice) == whole
    return whole
