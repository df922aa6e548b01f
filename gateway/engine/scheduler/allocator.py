"""Gives each request's sequences their slots in the KV cache."""

from dataclasses import replace

from gateway.decoding.token_list import common_prefix
from gateway.engine.kv_cache.prefix_cache import PrefixCache
from gateway.engine.kv_cache.slots import Reuse
from gateway.engine.prompt.encoded import EncodedPrompt
from gateway.engine.request.request import Request
from gateway.engine.request.sequence import Sequence


class Allocator:
    """Most sequences carry on in the slot that their branch, or its parent, had in the last step.

    The others are unallocated: a new prompt, a branch that sat out, or all after a preemption.
    Of those with one prompt, the first prefills their common prefix, and the rest fork from it.
    """

    def __init__(self, cache: PrefixCache) -> None:
        self.cache = cache

    def hand_over(self, request: Request, previous: list[Sequence]) -> None:
        """Passes the slots of a request's last step to the sequences that inherit them."""
        if len(previous) == len(request.sequences) == 1:
            [before], [now] = previous, request.sequences
            if (slot := now.slot) and slot is before.slot and now.reusable == slot.length:
                return  # As in nearly every step of a stream.
        inherited = {sequence.slot for sequence in request.sequences}
        for sequence in previous:
            if sequence.slot and sequence.slot not in inherited:
                self._give_up(
                    sequence, keep=bool(sequence.branch and sequence.branch.finish_reason)
                )
        for sequence in request.sequences:
            if sequence.slot in inherited:
                inherited.remove(sequence.slot)
            elif sequence.slot:
                sequence.slot = self.cache.fork(sequence.slot)
        for sequence in request.sequences:
            slot, length = sequence.slot, sequence.reusable
            is_wrong = slot and length < slot.length  # As after a rejected draft.
            if slot and is_wrong and not self.cache.rollback.take_back(self.cache, slot, length):
                self._give_up(sequence, keep=bool(slot.checkpoints))
        self._find_unallocated(request)

    def allocate(self, request: Request) -> None:
        """Gives those that need one the best start that the cache has now."""
        scope = request.scope
        logprobs = request.prefill.logprobs if request.state == "prefilling" else None
        if logprobs:
            prefill = request.sequences[0]
            self.cache.recall(logprobs, scope)
            if len(logprobs.tokens) - 1 > prefill.next_row:
                prefill.next_row = prefill.common_prefix = len(logprobs.tokens) - 1
                request.unallocated += [] if [prefill] in request.unallocated else [[prefill]]
        for first, *others in list(request.unallocated):
            prefix = first.tokens.array[: first.common_prefix]
            asked, prompt = request.generation, first.prompt
            written_as = asked.request_id if asked.cache_on_disk else None
            reuse = Reuse(prompt.stable_length, prompt.forks, written_as, asked.is_flex)
            first.slot = self.cache.acquire(prefix, scope, reuse, first.slot)
            if first.slot.length >= first.common_prefix:
                for sequence in others:
                    sequence.slot = self.cache.fork(first.slot)
                request.unallocated.remove([first, *others])
        if logprobs and prefill.slot:
            prefill.slot.logprobs = logprobs

    def suspend(self, request: Request) -> None:
        """Gives up every slot, all of whose tokens the request will want again."""
        for slot in (each.slot for each in request.sequences if each.slot):
            if request.state == "decoding":
                slot.reuse = replace(slot.reuse, stable_length=slot.length)
        self.free(request, keep=True)

    def free(self, request: Request, *, keep: bool) -> None:
        """Gives up every slot, for the prefix cache to `keep` or not. The step can be resumed."""
        for sequence in request.sequences:
            self._give_up(sequence, keep=keep)
        self._find_unallocated(request)

    def _give_up(self, sequence: Sequence, *, keep: bool) -> None:
        if not (slot := sequence.slot):
            return
        if keep and sequence.branch:  # A rejected draft could hide the whole reply.
            start, output = len(sequence.prompt.keys), sequence.branch.output.astype("int64")
            right = min(start + common_prefix(slot.tokens[start:], output), slot.length)
            self.cache.rollback.take_back(self.cache, slot, right, is_last=True)
        (self.cache.retire if keep else self.cache.release)(slot)
        sequence.slot = None

    def _find_unallocated(self, request: Request) -> None:
        groups: dict[EncodedPrompt, list[Sequence]] = {}
        for sequence in request.sequences:
            if not sequence.slot and not sequence.done:
                groups.setdefault(sequence.prompt, []).append(sequence)
        request.unallocated = list(groups.values())
        for group in request.unallocated:
            first = group[0].tokens.array
            shared = min(common_prefix(first, each.tokens.array[: each.next_row]) for each in group)
            for sequence in group:
                sequence.common_prefix = shared
