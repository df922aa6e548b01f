"""Prints the extras that `gateway serve` needs for these arguments, with commas between them."""

import sys
from contextlib import redirect_stdout, suppress

from gateway.cli import parse_arguments
from gateway.core import Core
from gateway.errors import StartupError
from gateway.settings.sources import Sources

EXTRAS = {"llama_cpp": "llama-cpp", "torch": "torch", "mlx": "mlx"}

with redirect_stdout(sys.stderr):
    flags = parse_arguments(["serve", *sys.argv[1:]])
    settings = Sources(vars(flags)).settings()
    gateway = Core(settings)
    # More models may come, and most will be GGUF files.
    backends = {"llama_cpp"} if gateway.expansion.may_grow else set()
    for model in gateway.models:
        with suppress(StartupError):  # It must not keep the others from their engines.
            backends.add(model.plan.candidates.choose(installed=False)[0].name)
extras = [extra for backend, extra in EXTRAS.items() if backend in backends]
print(",".join([*extras, *(["ray"] if settings.server.ray else [])]))
