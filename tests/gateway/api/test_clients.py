"""The examples of docs/clients.md, with the real frameworks."""

import os
import subprocess
import sys

import pytest

from gateway.testing.scripted import ScriptedBackend, ScriptedRunner, saying
from tests.support.agents import HERMES, Speaker
from tests.support.pages import examples
from tests.support.server import running

*PLAIN, SHARED, AGENTS, LANGCHAIN = examples("docs/clients.md", "python")
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
REPORT = '{"city": "Paris", "degrees": 18}'


class Forecaster(Speaker):
    """It calls the tool until it has read the tool's result."""

    def _logits(self, tokens):
        has_result = b"18 degrees and sunny in Paris" in bytes(id for id in tokens if id < 256)
        self.say(REPORT if has_result else CALL)
        return super()._logits(tokens)


@pytest.mark.parametrize("code", PLAIN, ids=["anthropic", "ollama"])
def test_another_dialects_client_gets_an_answer(serve, capsys, code):
    client = serve(ScriptedRunner(saying("Far away.")), model={"aliases": ["smol"]})
    exec(code.replace("http://127.0.0.1:8000", client.url), {})
    assert capsys.readouterr().out == "Far away.\n"


@pytest.mark.parametrize(("code", "more"), [(AGENTS, 0), (LANGCHAIN, 1)], ids=["sdk", "langchain"])
def test_an_agent_calls_its_tool_and_gives_a_typed_answer(toy, code, more):
    models = {
        "smol": {"source": "it", "backend": "scripted", "chat_template": HERMES},
        "minilm": {"source": str(toy()), "options": {"pooling": "mean"}},
    }
    # The developer's own settings must not send traces anywhere.
    env = {name: it for name, it in os.environ.items() if not name.startswith("LANG")}
    with running({"models": models}, {"scripted": ScriptedBackend(it=Forecaster())}) as client:
        program = (SHARED + code).replace("http://127.0.0.1:8000", client.url)
        ran = subprocess.run(
            [sys.executable, "-c", program], capture_output=True, text=True, env=env
        )
        assert not ran.returncode, ran.stderr
        [vector] = client.sdk.embeddings.create(model="minilm", input="a").data
    assert ran.stdout.split() == [
        "city='Paris'",
        "degrees=18",
        *[str(len(vector.embedding))] * more,
    ]
