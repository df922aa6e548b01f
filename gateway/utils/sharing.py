"""Lets the prompts of one request share what is built from its large fields."""

import weakref
from collections.abc import Callable
from functools import wraps
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")


def shared(build: Callable[[*Arguments], T]) -> Callable[[*Arguments], T]:
    """Caches a result by the identity of its arguments, for as long as anyone holds it."""
    results = weakref.WeakValueDictionary[tuple[int, ...], T]()

    @wraps(build)
    def get(*arguments: *Arguments) -> T:
        key = tuple(map(id, arguments))
        if (result := results.get(key)) is None:
            result = results[key] = build(*arguments)
            # This keeps the arguments alive, so that no others can get their ids.
            weakref.finalize(result, len, arguments)
        return result

    return get
