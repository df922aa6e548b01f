"""Tells a model's own token ids from another tokenizer's, which would give a wrong vector."""

from collections.abc import Sequence

from gateway import RequestError, Tokenizer

# A few of any tokenizer's ids may well be how this one would spell their text.
FEWEST_TO_RECOGNISE = 64


def require_own_ids(ids: Sequence[int], tokenizer: Tokenizer | None, param: str) -> None:
    problem = tokenizer.unknown_id(ids) if tokenizer else None
    if problem or not (tokenizer and _are_own(ids, tokenizer)):
        raise RequestError(
            f"{param}: {problem or 'these ids may be from another tokenizer.'} Send the text. "
            "In LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False.",
            param=param,
        )


def _are_own(ids: Sequence[int], tokenizer: Tokenizer) -> bool:
    prefix, suffix = tokenizer.prompt_prefix, tokenizer.prompt_suffix
    if prefix or suffix:
        return (*ids[: len(prefix)], *ids[len(ids) - len(suffix) :]) == prefix + suffix
    start = list(ids[: 2 * FEWEST_TO_RECOGNISE])
    again = tokenizer.read(tokenizer.decode(start))[:FEWEST_TO_RECOGNISE]
    return len(start) >= FEWEST_TO_RECOGNISE and again == start[:FEWEST_TO_RECOGNISE]
