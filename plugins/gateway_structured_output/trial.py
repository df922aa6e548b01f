"""The program behind `trials`: reads a constraint from each line, and answers if it survives it."""

import json
import resource
import sys
import threading
from contextlib import suppress

from llguidance import LLMatcher, LLTokenizer, grammar_from

# Less than the server's threads have, so that what fits here fits there.
STACK_BYTES = 2**20 * 3 // 2
MEMORY_BYTES = 2**31


def serve() -> None:
    tables = LLTokenizer("byte")
    for line in sys.stdin:
        try:
            grammar = grammar_from(*json.loads(line))
        except ValueError as error:
            print(json.dumps({"error": str(error)[:500]}), flush=True)
            continue
        matcher = LLMatcher(tables, grammar, log_level=0)
        if matcher.is_error():
            # It may have stopped at a token that only the model has.
            LLMatcher.validate_grammar(grammar)
        matcher.compute_bitmask()
        print(json.dumps({"grammar": grammar}), flush=True)


if __name__ == "__main__":
    for limit, size in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_AS, MEMORY_BYTES)):
        with suppress(ValueError, OSError):
            resource.setrlimit(limit, (size, size))
    threading.stack_size(STACK_BYTES)
    threading.Thread(target=serve).start()
