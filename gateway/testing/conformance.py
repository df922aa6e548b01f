"""Runs every check on a model, and reports."""

import asyncio
import logging
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import AsyncExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from gateway.backend import Generator, Runner
from gateway.engine.engine import Engine
from gateway.models.plan import ModelPlan
from gateway.settings.schema import ModelSettings
from gateway.testing import capacity_checks, generator_checks, runner_checks
from gateway.testing.driver import Driver
from gateway.testing.generator_checks import Client, cancelling_frees_everything
from gateway.testing.judging import BreachError, Judge, NotApplicableError
from gateway.testing.serving import make_gateway

logger = logging.getLogger("gateway")

SECONDS_FOR_A_CHECK = 600
# Even exact backends sum in another order here and there.
LEAST_TOLERANCE = 1e-5
# Reading all of a model's own context can take hours, so that waits until it is asked for.
LONGEST_BY_DEFAULT = 16384


@dataclass(frozen=True)
class Result:
    name: str
    outcome: Literal["pass", "fail", "skip"]
    detail: str

    def __str__(self) -> str:
        return f"{self.outcome.replace('fail', 'FAIL'):6}{self.name:52}{self.detail}".rstrip()


@dataclass(frozen=True, repr=False)
class Report:
    """True if no check failed, so a test can `assert` it. It prints as a table."""

    results: tuple[Result, ...]

    def __bool__(self) -> bool:
        return all(result.outcome != "fail" for result in self.results)

    def __repr__(self) -> str:
        # Failures first, since pytest shows only the start.
        return "\n".join(map(str, sorted(self.results, key=lambda each: each.outcome != "fail")))


def check(
    source: str,
    *,
    plugins: Mapping[str, object] | None = None,
    tolerance: float | None = None,
    **settings: Any,
) -> Report:
    """Loads a model, and holds its backend to the whole contract.

    `settings` are a model's keys in the YAML file, such as `backend` and `options`. `plugins` are
    used beside the installed ones. `tolerance` replaces the backend's own.
    """
    gateway = make_gateway({"models": {source: {"source": source, **settings}}}, plugins)
    return Report(tuple(run_checks(gateway.models[0].plan, tolerance)))


def run_checks(plan: ModelPlan, tolerance: float | None) -> Iterator[Result]:
    with plan.open() as (_, loaded), _event_loop(loaded) as loop:
        tolerance = max(loaded.tolerance if tolerance is None else tolerance, LEAST_TOLERANCE)
        logger.info("Logprobs count as equal within %g", tolerance)
        if isinstance(loaded, Runner):
            for each in runner_checks.checks_for(loaded):
                yield _judged(each, partial(_on_driver, each, loaded, plan.settings), tolerance)
        for whole in generator_checks.checks_for(loaded):
            run = partial(_on_generator, whole, loaded, plan.settings, loop)
            yield _judged(whole, run, tolerance)
        if isinstance(loaded, Runner):
            for each in capacity_checks.CHECKS:
                yield _judged(each, partial(_on_driver, each, loaded, plan.settings), tolerance)


@contextmanager
def _event_loop(loaded: Runner | Generator) -> Iterator[asyncio.Runner]:
    """One for all the checks, as in a server."""
    with asyncio.Runner() as loop:
        stack = AsyncExitStack()
        if isinstance(loaded, Generator):
            loop.run(stack.enter_async_context(loaded.serving()))
        try:
            yield loop
        finally:
            loop.run(stack.aclose())


def _judged(named: Callable[..., object], run: Callable[[Judge], None], tolerance: float) -> Result:
    name, judge = str(named.__doc__), Judge(tolerance)
    try:
        run(judge)
    except NotApplicableError as reason:
        return Result(name, "skip", str(reason))
    except BreachError as breach:
        return Result(name, "fail", str(breach))
    except Exception as error:
        logger.error("The check '%s' raised", name, exc_info=error)
        return Result(name, "fail", repr(error))
    return Result(name, "pass", "" if judge.largest is None else f"within {judge.largest:.1g}")


def _on_driver(
    run: Callable[[Driver], None], runner: Runner, settings: ModelSettings, judge: Judge
) -> None:
    driver = Driver(runner, judge, settings.context_length or LONGEST_BY_DEFAULT)
    driver.clear()
    run(driver)
    driver.verify()


def _on_generator(
    run: Callable[[Client], Coroutine[None, None, None]],
    loaded: Runner | Generator,
    settings: ModelSettings,
    loop: asyncio.Runner,
    judge: Judge,
) -> None:
    def call(generator: Generator) -> None:
        loop.run(asyncio.wait_for(run(Client(generator, judge)), SECONDS_FOR_A_CHECK))

    if not isinstance(loaded, Runner):
        return call(loaded)
    Driver(loaded, judge).clear()
    with closing(Engine(loaded, settings)) as engine:
        call(engine)
    if run is cancelling_frees_everything:
        _on_driver(capacity_checks.fill, loaded, settings, judge)
    return None
