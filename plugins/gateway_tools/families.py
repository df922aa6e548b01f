"""The formats that models were trained on, and the one for a model that knows none."""

from typing import Any

from gateway_tools.formats import Format

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
NAMED = '{"name": "{name}", "arguments": {arguments}}'
FUNCTION = "<function={name}>\n{arguments}</function>\n"
HEADER_TYPES = ("json", "JSON", " json", "code")
MINIMAX = "]<]minimax[>["


def _tagged(tag: str, call: str, before: str = "", after: str = "", **rest: Any) -> Format:
    """All the calls stand within one pair of tags."""
    opening, closing = f"<{tag}>{before}", f"{after}</{tag}>"
    return Format(trigger=f"<{tag}>", openings=[opening], call=call, closing=closing, **rest)


def _pair(prefix: str = "", suffix: str = "", between: str = "\n", after: str = "\n") -> str:
    key, value = f"{prefix}arg_key{suffix}", f"{prefix}arg_value{suffix}"
    return f"<{key}>{{key}}</{key}>{between}<{value}>{{value}}</{value}>{after}"


# Small models close a list, where they would write one tagged call after another for ever.
FALLBACK = _tagged("tool_call", NAMED, "[", "]", separator=", ")

# A template has the first of these that it is seen to write, and it also shows the separator.
KNOWN = [
    Format(  # Hermes, Qwen 2.5 and 3, Granite 4, SmolLM3
        trigger="<tool_call>",
        call=f"<tool_call>\n{NAMED}{{#option}}</tool_call>",
        # As SmolLM3 writes after thinking.
        variants=[f"<tool_call>{NAMED}{{#option}}</tool_call>"],
        options=["\n", ""],
        separator="\n",
        hint="within <tool_call></tool_call>",
    ),
    *(
        Format(  # Qwen3-Coder, Qwen 3.5, Nemotron 3; Seed-OSS
            trigger=f"<{tag}>",
            call=f"<{tag}>\n{FUNCTION}</{tag}>",
            variants=[f"{FUNCTION}</{tag}>"],  # After some text, they may leave out the first tag.
            parameter=f"<parameter={{key}}>{gap}{{value}}{gap}</parameter>\n",
        )
        for tag, gap in (("tool_call", "\n"), ("seed:tool_call", ""))
    ),
    *(
        Format(  # GLM 4.6, GLM 4.7, Ling
            trigger="<tool_call>",
            call=f"<tool_call>{{name}}{gap}{{arguments}}{end}</tool_call>",
            parameter=_pair(between=gap, after=after),
        )
        for gap, after, end in (("\n", "\n", ""), ("", "", ""), ("\n", "", "\n"))
    ),
    *(
        Format(  # Mistral 7B, Nemo
            trigger="[TOOL_CALLS]",
            openings=[f"[TOOL_CALLS]{gap}["],
            call='{"name": "{name}", "arguments": {arguments}, "id": "{id}"}',
            closing="]",
        )
        for gap in ("", " ")
    ),
    *(
        Format(  # Mistral Small 3.2, Devstral, Ministral 3
            trigger="[TOOL_CALLS]", call=f"[TOOL_CALLS]{{name}}{id}[ARGS]{{arguments}}"
        )
        for id in ("[CALL_ID]{id}", "")
    ),
    Format(  # gpt-oss. Its template names the tool first, and the model mostly names the channel.
        call=" to=functions.{name}<|channel|>commentary{#option}<|message|>{arguments}",
        variants=[
            f"<|channel|>{channel} to=functions.{{name}}{{#option}}<|message|>{{arguments}}"
            for channel in ("commentary", "analysis")
        ],
        options=[
            *(" json", " code", ""),
            *(f"{gap}<|constrain|>{it}" for gap in ("", " ") for it in HEADER_TYPES),
        ],
    ),
    Format(  # Gemma 4
        trigger="<|tool_call>",
        call="<|tool_call>call:{name}{arguments}<tool_call|>",
        notation="gemma",
    ),
    *(
        Format(  # DeepSeek V3.1; R1 and V3
            trigger="<｜tool▁calls▁begin｜>",
            openings=["<｜tool▁calls▁begin｜>"],
            call=f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>",
            separator="\n",
            closing="<｜tool▁calls▁end｜>",
            hint=hint,
        )
        for call, hint in (
            ("{name}<｜tool▁sep｜>{arguments}", None),
            ("function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```", "<｜tool▁calls▁begin｜>"),
        )
    ),
    *(
        Format(  # DeepSeek V3.2, V4
            trigger=f"<｜DSML｜{tag}>",
            openings=[f"<｜DSML｜{tag}>\n"],
            call='<｜DSML｜invoke name="{name}">\n{arguments}{#option}</｜DSML｜invoke>',
            options=["", "\n"],
            parameter='<｜DSML｜parameter name="{key}" string="{#type}">'
            "{value}</｜DSML｜parameter>\n",
            types={each: str(each == "string").lower() for each in TYPES},
            closing=f"\n</｜DSML｜{tag}>",
        )
        for tag in ("function_calls", "tool_calls")
    ),
    Format(  # Kimi K2
        trigger="<|tool_calls_section_begin|>",
        openings=["<|tool_calls_section_begin|>"],
        call="<|tool_call_begin|>functions.{name}:{#index}<|tool_call_argument_begin|>{arguments}"
        "<|tool_call_end|>",
        closing="<|tool_calls_section_end|>",
    ),
    Format(  # Kimi K3
        trigger="<|open|>tools<|sep|>",
        openings=["<|open|>tools<|sep|>"],
        call='<|open|>call tool="{name}" index="{#index}"<|sep|>{arguments}<|close|>call<|sep|>',
        parameter='<|open|>argument key="{key}" type="{#type}"<|sep|>'
        "{value}<|close|>argument<|sep|>",
        types={each: each for each in TYPES} | {"integer": "number"},
        closing="<|close|>tools<|sep|><|close|>message<|sep|>",
    ),
    _tagged("tool_calls", NAMED, "\n", "\n"),  # MiniMax M1
    _tagged(  # MiniMax M2
        "minimax:tool_call",
        '<invoke name="{name}">\n{arguments}</invoke>',
        *"\n\n",
        parameter='<parameter name="{key}">{value}</parameter>\n',
    ),
    Format(  # MiniMax M3
        trigger=f"{MINIMAX}<tool_call>",
        openings=[f"{MINIMAX}<tool_call>\n"],
        call=f'{MINIMAX}<invoke name="{{name}}">{{arguments}}{MINIMAX}</invoke>\n',
        parameter=f"{MINIMAX}<{{key}}>{{value}}{MINIMAX}</{{key}}>",
        notation="xml",
        closing=f"{MINIMAX}</tool_call>",
    ),
    Format(  # Command R7B, Command A
        trigger="<|START_ACTION|>",
        openings=["<|START_ACTION|>[\n    "],
        call='{"tool_call_id": "{#index}", "tool_name": "{name}", "parameters": {arguments}}',
        closing="\n]<|END_ACTION|>",
    ),
    Format(  # Command R+
        trigger="Action:\n```json",
        openings=["Action:\n```json\n[\n"],
        call='    {\n        "tool_name": "{name}",\n        "parameters": {arguments}\n    }',
        closing="\n]```",
    ),
    _tagged("TOOLCALL", NAMED, "[", "]"),  # Nemotron Nano 2
    Format(  # Apriel
        trigger="<tool_calls>",
        openings=["<tool_calls>["],
        call=NAMED,
        variants=['{"name": "{name}", "arguments": {arguments}, "id": "{#label}"}'],
        closing="]</tool_calls>",
    ),
    Format(  # Apertus
        trigger="<|tools_prefix|>",
        openings=["<|tools_prefix|>["],
        call='{"{name}": {arguments}}',
        closing="]<|tools_suffix|>",
    ),
    Format(  # Granite 3.3
        trigger="<|tool_call|>",
        openings=["<|tool_call|>["],
        call=NAMED,
        separator=", ",
        closing="]",
        hint="<|tool_call|>",
    ),
    Format(  # LFM 2
        trigger="<|tool_call_start|>",
        openings=["<|tool_call_start|>["],
        call="{name}{arguments}",
        notation="python",
        separator=", ",
        closing="]<|tool_call_end|>",
        hint="List of tools: ",
    ),
    Format(  # MiniCPM 5
        trigger='<function name="',
        call='<function name="{name}">{arguments}</function>',
        parameter='<param name="{key}">{value}</param>',
        wrapping=("<![CDATA[", "]]>"),
    ),
    _tagged(  # Tencent's Hy3
        "tool_calls:opensource",
        "<tool_call:opensource>{name}<tool_sep:opensource>\n{arguments}</tool_call:opensource>",
        *"\n\n",
        parameter=_pair(suffix=":opensource"),
    ),
    _tagged(  # K2 Horizon
        "ifm|tool_calls",
        "<ifm|tool_call>{name}\n{arguments}</ifm|tool_call>",
        *"\n\n",
        parameter=_pair(prefix="ifm|"),
    ),
    Format(  # Solar
        trigger="<|tool_calls|>",
        openings=["<|tool_calls|>"],
        call="<|tool_call:begin|>{#label}<|tool_call:name|>{name}<|tool_call:args|>{arguments}"
        "<|tool_call:end|>",
    ),
    Format(  # Muse
        call=' to={name}<|message|><atem:function_calls>\n<atem:invoke name="{name}">\n{arguments}'
        "</atem:invoke>\n</atem:function_calls>",
        parameter='<atem:parameter name="{key}">{value}</atem:parameter>\n',
        needs_name=True,
    ),
    Format(  # Inkling
        call='{name}<|content_invoke_tool_json|>{"name":"{name}","args":{arguments}}<|end_message|>',
        needs_name=True,
    ),
    *(
        Format(trigger=start, call=start + NAMED)  # GigaChat 3.1, 3
        for start in ("<|function_call|>", "<|message_sep|>\n\nfunction call<|role_sep|>\n")
    ),
    Format(trigger="<function=", call="<function={name}>{arguments}</function>"),  # Functionary 3.1
    Format(  # Llama 3
        openings=[
            tag + brace
            for tag in ("", "<|python_tag|>")
            for brace in ("{", '{"type": "function", ')
        ],
        call='"name": "{name}", "parameters": {arguments}}',
    ),
]
