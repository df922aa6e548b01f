"""For authors of plugins and backends: a model that needs no weights, and the conformance suite.

These names are public. Every module beneath is private.
"""

from gateway.testing.conformance import Report, Result, check
from gateway.testing.processor_checks import check_processor
from gateway.testing.scripted import ScriptedRunner, babble, saying
from gateway.testing.serving import serve

__all__ = [
    "Report",
    "Result",
    "ScriptedRunner",
    "babble",
    "check",
    "check_processor",
    "saying",
    "serve",
]
