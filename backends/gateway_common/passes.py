"""For a runner that cannot take every mix of feeds in one pass of its model."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import islice

from gateway import Feed, Logits


def in_passes(
    feeds: Sequence[Feed],
    kind_of: Callable[[Feed], Hashable],
    run: Callable[[Sequence[Feed]], list[Logits]],
) -> list[Logits]:
    """Runs the feeds of each kind together, and returns the rows in the order of `feeds`."""
    passes = defaultdict[Hashable, list[Feed]](list)
    for feed in feeds:
        passes[kind_of(feed)].append(feed)
    if len(passes) == 1:
        return run(feeds)
    rows = {kind: iter(run(own)) for kind, own in passes.items()}
    return [row for feed in feeds for row in islice(rows[kind_of(feed)], feed.logits)]
