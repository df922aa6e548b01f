"""Keeps a template from cutting a message at a tag that it only quotes, such as `</think>`."""

import re
import secrets
from collections.abc import Callable, Iterable
from contextlib import suppress

from gateway.errors import RequestError
from gateway.text.tokenizer import any_of
from gateway.text.turns import THOUGHTS, Turn, Turns

TAG = re.compile(r"<[^<>\s'\"{}]{1,40}>|\[/?[A-Z_]{1,40}\]")
BEFORE, AFTER = "probe1before", "probe2after"


class QuotedTags:
    def __init__(self, tags: Iterable[str] = ()) -> None:
        self._numbers = {tag: str(secrets.randbits(128)) for tag in tags}
        self._tags = {number: tag for tag, number in self._numbers.items()}
        self._tag, self._number = any_of(self._numbers), any_of(self._tags)

    @classmethod
    def of(cls, texts: str, render: Callable[[Turns], str]) -> "QuotedTags":
        """Those of the tags in `texts` at which the template drops a part of a past answer."""

        def keeps(tag: str, **thinking: str) -> bool:
            user = {"role": "user", "content": "x"}
            answer = {"role": "assistant", "content": BEFORE + tag + AFTER, **thinking}
            with suppress(RequestError):  # Some treat the last answer unlike the others.
                text = render([user, answer, user, answer, user])
                return text.count(BEFORE) >= 2 and text.count(AFTER) >= 2
            return False

        kinds = [it for it in ({}, {THOUGHTS[0]: "x"}) if keeps("", **it)]
        return cls(
            tag for tag in set(TAG.findall(texts)) if not all(keeps(tag, **it) for it in kinds)
        )

    def hide(self, turn: Turn) -> Turn:
        """An answer that begins with thinking between a pair of tags keeps that pair."""
        if not self._numbers or turn["role"] != "assistant":
            return turn
        content, thought = turn["content"], ""
        if opening := TAG.match(content.lstrip()):
            before, closing, rest = content.partition(f"{opening[0][0]}/{opening[0][1:]}")
            thought, content = (
                (before + closing, rest) if closing in self._numbers else ("", content)
            )
        hidden = self._tag.sub(lambda found: self._numbers[found[0]], content)
        return turn | {"content": thought + hidden}

    def reveal(self, text: str) -> str:
        return self._number.sub(lambda found: self._tags[found[0]], text) if self._tags else text
