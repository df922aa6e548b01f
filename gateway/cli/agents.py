"""What each coding agent must be told, to use a gateway."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from shlex import quote

KEY_VARIABLE = "GATEWAY_KEY"
ANTHROPICS_KEY = "ANTHROPIC_API_KEY"
"""Claude Code would send the user's own key for Anthropic along."""
CLAUDE_TIMEOUTS = ("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS")
TIMEOUT_MS = 3_600_000
LONGEST_REPLY = 32_000


@dataclass(frozen=True)
class Target:
    url: str
    """Without `/v1`."""
    model: str
    context: int
    sees_images: bool

    @property
    def longest_reply(self) -> int:
        """Agents keep this much of the context free."""
        return min(self.context // 4, LONGEST_REPLY)


@dataclass(frozen=True)
class Setup:
    text: str
    """For the user to keep."""
    smallest_context: int
    """Below this, its own instructions leave little room for work."""
    variables: dict[str, str] = field(default_factory=dict)
    arguments: list[str] = field(default_factory=list)
    key_variable: str = KEY_VARIABLE


def claude(target: Target) -> Setup:
    # It asks for other models by Anthropic's names, for titles and subagents.
    others = (f"ANTHROPIC_DEFAULT_{name}_MODEL" for name in ("OPUS", "SONNET", "HAIKU"))
    variables = {
        "ANTHROPIC_BASE_URL": target.url,
        **dict.fromkeys(("ANTHROPIC_MODEL", *others), target.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.longest_reply),
        # Its own limits would end a long prefill on a CPU.
        **dict.fromkeys(CLAUDE_TIMEOUTS, str(TIMEOUT_MS)),
    }
    lines = [f"unset {ANTHROPICS_KEY}"]
    lines += [f"export {name}={quote(value)}" for name, value in variables.items()]
    lines.append(f'export ANTHROPIC_AUTH_TOKEN="${{{KEY_VARIABLE}:-unused}}"')
    return Setup("\n".join(lines), 65_536, variables, key_variable="ANTHROPIC_AUTH_TOKEN")


def codex(target: Target) -> Setup:
    provider = {"name": "Gateway", "base_url": f"{target.url}/v1", "env_key": KEY_VARIABLE}
    settings = {
        "model": target.model,
        "model_provider": "gateway",
        "model_context_window": target.context,
        **{f"model_providers.gateway.{key}": value for key, value in provider.items()},
    }
    lines = [f"{key} = {json.dumps(value, ensure_ascii=False)}" for key, value in settings.items()]
    heading = (
        f"# At the top of ~/.codex/config.toml. Set {KEY_VARIABLE} to your key, or to any text."
    )
    arguments = [argument for line in lines for argument in ("-c", line)]
    return Setup("\n".join([heading, *lines]), 32_768, arguments=arguments)


def opencode(target: Target) -> Setup:
    model = {
        "limit": {"context": target.context, "output": target.longest_reply},
        "modalities": {"input": ["text", *["image"] * target.sees_images], "output": ["text"]},
    }
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"},
        "models": {target.model: model},
    }
    settings = {"model": f"gateway/{target.model}", "provider": {"gateway": provider}}
    text = (
        f"// In opencode.jsonc. Set {KEY_VARIABLE} to your key.\n{json.dumps(settings, indent=2)}"
    )
    return Setup(text, 32_768, {"OPENCODE_CONFIG_CONTENT": json.dumps(settings)})


AGENTS: dict[str, Callable[[Target], Setup]] = {it.__name__: it for it in (claude, codex, opencode)}
