"""Decides how many tokens to draft and to check in a pass, for the most tokens a second."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate, product
from weakref import WeakKeyDictionary

from gateway.decoding.branch import CoreBranch
from gateway.decoding.drafts import BatchDrafter, CoreDraft
from gateway.engine.kv_cache.rollback import Rollback
from gateway.engine.request.drafts import RequestDrafts
from gateway.engine.request.request import Request
from gateway.engine.request.sequence import Sequence
from gateway.engine.speculation.costs import PassCosts
from gateway.errors import GatewayError

LONGEST_DRAFT = 31
ROUNDS_AHEAD = 4  # Pass cost rises in steps, so also try the next larger sizes.
FREE = 0.02  # A drafter that costs less than this share of a pass is always asked.
SURE = 0.95
SMOOTHING = 0.1
LEAST_GAIN = 0.05  # Below this, a token is not worth checking even where it seems to be free.
# Planning that finds no draft may take this share of the time. Steps are skipped to keep to that.
IDLE_SHARE, LONGEST_REST = 0.005, 16


@dataclass(slots=True, eq=False)
class Candidate:
    request: Request
    sequence: Sequence
    branch: CoreBranch
    speculation: RequestDrafts
    draft: CoreDraft
    acceptance: float
    """The gain, in tokens, if one more were sure to be accepted."""
    gains: list[float] = field(default_factory=list)
    """For each token that the draft adds to the pass, the chance that it is accepted."""
    rated: int = 0
    """How many of the draft's tokens have been looked at."""

    @property
    def may_grow(self) -> bool:
        return (
            bool(self.draft.room) and self.acceptance * self.speculation.chance(SURE) >= LEAST_GAIN
        )

    def prospects(self, count: int, claimed: float) -> Iterator[float]:
        """The gains that further tokens may bring."""
        chance = self.speculation.chance(claimed)
        return (
            self.acceptance * chance**ahead for ahead in range(1, min(count, self.draft.room) + 1)
        )


