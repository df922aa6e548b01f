"""schemathesis sends every route what its description allows, and what it does not."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from gateway.testing import ScriptedRunner

EXAMPLES = os.environ.get("FUZZ_EXAMPLES", "10")


@pytest.mark.slow
def test_no_route_answers_with_a_5xx(serve, tmp_path):
    model = {"aliases": ["*"], "defaults": {"max_tokens": 4}}
    client = serve(ScriptedRunner(context_length=256), model=model, limits={"n": 4})
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{client.url}/openapi.json"]
    command += ["--checks", "not_a_server_error", "--phases", "examples,fuzzing", "--seed", "1"]
    command += ["--max-examples", EXAMPLES, "--suppress-health-check", "all", "--no-color"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    paths = client.http.get("/openapi.json").json()["paths"].values()
    assert int(re.search(r"Tested: (\d+)", result.stdout)[1]) == sum(map(len, paths))
