"""A search written on the public API alone, which forks and abandons branches at every step."""

from dataclasses import replace

from gateway import Step


class Beams:
    """Keeps the `width` likeliest branches, by their sum of logprobs, until all have ended."""

    def __init__(self, width):
        self.width = width

    def run(self, root, logits, emit):
        live, rows, ended = [(0.0, root)], [[logits]], []
        while live:
            room = self.width - len(ended)
            candidates = [
                (score + logprob, branch, token, row)
                for (score, branch), [row] in zip(live, rows, strict=True)
                for token, logprob in branch.process(row).top(room)
            ]
            live = []
            for score, parent, token, row in sorted(candidates, key=lambda each: -each[0])[:room]:
                child = parent.fork()
                child.append(token, row)
                (ended if child.finish_reason else live).append((score, child))
            if live:
                rows = yield [Step(branch) for _, branch in live]
        for index, (_, branch) in enumerate(sorted(ended, key=lambda each: -each[0])):
            for delta in branch.deltas:
                emit(replace(delta, index=index))
