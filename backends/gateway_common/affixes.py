"""The tokens that a tokenizer puts before a text, and after it."""


def affixes_of(bare: list[int], whole: list[int]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """From a short text's ids, without them and with them."""
    if not bare or bare[0] not in whole:
        return (), ()
    start = whole.index(bare[0])
    return tuple(whole[:start]), tuple(whole[start + len(bare) :])
