"""What each real client is taken through. A session raises `AssertionError` where it goes wrong."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import PIL.Image

from checks.clients.model import Actor, calls

QUIET = {
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "OPENCODE_DISABLE_AUTOUPDATE": "1",
    "OPENCODE_DISABLE_MODELS_FETCH": "1",
    "OPENCODE_DISABLE_DEFAULT_PLUGINS": "1",
    "OPENCODE_DISABLE_LSP_DOWNLOAD": "1",
    "OPENCODE_DISABLE_SHARE": "1",
}
CODEX_QUIET = ["analytics.enabled=false", "check_for_update_on_startup=false"]
# It prints 8,400 digits. Each is a token here, where clients reckon with four to a token.
FLOOD = "seq -s '' {0}1000 {0}2399"


@dataclass
class Stage:
    url: str
    actor: Actor
    folder: Path
    proxy: str
    """It refuses all, so that whatever else a client would send goes nowhere."""
    statuses: list
    """The error, if any, of each generating request."""

    def __post_init__(self):
        (self.folder / "home").mkdir()
        (self.folder / "work").mkdir()
        picture = PIL.Image.new("RGB", (64, 64), "red")
        for name in ("a.png", "a.pdf"):
            picture.save(self.folder / "work" / name)

    def run(self, *command, check=True, **variables):
        env = {"PATH": os.environ["PATH"], "HOME": str(self.folder / "home"), **QUIET, **variables}
        env |= {"NO_PROXY": "127.0.0.1", "HTTP_PROXY": self.proxy, "HTTPS_PROXY": self.proxy}
        options = {"cwd": self.folder / "work", "stdin": subprocess.DEVNULL, "timeout": 240}
        result = subprocess.run(command, env=env, capture_output=True, text=True, **options)
        assert not (check and result.returncode), (result.stdout + result.stderr)[-3000:]
        return result.stdout

    def agent(self, name, *arguments, told=(), **options):
        connect = ["-m", "gateway", "connect", name, "--url", self.url, *told, "--run"]
        return self.run(sys.executable, *connect, *arguments, **options)

    def agents_session(self, ask, shell, reads, fill, flood, first_thought=1):
        """`ask(text, goes_on=)` runs the agent. `shell` and `reads` make calls of its tools.

        `fill` long results leave it room, as it reckons, and `flood` more overflow the context.
        """
        actor = self.actor
        echoes = [shell(f"echo result-$((100+{n}))") for n in range(10 - len(reads))]
        actor.replies += [*map(calls, [*reads, *echoes]), "ROUND one is over."]
        assert "one is over" in ask("Begin ROUND one.", goes_on=False)
        last = actor.prompts[-1]
        assert len(actor.prompts) == 11
        assert re.findall(r"Thought (\d+)\.", last) == list(map(str, range(first_thought, 11)))
        assert {f"result-{100 + n}" for n in range(len(echoes))} <= {
            *re.findall(r"result-\d+", last)
        }

        actor.replies += ["ROUND two is over."]
        assert "two is over" in ask("Begin ROUND two.", goes_on=True)
        assert "one is over" in actor.prompts[-1]

        floods = [shell(FLOOD.format(n)) for n in range(10, 10 + fill + flood)]
        actor.replies += [calls(*floods[:fill]), calls(*floods[fill:]), "ROUND three is over."]
        # opencode goes on after an overflow, and still exits with 1.
        assert "three is over" in ask("Begin ROUND three.", goes_on=True, check=False)
        assert actor.summaries
        assert set(self.statuses) == {None, "context_length_exceeded"}, self.statuses


def claude(stage):
    def ask(text, *, goes_on, **options):
        flags = ["-p", text, "--allowedTools", "Bash,Read", *["--continue"] * goes_on]
        # Told the true context, it compacts in time, and never meets an overflow.
        told = ["--context", "200000"] * ("three" in text)
        return stage.agent("claude", *flags, told=told, ENABLE_TOOL_SEARCH="true", **options)

    reads = [("Read", {"file_path": str(stage.folder / "work" / it)}) for it in ("a.png", "a.pdf")]
    late = [("ToolSearch", {"query": "select:CronList", "max_results": 1}), ("CronList", {})]
    stage.agents_session(ask, lambda command: ("Bash", {"command": command}), reads + late, 2, 5)
    prompts = stage.actor.prompts
    assert "The tool CronList can now be called: {" in prompts[10]
    assert len({it.partition("<|im_end|>")[0] for it in prompts[:11]}) == 1


def codex(stage):
    def ask(text, *, goes_on, **options):
        # The model's commands are fixed, and its sandbox does not work in every container.
        flags = [
            it
            for each in (*CODEX_QUIET, 'sandbox_mode="danger-full-access"')
            for it in ("-c", each)
        ]
        flags += ["exec", "--skip-git-repo-check", *["resume", "--last"] * goes_on]
        return stage.agent("codex", *flags, text, **options)

    reads = [("view_image", {"path": "a.png"}), ("exec_command", {"cmd": "cat a.pdf"})]
    stage.agents_session(ask, lambda command: ("exec_command", {"cmd": command}), reads, 5, 5)


def opencode(stage):
    def ask(text, *, goes_on, **options):
        return stage.agent("opencode", "run", *["--continue"] * goes_on, text, **options)

    reads = [("read", {"filePath": str(stage.folder / "work" / it)}) for it in ("a.png", "a.pdf")]
    # It sends each file as a turn of the user's, at which the template drops earlier thinking.
    stage.agents_session(ask, lambda it: ("bash", {"command": it}), reads, 3, 5, first_thought=3)


def ollama(stage):
    def say(*arguments):
        return stage.run("ollama", *arguments, OLLAMA_HOST=stage.url)

    assert "actor" in say("list")
    assert re.search(r"context length +65536", say("show", "actor"))
    assert "Hello there." in say("run", "actor", "Hi")
    assert re.search(r"actor .* 65536 +Forever", say("ps"))
    say("stop", "actor")
    assert "actor" not in say("ps")
    assert set(stage.statuses) == {None}, stage.statuses


SESSIONS = {each.__name__: each for each in (claude, codex, opencode, ollama)}
