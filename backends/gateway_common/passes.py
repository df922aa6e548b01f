"""For a runner that cannot take every mix of feeds in one pass of its model."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from itertools import islice

from gateway import Feed, Logits

MOST_PADDING = 256  # In tokens, beyond doubling a sequence.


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


def decoding_together(feeds: Sequence[Feed]) -> list[list[Feed]]:
    """For a runner that pads: groups of feeds of one token, whose sequences are about as long."""
    groups: list[list[Feed]] = []
    decoding = (it for it in feeds if it.position and len(it.tokens) == 1)
    for feed in sorted(decoding, key=lambda it: (it.position, it.sequence)):
        if not groups or feed.position > 2 * groups[-1][0].position + MOST_PADDING:
            groups.append([])
        groups[-1].append(feed)
    return [group for group in groups if len(group) > 1]
