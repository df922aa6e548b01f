"""Each member of the vendors' request types has a known fate, and each of a reply's is sent.

A new SDK fails here with what is new in it.
"""

import collections.abc
from typing import Any, Literal, Required, get_args, get_origin

import pytest
from anthropic import types as anthropic
from anthropic.types.beta import message_create_params
from openai import types as openai
from openai.types.chat import ChatCompletion, completion_create_params
from openai.types.responses import Response, response_create_params
from pydantic import BaseModel
from typing_extensions import get_type_hints, is_typeddict

from tests.support.agents import THINKER
from tests.support.responses import EVERYTHING, TOOL
from tests.support.server import CHAT, user

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
WORDS = "Zebra"
# Read: its words reach the model. Taken: it is applied, or is a label. Omitted: a header names it.
# An image, a reference and a change of tools are refused here only since their samples are made up.
FATES = {
    CHAT: {
        "read": "field: functions tools; part: text",
        "taken": """field: frequency_penalty function_call logit_bias logprobs max_completion_tokens
            max_tokens metadata modalities n parallel_tool_calls prediction presence_penalty
            prompt_cache_key prompt_cache_options prompt_cache_retention reasoning_effort
            response_format safety_identifier seed service_tier stop store temperature tool_choice
            top_p user""",
        "refused": """field: audio moderation stream_options top_logprobs verbosity
            web_search_options; part: file image_url input_audio""",
    },
    RESPONSES: {
        "read": """field: instructions tools; part: input_text; item: additional_tools
            apply_patch_call computer_call current_time_reminder custom_tool_call
            custom_tool_call_output function_call local_shell_call local_shell_call_output
            reasoning shell_call shell_call_output tool_search_output""",
        "taken": """field: max_output_tokens max_tool_calls metadata parallel_tool_calls
            prompt_cache_key prompt_cache_options prompt_cache_retention reasoning safety_identifier
            service_tier store stream_options temperature text tool_choice top_logprobs top_p user;
            item: apply_patch_call_output configuration_update tool_search_call""",
        "omitted": """field: access_programs background_options context_management image include
            storage_routing truncation; item: clock_call clock_call_output code_interpreter_call
            computer_call_output file_search_call image_generation_call mcp_approval_request
            mcp_approval_response mcp_call mcp_list_tools program program_output reasoning_deadline
            web_search_call""",
        "refused": """field: background conversation moderation previous_response_id prompt;
            part: input_audio input_file input_image input_video_reference;
            item: compaction compaction_trigger function_call_output item_reference
            video_metadata_call video_metadata_call_output video_read_call
            video_read_call_output""",
    },
    MESSAGES: {
        "read": "field: system tools; part: search_result text thinking tool_use",
        "taken": """field: cache_control context_management max_tokens metadata output_config
            service_tier stop_sequences thinking tool_choice; part: compaction tool_result""",
        "omitted": """field: betas billing_policy container diagnostics fallback_credit_token
            fallbacks inference_geo mcp_servers resumption server_timeout_minutes speed
            user_profile_id workspace_id; part: advisor_tool_result bash_code_execution_tool_result
            code_execution_tool_result fallback mcp_tool_listing mcp_tool_result mcp_tool_use
            redacted_thinking server_tool_use text_editor_code_execution_tool_result
            tool_search_tool_result web_fetch_tool_result web_search_tool_result""",
        "refused": """field: compaction thread;
            part: container_upload document image tool_addition tool_removal""",
    },
}
# The vendor too sends these only where they apply.
SOMETIMES = {
    *("audio", "function_call", "text_tokens", "image_tokens", "cache_write_tokens"),
    *("async_", "caller", "encrypted_content", "namespace", "phase", "cache_write_tokens_details"),
    *("context", "experimental", "generate_summary", "mode"),
    *("allowed_callers", "defer_loading", "output_schema"),
}
REQUESTS = {
    CHAT: (completion_create_params.CompletionCreateParamsBase, {"messages": user("Go")}),
    RESPONSES: (response_create_params.ResponseCreateParamsBase, {"input": "Go", "store": False}),
    MESSAGES: (message_create_params.MessageCreateParamsBase, {"messages": user("Go")}),
}


