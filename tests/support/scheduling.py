"""Makes the engine's requests, and drives a scheduler with them."""

from concurrent.futures import Future
from dataclasses import replace

from gateway import Delta, Embeddings, Generation, LogitsProcessor, Prompt, Sampling, Usage
from gateway.decoding.branch import CoreBranch
from gateway.decoding.default_search import SamplingSearch
from gateway.engine.kv_cache.rollback import choose_rollback
from gateway.engine.prompt.encoded import EncodedPrompt
from gateway.engine.request.drafts import RequestDrafts
from gateway.engine.request.driver import SearchDriver
from gateway.engine.request.request import Request
from gateway.engine.scheduler.scheduler import Scheduler
from gateway.engine.waiting import Wait
from gateway.plugins.attribution import AttributedDrafter
from gateway.testing.scripted import TOKENIZER
from gateway.text.detokenizer import Detokenizer
from gateway_beam_search.search import Beams


class WrongHints(LogitsProcessor):
    """Names tokens that it does not enforce, so much of what is fed ahead must be rolled back."""

    def forced(self):
        return list(b"aaba")


def make_request(
    runner,
    prompt,
    *,
    beams=False,
    ahead=False,
    score=False,
    rows=False,
    stable_length=None,
    forks=(),
    request_id=None,
    key="",
    search=None,
    flex=False,
    **fields,
):
    sampling = Sampling(**{"seed": 1, "max_tokens": 8, **fields})
    generation = Generation(tuple(prompt), sampling=sampling, logprobs=1, report_prompt=score)
    generation = replace(generation, request_id=request_id or generation.request_id, is_flex=flex)
    encoded = EncodedPrompt.of_tokens(list(prompt))
    if rows:
        encoded = EncodedPrompt.of_rows(Embeddings(runner.embed(prompt)), 2)
    encoded = replace(
        encoded,
        stable_length=len(prompt) - 1 if stable_length is None else stable_length,
        forks=forks,
    )
    processors, capacity = [WrongHints()] * ahead, runner.capacity
    root = CoreBranch(
        encoded.keys, generation, TOKENIZER, Detokenizer([]), processors, sampling.max_tokens
    )
    if beams:
        search = Beams(sampling.n, sampling, TOKENIZER, 1, False)
    elif not search:
        room = capacity.tokens - len(prompt)
        search = SamplingSearch(generation, max_width=capacity.sequences, room=room)
    drafts = None
    if ahead and not beams and capacity.can_roll_back:
        drafter = AttributedDrafter("test", lambda ids, most: list(b"aabaab"))
        drafts = RequestDrafts(drafter, generation)
    driver = SearchDriver(encoded, root, search, sampling.n, capacity, drafts=drafts)
    return Request(generation, encoded, driver, TOKENIZER, key)


def scheduler_for(runner, store=None, **options):
    return Scheduler(runner, choose_rollback(runner), store, **options)


def set_paused(scheduler, request, is_paused):
    """As when its reader falls behind, or catches up."""
    for wait in request.waits:
        if not wait.keeps_place and not wait.is_over:
            wait.future.set_result(None)
    if is_paused and not ended(request):
        scheduler.hold(request, Wait(Future()))


def ended(request):
    return bool(request.outbox) and isinstance(request.outbox[-1], Usage | Exception)


def run(scheduler, *requests):
    for request in requests:
        scheduler.add(request)
    finish(scheduler, *requests)


def finish(scheduler, *requests):
    for _ in range(5000):
        if all(map(ended, requests)):
            return
        if not scheduler.step() and not all(map(ended, requests)):
            scheduler.sleep(Future())
    raise AssertionError("The scheduler makes no progress.")


def outcome(request):
    assert isinstance(request.outbox[-1], Usage), request.outbox[-1]
    deltas = [event for event in request.outbox if isinstance(event, Delta)]
    prompts = [event for event in request.outbox if isinstance(event, Prompt)]
    return prompts, sorted(deltas, key=lambda delta: delta.index)