class DraftPlanner:
    """A token is worth checking if its gain exceeds what its time would usually bring."""

    def __init__(self, costs: PassCosts, clock: Callable[[], float], rollback: Rollback) -> None:
        self._rollback = rollback
        self._rest = 0
        self._costs = costs
        self._clock = clock
        self._round_costs = WeakKeyDictionary[BatchDrafter, float]()
        # Recent steps' expected tokens and their time, each against a step without drafts.
        self._tokens = self._time = 1.0

    def is_resting(self) -> bool:
        """Ask once in each step."""
        self._rest -= 1
        return self._rest >= 0

    def add_drafts(self, requests: list[Request], size: int, room: int) -> None:
        """`size` tokens are to be fed for these decoding requests, and up to `room` more may be."""
        began, candidates = self._clock(), list(_candidates(requests))
        # A pass without drafts is what the others are judged against, so it is measured first.
        if room <= 0 or not candidates or not self._costs.knows(size):
            return
        count = sum([len(request.sequences) // request.driver.copies for request in requests])
        most = min(room, LONGEST_DRAFT * sum([each.request.driver.copies for each in candidates]))
        curve = self._costs.curve[size : size + most + 1]
        rate = max(self._tokens / self._time, 1) * count / curve[0]
        pass_costs = [rate * (cost - curve[0]) for cost in curve]
        spent, growing = 0.0, candidates
        while growing := self._worth_a_round(candidates, growing, pass_costs, rate):
            cost, growing = self._draft_a_round(growing)
            spent += cost
        free = self._rollback.free_drafts(size, is_alone=len(candidates) == count == 1)
        for each in candidates:
            if len(each.gains) > free:
                _charge_for_refeeding(each, pass_costs[-1] / (len(pass_costs) - 1), free)
        ranked = sorted(
            ((gain, it) for it in candidates for gain in it.gains), key=lambda it: -it[0]
        )
        _, best = _best([gain for gain, _ in ranked], pass_costs)
        lengths = defaultdict[Candidate, int](int)
        for _, candidate in ranked[:best]:
            lengths[candidate] += 1
        for each in candidates:
            sequence, length = each.sequence, lengths[each] // each.request.driver.copies
            start = len(each.branch.ids) + sequence.ahead
            each.speculation.note_fed(each.branch, start, length)
            if length:
                sequence.feed_ahead(each.draft.tokens[:length], is_draft=True)
        if not best and self._costs.unit:
            allowed = IDLE_SHARE * curve[0] * self._costs.unit
            own = self._clock() - began
            self._rest = min(int(own / allowed), LONGEST_REST)
        gained = sum([gain for gain, _ in ranked[:best]])
        self._tokens += (1 + gained / count - self._tokens) * SMOOTHING
        self._time += ((curve[best] + spent) / curve[0] - self._time) * SMOOTHING

    def _worth_a_round(
        self, every: list[Candidate], growing: list[Candidate], pass_costs: list[float], rate: float
    ) -> list[Candidate]:
        if not (growing := [each for each in growing if each.may_grow]):
            return []
        drafters = {drafter for each in growing if (drafter := each.speculation.drafter)}
        cost = sum([self._round_costs.get(each, 0.0) for each in drafters])
        gains = [gain for each in every for gain in each.gains]
        now, _ = _best(sorted(gains, reverse=True), pass_costs)
        usual = sum([each.speculation.usual_chance for each in growing]) / len(growing)
        # Further tokens may all be of the usual kind. Or, some of the time, they are sure ones:
        # that is known once they are drafted, and the others need not be checked.
        estimates = [(usual, 1.0), (SURE, min(usual / SURE, 1))] if cost >= FREE else [(SURE, 1.0)]
        for rounds, (claimed, share) in product(range(1, ROUNDS_AHEAD + 1), estimates):
            expected = [gain for each in growing for gain in each.prospects(rounds, claimed)]
            ranked = sorted(gains + expected, reverse=True)
            value, count = _best(ranked, pass_costs)
            drafting = rate * cost * sum([share**each for each in range(rounds)])
            if count and (value - now) * share**rounds > drafting:
                least = ranked[count - 1]
                return [each for each in growing if next(each.prospects(1, claimed)) >= least]
        if not gains:  # Its cost may have been that of a prefill, which is over.
            for drafter in drafters & {*self._round_costs}:
                self._round_costs[drafter] *= 0.99
        return []

    def _draft_a_round(self, candidates: list[Candidate]) -> tuple[float, list[Candidate]]:
        """What it cost, and the candidates that grew."""
        groups, total, grown = defaultdict[BatchDrafter, list[Candidate]](list), 0.0, []
        for each in candidates:
            if each.speculation.drafter:
                groups[each.speculation.drafter].append(each)
        for drafter, group in groups.items():
            began = self._clock()
            try:
                drafter.extend([each.draft for each in group])
            except GatewayError as error:
                for each in group:
                    each.speculation.drafter = None
                    each.request.fail(error)
                continue
            cost = (self._clock() - began) / self._costs.unit if self._costs.unit else 0.0
            usual = self._round_costs.get(drafter, 0.0)
            # A round that prefills a draft model says little of the next.
            self._round_costs[drafter] = usual + (min(cost, 2 * usual + 0.1) - usual) * SMOOTHING
            total += min(cost, 1)
            for each in group:
                new, each.rated = each.draft.chances[each.rated :], len(each.draft.chances)
                for claimed in new:
                    each.acceptance *= each.speculation.chance(claimed)
                    each.gains += (
                        [each.acceptance]
                        * each.request.driver.copies
                        * (each.acceptance >= LEAST_GAIN)
                    )
                grown += [each] if new and each.acceptance >= LEAST_GAIN else []
        return total, grown


def _candidates(requests: list[Request]) -> Iterator[Candidate]:
    for request in requests:
        if not (speculation := request.driver.drafts) or not speculation.drafter:
            continue
        for sequence in request.sequences:
            slot, branch = sequence.slot, sequence.branch
            if sequence.is_fresh and slot and branch and not request.unallocated:
                sequence.is_fresh = False
                forced = sequence.tokens.array[sequence.length - sequence.ahead :].tolist()
                room = min(branch.tokens_left - 1 - len(forced), LONGEST_DRAFT)
                draft = speculation.begin(branch, forced, max(room, 0))
                draft.unfed = slot.id, slot.length, sequence.tokens.array[slot.length :]
                # A request's choices keep in step, so a pass is saved only if all of them gain.
                share = 1 / len(request.sequences)
                yield Candidate(request, sequence, branch, speculation, draft, share)


def _charge_for_refeeding(candidate: Candidate, rate: float, free: int) -> None:
    """Where a rejection goes back to the start of the pass, the tokens before it are fed again.

    `rate` is the cost of one token. A draft of up to `free` tokens is taken back in place.
    """
    copies, pending = candidate.request.driver.copies, len(candidate.draft.unfed[2])
    before, owed, gains = 1 / len(candidate.request.sequences), 0.0, [1.0]
    for at, acceptance in enumerate(candidate.gains[::copies]):
        owed += (before - acceptance) * rate * (pending + at) * copies
        before, paid = acceptance, owed * (at >= free)
        owed -= paid
        if (gain := min(acceptance - paid, gains[-1])) < LEAST_GAIN:
            break
        gains += [gain] * copies
    candidate.gains = gains[1:]


def _best(gains: list[float], pass_costs: list[float]) -> tuple[float, int]:
    """The most that checking the first few of these is worth, and how many that takes."""
    totals = accumulate(gains, initial=0.0)
    values = [total - rate for total, rate in zip(totals, pass_costs, strict=False)]
    return (best := max(values)), values.index(best)