def arms(kind):
    """The typed dicts that a value may be, or have as items."""
    if is_typeddict(kind):
        return [kind]
    return [] if get_origin(kind) is Literal else [it for arm in get_args(kind) for it in arms(arm)]


def sample(kind):
    """A small value, with only the keys that are required."""
    origin, arguments = get_origin(kind), get_args(kind)
    if is_typeddict(kind):
        hints = get_type_hints(kind, include_extras=True)
        wanted = [key for key, it in hints.items() if get_origin(it) is Required or key == "type"]
        return {key: sample(get_type_hints(kind)[key]) for key in wanted}
    if origin is Literal:
        return arguments[0]
    if origin is dict or kind in (object, Any):
        return {}
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return [sample(arguments[0])]
    if arguments:
        return sample(arguments[0])
    return {str: WORDS, bool: True, int: 1, float: 0.5}[kind]


def members(path):
    """Each field, item and part by its name, with what puts it into a request."""
    hints = get_type_hints(REQUESTS[path][0])
    key = "input" if path == RESPONSES else "messages"
    for name in hints.keys() - {key, "model"}:
        yield f"field {name}", {name: sample(hints[name])}
    for kind in arms(hints[key]):
        item = sample(kind)
        if path == RESPONSES and item["type"] != "message":
            yield f"item {item['type']}", {key: [*user("Go"), item]}
        elif item["role"] == "user":
            for part in map(sample, arms(get_type_hints(kind)["content"])):
                role = "assistant" if part["type"] in ("thinking", "tool_use") else "user"
                turn = {"role": role, "content": [part]}
                yield f"part {part['type']}", {key: [*user("Go"), turn, *user("On")]}


def fate(client, path, body):
    limit = {"max_output_tokens" if path == RESPONSES else "max_tokens": 1}
    client.say("Hi")
    response = client.http.post(path, json={"model": "fake", **REQUESTS[path][1], **limit, **body})
    if response.status_code != 200:
        assert response.status_code in (400, 404), response.text
        return "refused"
    if response.headers.get("x-gateway-omitted"):
        return "omitted"
    return "read" if WORDS in (client.runner.prompt or "") else "taken"


@pytest.mark.parametrize("path", REQUESTS)
def test_each_member_of_a_request_has_its_row(agent, path):
    client = agent("{{ messages | map(attribute='reasoning_content') | join }}" + THINKER)
    found = {name: fate(client, path, body) for name, body in members(path)}
    expected = {
        f"{kind.strip()} {name}": own
        for own, rows in FATES[path].items()
        for kind, names in (row.split(":") for row in rows.split(";"))
        for name in names.split()
    }
    assert found == expected


def missing(value, path=""):
    """The fields of the SDK's type that a reply left out."""
    if isinstance(value, list):
        return {name for each in value for name in missing(each, path)}
    if not isinstance(value, BaseModel):
        return set()
    absent = type(value).model_fields.keys() - value.model_fields_set - SOMETIMES
    own = {f"{path}{name}" for name in absent}
    return own.union(*(missing(it, f"{path}{name}.") for name, it in value))


def test_a_reply_has_the_vendors_fields(agent):
    client = agent(THINKER)
    client.say(EVERYTHING)
    function = {key: TOOL[key] for key in ("name", "parameters")}
    asked = {"model": "fake", "messages": user("Go"), "max_tokens": 300, "temperature": 0}
    own_tool = {"name": TOOL["name"], "input_schema": TOOL["parameters"]}
    cases = [
        (CHAT, asked | {"tools": [{"type": "function", "function": function}]}, ChatCompletion),
        ("/v1/completions", {"prompt": "Go", "max_tokens": 1}, openai.Completion),
        (RESPONSES, {"input": "Go", "tools": [TOOL], "temperature": 0}, Response),
        (MESSAGES, asked | {"tools": [own_tool]}, anthropic.Message),
    ]
    for path, body, kind in cases:
        assert missing(kind.model_validate(client.http.post(path, json=body).json())) == set(), path
