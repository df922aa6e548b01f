"""What one loaded model honours natively. The library accepts more, and silently drops it."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch

from gateway import Branch, Decoding, Generation, Sampling, Tokenizer, UnsupportedError

GUIDES = {"json": "json", "regex": "regex", "lark": "grammar"}
PENALTIES = ("logit_bias", "repetition_penalty", "presence_penalty", "frequency_penalty")
NEUTRAL = Sampling()
# The library reserves KV cache for all of `max_tokens`, so a longer reply takes several requests.
SEGMENT_TOKENS = 1024


@dataclass(frozen=True)
class Abilities:
    tokenizer: Tokenizer
    end_id: int | None
    beam_width: int
    """Above 1, every request must be a beam search of just this width."""
    has_penalties: bool
    """The C++ sampler has these and seeds. The default one has top logprobs instead."""
    has_guides: bool
    can_spare_prompt: bool
    """Whether the presence and frequency penalties can leave the prompt out, as OpenAI's do."""
    runs_inline: bool
    """Whether the gateway's processors and draw can be its logits processor."""

    def way(
        self, generation: Generation, decoding: Decoding
    ) -> Literal["library", "inline", "stepped"]:
        if self.beam_width > 1:
            self._require_plain_beams(generation, decoding)
            return "library"
        has_companion = any(each.companion for each in decoding.processors)
        if decoding.search or has_companion or generation.sampling.max_tokens == 0:
            return "stepped"
        if self._can_sample(generation, decoding):  # Its sampler takes the whole batch at once.
            return "library"
        return "inline" if self.runs_inline else "stepped"

    def inline_params(self, branch: Branch) -> dict[str, Any]:
        """The gateway ends the reply, since one sampler would leave the end token out."""
        count = min(branch.tokens_left, SEGMENT_TOKENS)
        return self._ending(Sampling(ignore_eos=True), count) | {"temperature": 0.0}

    def one_token(self) -> dict[str, Any]:
        beams = {"use_beam_search": True, "best_of": self.beam_width} if self.beam_width > 1 else {}
        return self._ending(Sampling(ignore_eos=True), 1) | {"temperature": 0.0} | beams

    def sampling_params(
        self, generation: Generation, decoding: Decoding, index: int, branch: Branch
    ) -> dict[str, Any]:
        sampling, left = generation.sampling, branch.tokens_left
        # The library's guide cannot be resumed.
        count = left if decoding.processors else min(left, SEGMENT_TOKENS)
        params = self._ending(sampling, count) | {"temperature": 0.0}
        if not _is_greedy(sampling):
            top_k = min(max(sampling.top_k, 0), len(self.tokenizer.pieces))
            params |= {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": top_k}
        if generation.logprobs is not None:
            params["logprobs"] = max(generation.logprobs, 1)
        for processor in decoding.processors:
            [(kind, text)] = (processor.equivalent or {})["llguidance"].items()
            params["guided_decoding"] = {GUIDES[kind]: text}
        return params | (self._penalties(sampling, branch, index) if self.has_penalties else {})

    def beam_params(self, sampling: Sampling, decoding: Decoding, root: Branch) -> dict[str, Any]:
        if root.stops:
            raise UnsupportedError("stop", "its beams do not end at a stop string")
        beams = _beams(decoding) or {}
        return self._ending(sampling, root.tokens_left) | {
            "use_beam_search": True,
            "best_of": self.beam_width,
            "n": sampling.n,
            "length_penalty": beams["length_penalty"],
            "early_stopping": 2
            if beams["early_stopping"] == "never"
            else int(beams["early_stopping"]),
        }

    def _can_sample(self, generation: Generation, decoding: Decoding) -> bool:
        sampling = generation.sampling
        if (sampling.best_of or 0) > sampling.n:
            return False
        if decoding.processors and not self._can_guide(sampling, decoding):
            return False
        if generation.logprobs is not None:
            # They come after the mask, and without the sampled token unless it is among the top.
            altered = decoding.processors or self.has_penalties or generation.report_prompt
            if altered or not _is_greedy(sampling):
                return False
        return _asked(sampling) <= self._sampling_fields(sampling)

    def _ending(self, sampling: Sampling, max_tokens: int) -> dict[str, Any]:
        """Stop strings are left to the gateway: the library's would leak into a stream."""
        ends = self.tokenizer.ending(sampling)
        end_id = min(self.tokenizer.end_tokens) if self.end_id is None else self.end_id
        return {
            "max_tokens": max_tokens,
            "end_id": end_id,
            "ignore_eos": end_id not in ends,
            "stop_token_ids": sorted(ends - {end_id}) or None,
            "include_stop_str_in_output": True,
        }

    def _penalties(self, sampling: Sampling, branch: Branch, index: int) -> dict[str, Any]:
        # With no seed, it would use 0 every time.
        seed = secrets.randbits(64) if sampling.seed is None else sampling.seed * 128 + index
        params: dict[str, Any] = {
            "seed": (seed + len(branch.output) * 2**40) % 2**64,
            "repetition_penalty": sampling.repetition_penalty,
        }
        if sampling.presence_penalty or sampling.frequency_penalty:
            params |= sampling.model_dump(include={"presence_penalty", "frequency_penalty"})
            params["prompt_ignore_length"] = branch.prompt_length
        if sampling.logit_bias:
            bias = params["embedding_bias"] = torch.zeros(len(self.tokenizer.pieces))
            bias[list(sampling.logit_bias)] = torch.tensor([*sampling.logit_bias.values()]).float()
        return params

    def _sampling_fields(self, sampling: Sampling) -> set[str]:
        if not self.has_penalties:
            return set()
        # Our own draw makes a seed mean the same as on the other backends.
        fields = {"logit_bias", "repetition_penalty"} | (set() if self.runs_inline else {"seed"})
        # Sparing the prompt would spare it the repetition penalty too, which must count it.
        if self.can_spare_prompt and sampling.repetition_penalty == 1:
            fields |= {"presence_penalty", "frequency_penalty"}
        return fields

    def _can_guide(self, sampling: Sampling, decoding: Decoding) -> bool:
        only, *others = decoding.processors
        ends_as_usual = self.end_id is not None and not (
            sampling.ignore_eos or sampling.stop_token_ids
        )
        return (
            self.has_guides
            and ends_as_usual
            and not others
            and "llguidance" in (only.equivalent or {})
        )

    def _require_plain_beams(self, generation: Generation, decoding: Decoding) -> None:
        """Such a model takes no request of width 1, so nothing can be stepped."""
        sampling, beams = generation.sampling, _beams(decoding)
        only = f"with max_beam_width, it runs only plain beam searches of width {self.beam_width}"
        refused: dict[str | None, object] = {
            "use_beam_search": not beams,
            "best_of": decoding.search and decoding.search.width != self.beam_width,
            decoding.param if decoding.processors else None: decoding.processors,
            "logprobs": generation.logprobs is not None,
            "length_penalty": beams and beams["length_penalty"] < 0,
            "max_tokens": sampling.max_tokens == 0,
            **dict.fromkeys(sorted(_asked(sampling) - {"seed", "min_p"}), True),
        }
        for param, is_refused in refused.items():
            if is_refused:
                raise UnsupportedError(param, only)


def _beams(decoding: Decoding) -> Mapping[str, Any] | None:
    beams: Mapping[str, Any] | None = (getattr(decoding.search, "equivalent", None) or {}).get(
        "beam_search"
    )
    return beams


def _is_greedy(sampling: Sampling) -> bool:
    # The C++ side refuses a top_p that rounds to 0, and a tiny temperature overflows.
    return sampling.temperature < 1e-5 or sampling.top_k == 1 or sampling.top_p < 1e-9


def _asked(sampling: Sampling) -> set[str]:
    """The fields in use, of those that a sampler may drop."""
    names = [*PENALTIES, "min_tokens", *(() if _is_greedy(sampling) else ("seed", "min_p"))]
    return {name for name in names if getattr(sampling, name) != getattr(NEUTRAL, name)}
