"""Puts control tokens, and whatever ended a choice, back into its text."""

from dataclasses import replace

from gateway import Delta, Outline, Token, Tokenizer


class HiddenText:
    def __init__(
        self, tokenizer: Tokenizer, outline: Outline, *, shows_control: bool, shows_stop: bool
    ) -> None:
        self._control = tokenizer.control_tokens
        self._shows_control, self._shows_stop = shows_control, shows_stop
        aside = outline.aside
        markers = (*outline.frames, *((aside.opening, aside.closing) if aside else ()))
        # These belong to the reply's structure, which has been parsed.
        self._markers = {piece for marker in markers for piece in tokenizer.split(marker)}

    def restore(self, delta: Delta) -> Delta:
        count = len(delta.tokens) - self._length_of_ending(delta)
        text, tokens, shown, done = "", list[Token](), b"", 0
        for token in delta.tokens[:count]:
            if token.visible:
                shown += token.bytes
            elif token.id in self._control and self._may_show(token):
                at = len(shown.decode(errors="replace"))
                text, done = text + delta.text[done:at] + _spelt(token), at
                token = replace(token, visible=True)
            tokens.append(token)
        text, ending = text + delta.text[done:], delta.tokens[count:]
        if self._shows_stop and (delta.stop_string or all(map(self._may_show, ending))):
            text += delta.stop_string or "".join(map(_spelt, ending))
            ending = tuple(replace(token, visible=True) for token in ending)
        return replace(delta, text=text, tokens=(*tokens, *ending))

    def _may_show(self, token: Token) -> bool:
        is_plain = not token.part and token.id not in self._markers
        return is_plain and (self._shows_control or token.id not in self._control)

    def _length_of_ending(self, delta: Delta) -> int:
        """How many of its last tokens are an end token, or have some of a stop string."""
        if not delta.stop_string:
            return int(delta.finish_reason == "stop" and bool(delta.tokens))
        stop, spelt, plain = delta.stop_string.encode(), b"", b""
        for count, token in enumerate(reversed(delta.tokens), 1):
            spelt = token.bytes + spelt
            plain = plain if token.id in self._control else token.bytes + plain
            if stop in spelt or stop in plain:
                return count
        return 0


def _spelt(token: Token) -> str:
    return token.bytes.decode(errors="replace")
