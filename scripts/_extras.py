"""Prints the extras that `gateway serve` needs for these arguments, with commas between them."""

import sys
from contextlib import redirect_stdout

from gateway.cli import parse_arguments
from gateway.core import Core
from gateway.settings.sources import Sources

EXTRAS = {"llama_cpp": "llama-cpp", "torch": "torch", "mlx": "mlx"}

with redirect_stdout(sys.stderr):
    flags = parse_arguments(["serve", *sys.argv[1:]])
    settings = Sources(vars(flags)).settings()
    plans = [model.plan for model in Core(settings).models]
    backends = {plan.candidates.choose(installed=False)[0].name for plan in plans}
extras = [extra for backend, extra in EXTRAS.items() if backend in backends]
print(",".join([*extras, *(["ray"] if settings.server.ray else [])]))
