"""Splits a ragged batch into groups, each of which is one call of attention in every layer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from gateway_torch.block_table import Indexes

# A shorter run of blocks is quicker to copy than to multiply on its own.
SHORTEST_RUN = 128


@dataclass(frozen=True)
class Span:
    """One feed: its sequence's blocks, of which the last `count` are for the new tokens."""

    blocks: Indexes
    count: int


@dataclass(frozen=True, eq=False)
class Visibility:
    """What a kind of layer may see, as the model itself defines it."""

    rule: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]
    """From the batch, the head, a query's position and a key's, to whether it sees the key."""
    window: int | None


@dataclass(frozen=True)
class Group:
    sequences: int
    queries: int
    """In each sequence."""
    runs: list[slice]
    """Blocks to read in place. Only a group of one sequence has any."""
    gathered: Tensor
    """The other blocks, padded to the same number for each sequence."""
    mask: Tensor | None
    """(sequences, 1, queries, keys), with the keys of `runs` first. None if all are seen."""

    @cached_property
    def cells_and_mask(self) -> tuple[Tensor, Tensor | None]:
        """As `gateway_kernels` takes them."""
        parts = [*(torch.arange(run.start, run.stop) for run in self.runs), self.gathered]
        cells = torch.cat(parts).int().view(self.sequences, -1)
        if self.mask is None:
            return cells, None
        shape = self.sequences, 1, self.queries, cells.shape[1]
        return cells, torch.zeros(shape, dtype=torch.half).masked_fill_(~self.mask, -torch.inf)


def plan_groups(
    spans: Sequence[Span], visibility: Visibility, long: int, device: torch.device
) -> Iterator[Group]:
    """Neighbours that are alike share a group. From `long` blocks on, a sequence has its own."""
    members: list[tuple[Span, Indexes]] = []
    for span in spans:
        length = len(span.blocks)
        oldest = length - span.count - (visibility.window or length) + 1
        positions = np.arange(max(oldest, 0), length)
        if members and not _alike(*members[0], span, positions, long):
            yield _group(members, visibility, long, device)
            members = []
        members.append((span, positions))
    yield _group(members, visibility, long, device)


def _alike(first: Span, shortest: Indexes, span: Span, positions: Indexes, long: int) -> bool:
    padding_is_cheap = len(positions) <= 2 * len(shortest) + SHORTEST_RUN
    return span.count == first.count and len(positions) < long and padding_is_cheap


def _group(
    members: list[tuple[Span, Indexes]], visibility: Visibility, long: int, device: torch.device
) -> Group:
    (span, positions), count = members[0], members[0][0].count
    runs: list[slice] = []
    if len(members) == 1:
        runs, positions = _find_runs(span, positions, long)
        members = [(span, positions)]

    # Padding repeats a sequence's own newest block, since another's might hold a NaN.
    keys = np.full((len(members), max(len(positions) for _, positions in members)), -1)
    for row, (_, positions) in zip(keys, members, strict=True):
        row[: len(positions)] = positions
    in_place = sum(run.stop - run.start for run in runs)
    blocks = [span.blocks[row[in_place:]] for row, (span, _) in zip(keys, members, strict=True)]
    queries = np.array([len(span.blocks) for span, _ in members])[:, None] + np.arange(-count, 0)

    key_positions = torch.as_tensor(keys[:, None, None, :], device=device)
    query_positions = torch.as_tensor(queries[:, None, :, None], device=device)
    zero = key_positions.new_zeros(())
    mask = visibility.rule(zero, zero, query_positions, key_positions) & (key_positions >= 0)
    gathered = torch.as_tensor(np.concatenate(blocks), device=device)
    return Group(len(members), count, runs, gathered, None if mask.all() else mask)


def _find_runs(span: Span, positions: Indexes, long: int) -> tuple[list[slice], Indexes]:
    """The runs that are worth reading in place, and the positions with theirs first."""
    blocks = span.blocks[positions]
    edges = np.concatenate(([0], np.flatnonzero(np.diff(blocks) != 1) + 1, [len(blocks)]))
    lengths = np.diff(edges)
    # Many queries need the fused kernel, which takes one piece, and they dwarf the cost of a copy.
    in_pieces = span.count == 1 and len(blocks) >= long
    worthwhile = lengths >= (max(SHORTEST_RUN, long // 4) if in_pieces else len(blocks))
    starts = blocks[edges[:-1][worthwhile]].tolist()
    runs = [slice(a, a + n) for a, n in zip(starts, lengths[worthwhile].tolist(), strict=True)]
    in_run = np.repeat(worthwhile, lengths)
    return runs, np.concatenate((positions[in_run], positions[~in_run]))
