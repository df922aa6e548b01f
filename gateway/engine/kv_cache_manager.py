"""Gives each request's sequences their slots in the KV cache."""

from dataclasses import replace

from gateway.backend import Runner
from gateway.decoding.token_list import common_prefix
from gateway.engine.prefix_cache import PrefixCache
from gateway.engine.prompt import EncodedPrompt
from gateway.engine.request import Request
from gateway.engine.sequence import Sequence
from gateway.engine.slots import Reuse, Slot
from gateway.engine.swapping import Swapper


class KVCacheManager:
    """Most sequences carry on in the slot that their branch, or its parent, had in the last step.

    The others are unplaced: a new prompt, a branch that sat out, or all of them after a preemption.
    Of those with one prompt, the first prefills their common prefix, and the rest fork from it.
    """

    def __init__(self, runner: Runner, *, reuse: bool, swapper: Swapper | None) -> None:
        self.cache = PrefixCache(runner, reuse=reuse, swapper=swapper)

    def hand_over(self, request: Request, previous: list[Sequence]) -> None:
        """Passes the slots of a request's last step to the sequences that inherit them."""
        if len(previous) == len(request.sequences) == 1:
            [before], [now] = previous, request.sequences
            if (slot := now.slot) and slot is before.slot and now.reusable == slot.length:
                return  # As in nearly every step of a stream.
        inherited = {sequence.slot for sequence in request.sequences}
        for sequence in previous:
            if sequence.slot and sequence.slot not in inherited:
                self._give_up(sequence, keep=sequence.branch.finish_reason is not None)
        for sequence in request.sequences:
            if sequence.slot in inherited:
                inherited.remove(sequence.slot)
            elif sequence.slot:
                sequence.slot = self.cache.fork(sequence.slot)
        for sequence in request.sequences:
            if sequence.slot and sequence.reusable < sequence.slot.length:
                self._roll_back(sequence, sequence.slot)
        self._find_unplaced(request)

    def place(self, request: Request) -> None:
        """Gives the unplaced the best start that the cache has now, others' progress included."""
        scope = request.generation.cache_scope
        logprobs = None if request.is_decoding else request.prompt_logprobs
        if logprobs:
            prefill = request.sequences[0]
            self.cache.recall(logprobs, scope)
            if len(logprobs.tokens) - 1 > prefill.next_row:
                prefill.next_row = prefill.common_prefix = len(logprobs.tokens) - 1
                request.unplaced += [] if [prefill] in request.unplaced else [[prefill]]
        for first, *others in list(request.unplaced):
            prefix = first.tokens.array[: first.common_prefix]
            written_as = request.generation.request_id if request.generation.cache_on_disk else None
            reuse = Reuse(first.prompt.lasting, first.prompt.forks, written_as)
            first.slot = self.cache.acquire(prefix, scope, reuse, first.slot)
            if first.slot.length >= first.common_prefix:
                for sequence in others:
                    sequence.slot = self.cache.fork(first.slot)
                request.unplaced.remove([first, *others])
        if logprobs and prefill.slot:
            prefill.slot.logprobs = logprobs

    def swap_in(self, request: Request, pending: int) -> bool:
        """Restores the snapshots that were found for it. Says whether it must wait for the disk.

        All running requests together have `pending` tokens to feed.
        """
        swaps, is_waiting = self.cache.swaps, False
        for slot in [it.slot for it in request.sequences if it.slot and it.slot in swaps]:
            is_waiting |= self.cache.swap_in(slot, pending)
            if slot.restored_from and not request.is_decoding:
                request.cache_tier = slot.restored_from
        if request.unplaced:
            self.place(request)
        return is_waiting

    def suspend(self, request: Request) -> None:
        """Gives up every slot, all of whose tokens the request will want again."""
        for slot in (each.slot for each in request.sequences if each.slot):
            if request.is_decoding:
                slot.reuse = replace(slot.reuse, lasting=slot.length)
        self.free(request, keep=True)

    def free(self, request: Request, *, keep: bool) -> None:
        """Gives up every slot, for the prefix cache to `keep` or not. The step can be resumed."""
        for sequence in request.sequences:
            self._give_up(sequence, keep=keep)
        self._find_unplaced(request)

    def _give_up(self, sequence: Sequence, *, keep: bool) -> None:
        if not (slot := sequence.slot):
            return
        if keep and (slot.undo or slot.undoable):  # A rejected draft would hide the whole reply.
            start, output = len(sequence.prompt.keys), sequence.branch.output.astype("int64")
            right = start + common_prefix(slot.tokens[start:], output)
            self.cache.take_back(slot, min(right, slot.length))
        (self.cache.retire if keep else self.cache.release)(slot)
        sequence.slot = None

    def _roll_back(self, sequence: Sequence, slot: Slot) -> None:
        """Drops what a slot holds beyond its new branch, such as a rejected draft."""
        if not self.cache.take_back(slot, sequence.reusable):
            self._give_up(sequence, keep=bool(slot.checkpoints))  # Placing it will find those.

    def _find_unplaced(self, request: Request) -> None:
        groups: dict[EncodedPrompt, list[Sequence]] = {}
        for sequence in request.sequences:
            if not sequence.slot and not sequence.done:
                groups.setdefault(sequence.prompt, []).append(sequence)
        request.unplaced = list(groups.values())
        for group in request.unplaced:
            first = group[0].tokens.array
            shared = min(common_prefix(first, each.tokens.array[: each.next_row]) for each in group)
            for sequence in group:
                sequence.common_prefix = shared
