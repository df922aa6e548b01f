"""Batches, as OpenAI's SDK runs them."""

import json

from tests.support.server import wait_until

COMPLETIONS = "/v1/completions"


def jsonl(bodies, url=COMPLETIONS):
    lines = (
        {"custom_id": str(at), "method": "POST", "url": url, "body": it}
        for at, it in enumerate(bodies)
    )
    return "".join(f"{json.dumps(line)}\n" for line in lines).encode()


def submit(sdk, data, url=COMPLETIONS):
    file = sdk.files.create(file=("lines.jsonl", data), purpose="batch")
    return sdk.batches.create(input_file_id=file.id, endpoint=url, completion_window="24h")


def ended(sdk, batch):
    return sdk.batches.retrieve(batch.id).status in ("completed", "cancelled", "failed")


def waited(sdk, batch, seconds=60):
    wait_until(lambda: ended(sdk, batch), seconds)
    return sdk.batches.retrieve(batch.id)


def results(sdk, batch):
    """By `custom_id`, of which none may come twice."""
    ids = filter(None, (batch.output_file_id, batch.error_file_id))
    lines = [json.loads(line) for id in ids for line in sdk.files.content(id).content.splitlines()]
    found = {line["custom_id"]: line for line in lines}
    assert len(found) == len(lines)
    return found
