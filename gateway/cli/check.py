"""`gateway check`"""

from argparse import ArgumentParser, Namespace
from collections import Counter

from gateway.cli.flags import MODEL_FLAGS, Commands, configured


def add_parser(commands: Commands) -> ArgumentParser:
    parser = commands.add_parser(
        "check",
        parents=[MODEL_FLAGS],
        help="run the conformance suite on a model's backend",
        epilog="The last checks fill the KV cache and the context, which takes minutes on a CPU.",
    )
    parser.add_argument(
        "--tolerance",
        type=float,
        metavar="LOGPROB",
        help="how far two logprobs may differ (default: what the backend declares)",
    )
    return parser


def run(flags: Namespace) -> int:
    from gateway.testing.conformance import run_checks  # No other command needs the suite.

    outcomes: Counter[str] = Counter()
    with configured(flags) as gateway:
        for model in gateway.models:
            for result in run_checks(model.plan, flags.tolerance):
                print(result, flush=True)
                outcomes[result.outcome] += 1
    print(f"{outcomes['pass']} passed, {outcomes['fail']} failed, {outcomes['skip']} skipped")
    return 1 if outcomes["fail"] else 0
