"""The prompt for a hole in a text, from the tokens that the model was trained on for that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from gateway import RequestError, Tokenizer

"""The key in a generation's fields under which `/infill` leaves its `Infill`."""
# What comes before the prefix, the suffix and the middle, in each family.
HOLES = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite
    ("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    ("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # DeepSeek
    ("<PRE>", "<SUF>", "<MID>"),  # Code Llama
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    ("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon
    ("<|plamo:fim_prefix|>", "<|plamo:fim_suffix|>", "<|plamo:fim_middle|>"),
]
REPOSITORIES = ("<|repo_name|>", "<|fim_repo|>", "<fim-repo>", "<REPO>", "<reponame>")
FILES = ("<|file_sep|>", "<|plamo:file_separator|>")
ENDS = ("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "<EOT>", "<|endoftext|>", "<|file_separator|>")


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str
    line: str = ""
    """The end of the prefix. It is tokenised apart, so that typing changes no earlier token."""
    files: Sequence[tuple[str, str]] | None = None
    """Names and texts, the least useful first. With None, the prompt is about no repository."""


@dataclass(frozen=True)
class Markers:
    hole: tuple[int, ...]
    repository: int | None
    file: int | None
    ends: tuple[int, ...]

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self | None:
        # Code Llama's begin with a space, which a piece may spell in either way.
        special = tokenizer.control_tokens | tokenizer.added_tokens
        ids = {tokenizer.pieces[it].decode(errors="replace").lstrip(" ▁"): it for it in special}

        def found(spellings: Sequence[str]) -> tuple[int, ...]:
            return tuple(ids[each] for each in spellings if each in ids)

        named = tokenizer.infill_tokens
        own = tuple(named[role] for role in ("prefix", "suffix", "middle") if role in named)
        if not (hole := next((each for each in (own, *map(found, HOLES)) if len(each) == 3), None)):
            return None
        repository = named.get("repository", next(iter(found(REPOSITORIES)), None))
        file = named.get("file", next(iter(found(FILES)), None))
        ends = *hole, *named.values(), *found([*REPOSITORIES, *FILES, *ENDS])
        return cls(hole, repository, file, tuple(dict.fromkeys(ends)))


def build_prompt(
    infill: Infill, markers: Markers, tokenizer: Tokenizer, context: int, reply: int
) -> tuple[tuple[int, ...], bool]:
    """In llama.cpp's order. Also says whether some files were left out, for room for the reply."""
    own = {*markers.ends} & tokenizer.added_tokens

    def encode(text: str) -> list[int]:
        # An encoder always matches an added token, so one that the text quotes goes in by halves.
        ids = []
        for token in tokenizer.encode(text, control=False):
            spelt = tokenizer.pieces[token].decode() if token in own else ""
            ids += [*encode(spelt[:2]), *encode(spelt[2:])] if spelt else [token]
        return ids

    def heading(marker: int | None, name: str) -> list[int]:
        return [] if marker is None or infill.files is None else [marker, *encode(f"{name}\n")]

    if tokenizer.exceeds(infill.prefix + infill.line + infill.suffix, context):
        message = f"prompt: with the suffix, it is over this model's context of {context} tokens."
        raise RequestError(message, param="prompt", code="context_length_exceeded")
    before, after, middle = markers.hole
    head = heading(markers.repository, "myproject")
    tail = [*heading(markers.file, "filename"), *tokenizer.prompt_prefix, before]
    tail += [*encode(infill.prefix), *encode(infill.line), after, *encode(infill.suffix), middle]
    room, kept = context - reply - len(head) - len(tail), list[list[int]]()
    for name, text in reversed(infill.files or ()):
        if tokenizer.exceeds(name + text, context):
            break
        ids = (heading(markers.file, name) or encode("\n\n--- snippet ---\n\n")) + encode(text)
        if (room := room - len(ids)) < 0:
            break
        kept.append(ids)
    files = (token for ids in reversed(kept) for token in ids)
    return (*head, *files, *tail), len(kept) < len(infill.files or ())
