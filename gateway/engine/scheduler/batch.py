"""Fills one forward pass from the running requests, within the runner's token budget."""

from collections.abc import Iterable
from dataclasses import dataclass

from gateway.backend import Capacity, Feed
from gateway.engine.kv_cache.slots import Slot
from gateway.engine.request.request import Request
from gateway.engine.request.sequence import Sequence

# A decoding request gets one token from each pass, so large passes would make its stream stutter.
LONG_PREFILL_SHARE = 1 / 4


@dataclass(slots=True)
class Chunk:
    """One sequence's part in a batch."""

    request: Request
    sequence: Sequence
    slot: Slot
    feed: Feed


def plan_batch(
    requests: Iterable[Request], capacity: Capacity, *, is_decoding: bool
) -> list[Chunk]:
    """Serves the requests in their order. While any `is_decoding`, long prefills get a share."""
    tokens, rows = capacity.batch_tokens, capacity.batch_logits
    long_budget = max(int(tokens * LONG_PREFILL_SHARE), 1) if is_decoding else tokens
    batch = []
    for request in requests:
        for sequence in request.sequences:
            is_long = request.state == "prefilling" and sequence.length > capacity.batch_tokens
            if not sequence.slot or sequence.done:
                continue
            tile = sequence.prompt.tile_at(sequence.slot.length) if sequence.prompt.tiles else None
            is_long = is_long and not (tile and tile.tile.is_bidirectional)
            budget = min(tokens, long_budget) if is_long else tokens
            if feed := _feed(request, sequence, sequence.slot, budget, rows):
                long_budget -= len(feed.tokens) if is_long else 0
                tokens -= len(feed.tokens)
                rows -= feed.logits
                batch.append(Chunk(request, sequence, sequence.slot, feed))
    return batch


def _feed(request: Request, sequence: Sequence, slot: Slot, tokens: int, rows: int) -> Feed | None:
    """As much of a sequence as fits in `tokens` tokens and `rows` rows of logits."""
    start, prompt = slot.length, sequence.prompt
    is_awaited = request.unallocated and any(
        it[0] is sequence and it[1:] for it in request.unallocated
    )
    goal = sequence.common_prefix if is_awaited else sequence.length
    end = min(goal, start + tokens, sequence.next_row + rows)
    embeddings = None
    if start < len(prompt.keys):
        stops = (at for at in slot.planned if at > start and not prompt.cuts_a_tile(at))
        end = min(end, prompt.boundary_after(start) or end, next(stops, end))
        embeddings = prompt.embeddings_between(start, end)
    if end <= start:
        return None
    logits, adapter = max(end - sequence.next_row, 0), request.scope.adapter
    if prompt.tiles and (own := prompt.tile_at(start)):
        if own.rows is None or (own.tile.is_bidirectional and end < min(own.end, goal)):
            return None
        embeddings, offset = own.rows[start - own.start : end - own.start], start - own.start
        blanks = [0] * len(embeddings)
        return Feed(
            slot.id,
            start,
            blanks,
            logits,
            embeddings,
            tile=own.tile,
            tile_offset=offset,
            adapter=adapter,
        )
    ids = sequence.tokens.array[start:end].tolist() if embeddings is None else [0] * (end - start)
    return Feed(slot.id, start, ids, logits, embeddings, adapter=adapter)
