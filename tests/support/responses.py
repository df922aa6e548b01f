"""Requests to /v1/responses, whose replies and events are checked against the SDK's types."""

from openai.types import responses

from tests.support import replies
from tests.support.agents import LAMP

PATH = "/v1/responses"
TOOL = {"type": "function", **LAMP["function"]}
CALL = '<tool_call>\n{"name": "set_lamp", "arguments": {"state": "on"}}\n</tool_call>'
EVERYTHING = f"<think>Hm.</think>Sure.\n{CALL}\n{CALL}"
SEARCH = {"type": "web_search"}


def whole(client, **body):
    response = client.http.post(PATH, json={"input": "Go", "temperature": 0, **body})
    assert response.status_code == 200, response.text
    return replies.parse(response.text, responses.Response)


def events(client, **body):
    response = client.http.post(
        PATH, json={"input": "Go", "temperature": 0, "stream": True, **body}
    )
    found = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = (line.partition(": ")[2] for line in frame.split("\n"))
        words = name.removeprefix("response.").replace("output_text", "text").replace(".", "_")
        kind = getattr(responses, f"Response{words.title().replace('_', '')}Event")
        found.append(replies.parse(data, kind))
        assert (found[-1]["type"], found[-1]["sequence_number"]) == (name, len(found) - 1)
    return found
