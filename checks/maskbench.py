"""Real schemas, by hand: python -m checks.maskbench FILE...

A file has one of MaskBench's objects, or one on each line. Each has a `schema` and its `tests`.
"""

import json
import sys
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.plugins.structured_output.test_schemas import accepts


def cases_in(path):
    text = Path(path).read_text()
    return map(json.loads, text.splitlines()) if path.endswith(".jsonl") else [json.loads(text)]


def main():
    counts = Counter({"invalid instances accepted": 0})
    for case in (case for path in sys.argv[1:] for case in cases_in(path)):
        test = None
        with suppress(ValueError):
            test = accepts(case["schema"])
        counts["schemas accepted" if test else "schemas refused"] += 1
        for each in case.get("tests", ()) if test else ():
            verdict = "accepted" if test(each["data"]) else "refused"
            counts[f"{'valid' if each['valid'] else 'invalid'} instances {verdict}"] += 1
    for name, count in sorted(counts.items()):
        print(f"{count:6} {name}")
    return bool(counts["invalid instances accepted"])


if __name__ == "__main__":
    raise SystemExit(main())
