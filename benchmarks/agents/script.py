"""An agent's session, whose history is fixed so that every server is asked the same.

It is model-written. The tools are described in the instructions, so that both servers build the
same prompt, and each call is held to their schemas by `response_format`.
"""

import json

from benchmarks.draft_prompts import FILE
from tests.support.long_conversations import RESTART
from tests.support.schemas import record

TEXT = {"type": "string", "maxLength": 60}
TOOLS = {
    "read_file": ("Returns the whole text of one file in the project.", record(path=TEXT)),
    "list_directory": ("Lists the files and folders in one folder.", record(path=TEXT)),
    "search_text": ("Finds the lines that contain a text.", record(pattern=TEXT, path=TEXT)),
    "run_tests": ("Runs the tests in one file, and returns their output.", record(path=TEXT)),
    "show_history": ("Shows the latest commits that changed one file.", record(path=TEXT)),
    "report_progress": ("Tells the user what has been done so far.", record(summary=TEXT)),
}
CALL = {"anyOf": [record(name={"const": name}, arguments=it) for name, (_, it) in TOOLS.items()]}
INSTRUCTIONS = """You are one of three coding agents that work together on a small Python project, \
which reads a shop's orders from CSV files and prints reports on them.

Work in small steps, and take one step in each reply. Read a file before you change it, and never \
guess at what it contains. Keep the style of the code that is already there: its names, its \
docstrings and its layout. Change only what the task asks for. Do not add a dependency, or \
delete a test. After a change, run the tests that cover it, and read their output before you go \
on. If a test fails, find the cause before you try again. If the task is unclear, say so \
instead of choosing for the user. The other agents may be reading the same files, so report each \
change that you make.

To use a tool, reply with one JSON object that has its name and its arguments, and with nothing \
else. The result comes in the next message. When you are asked to rewrite a file, reply with only \
the whole file, in one block of code. Paths are relative to the root of the project.

These are the tools:
""" + "\n".join(
    json.dumps({"name": name, "description": about, "parameters": schema})
    for name, (about, schema) in TOOLS.items()
)
LISTING = "README.md\norders.csv\nreport.py\ntest_report.py"
PASSED = "test_report.py ....\n4 passed in 0.02s\nReport your progress."


def call(name, **arguments):
    return json.dumps({"name": name, "arguments": arguments})


def renaming(old, new):
    """Each step is what the agent is told, and what the history then says that it replied."""
    asked = f"```python\n{FILE}```\n\nRename `{old}` to `{new}`. Reply with only the whole file."
    return [
        (
            f"Rename `{old}` to `{new}` in report.py. Read it first.",
            call("read_file", path="report.py"),
        ),
        (asked, f"```python\n{FILE.replace(old, new)}```"),
        ("The file is saved. Run test_report.py.", call("run_tests", path="test_report.py")),
        (PASSED, call("report_progress", summary=f"Renamed {old} to {new}.")),
    ]


REVIEWING = [
    ("Review the project. List its files first.", call("list_directory", path=".")),
    (f"{LISTING}\nFind where `price` is used.", call("search_text", pattern="price", path=".")),
    (
        'report.py:15: float(order["price"])\nRun test_report.py.',
        call("run_tests", path="test_report.py"),
    ),
    (PASSED, call("report_progress", summary="The tests pass.")),
]
AGENTS = renaming("totals", "sums"), REVIEWING, renaming("read_orders", "load_orders")


def session():
    """Each request's body in turn, with a `RESTART` before the agents' third steps."""
    histories = [[{"role": "system", "content": INSTRUCTIONS}] for _ in AGENTS]
    for number, steps in enumerate(zip(*AGENTS, strict=True)):
        yield from [RESTART] * (number == 2)
        for history, (told, replied) in zip(histories, steps, strict=True):
            history.append({"role": "user", "content": told})
            body = {"messages": list(history), "temperature": 0, "max_tokens": 400}
            format = {"type": "json_schema", "json_schema": {"name": "call", "schema": CALL}}
            yield body | ({"response_format": format} if replied.startswith("{") else {})
            history.append({"role": "assistant", "content": replied})
