"""Turns token ids into text as they come, holding back split characters and stop strings."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from sordino.replicas.model.answer_start import AnswerStart
from sordino.replicas.model.checkpoint import UnsupportedModelError
from sordino.replicas.protocol.thoughts import Thoughts

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_MOST_UNDECODED = 256  # tokens in a row that make no whole character


def _byte_level_alphabet() -> dict[str, int]:
    """Return the byte that each character of a byte-level vocabulary stands for.

    Visible Latin-1 characters stand for themselves. The other bytes count up from U+0100.
    """
    visible = [byte for byte in range(33, 256) if chr(byte).isprintable()]
    others = [byte for byte in range(256) if byte not in visible]
    return {chr(b): b for b in visible} | {chr(256 + i): b for i, b in enumerate(others)}


_BYTE_OF = _byte_level_alphabet()


class Vocabulary:
    def __init__(self, tokenizer_file: Path) -> None:
        try:
            source = tokenizer_file.read_text(encoding="utf-8")
            self.tokenizer = Tokenizer.from_str(source)
        except Exception as error:  # tokenizers raises no narrower type
            raise UnsupportedModelError(f"{tokenizer_file} is damaged: {error}") from None
        self.tokenizer.no_padding()
        self._byte_level = '"ByteLevel"' in json.dumps(json.loads(source).get("decoder"))
        self._added = self.tokenizer.get_added_tokens_decoder()
        self.special_ids = frozenset(i for i, token in self._added.items() if token.special)
        # SentencePiece drops the space that starts a text. Decoding after a word keeps it.
        self.anchor: list[int] = self.tokenizer.encode("a", add_special_tokens=False).ids

    def ordinary_ids(self) -> list[int]:
        return sorted(set(self.tokenizer.get_vocab().values()) - self.special_ids)

    def longest_token_bytes(self) -> int:
        return max(len(self.token_bytes(token)) for token in self.tokenizer.get_vocab().values())

    def token_bytes(self, token: int) -> bytes:
        piece: str | None = self.tokenizer.id_to_token(token)
        if piece is None:  # models pad their vocabulary beyond the tokenizer's
            return b""
        if token in self._added:
            return piece.encode()
        if self._byte_level:
            return b"".join(bytes([_BYTE_OF[c]]) if c in _BYTE_OF else c.encode() for c in piece)
        if byte := _BYTE_TOKEN.fullmatch(piece):
            return bytes.fromhex(byte[1])
        return piece.replace("\u2581", " ").encode()


class Detokenizer:
    """One request's text. The pieces that it returns join up to the text before the first stop."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        stop: Sequence[str],
        thoughts: Thoughts | None = None,
        min_tokens: int = 0,
    ) -> None:
        """Begin the text that follows a prompt.

        No stop string counts before the answer starts, or ends in the first `min_tokens`.
        """
        self._vocabulary = vocabulary
        self._stop = [string for string in stop if string]
        self._start = AnswerStart(thoughts) if thoughts and self._stop else None
        self._min_tokens, self._tokens = min_tokens, 0
        self._exempt_characters = 0  # at the start of what is held: no stop may end in them
        self._starts_text = vocabulary.special_ids.issuperset(prompt)
        self._held = ""
        self.stopped = False
        self._restart()

    def push(self, token: int) -> str:
        self._tokens += 1
        self._undecoded.append(token)
        try:
            text: str | None = self._stream.step(self._vocabulary.tokenizer, token)
        except Exception:  # a stray byte made the decoder take back text that has already gone out
            text = self._decode_rest()
            self._restart()
        if not text and len(self._undecoded) >= _MOST_UNDECODED:  # or each push would take longer
            text = self._decode_rest()
            self._restart()
        if not text:
            return self._pass_control(token) if token in self._vocabulary.special_ids else ""
        self._undecoded.clear()
        self._starts_text = False
        return self._release(text, final=False)

    def flush(self) -> str:
        """Return whatever is still held back, for the request's last token."""
        return "" if self.stopped else self._release(self._decode_rest(), final=True)

    def _context(self) -> list[int]:
        return [] if self._starts_text else self._vocabulary.anchor

    def _restart(self) -> None:
        self._stream = DecodeStream(self._context(), skip_special_tokens=True)
        self._undecoded: list[int] = []

    def _decode_rest(self) -> str:
        tokenizer, context = self._vocabulary.tokenizer, self._context()
        text: str = tokenizer.decode(context + self._undecoded)
        return text[len(tokenizer.decode(context)) :]

    def _pass_control(self, token: int) -> str:
        """Release what is held. No stop spans a control token, so a parser gets both in order."""
        if self._start:
            self._start.take(self._vocabulary.token_bytes(token).decode())
            if not self._start.is_found:
                return self._take_held(len(self._held))
            self._start = None
        return self._release("", final=True)

    def _release(self, new_text: str, *, final: bool) -> str:
        self._held += new_text
        if self._tokens <= self._min_tokens:
            self._exempt_characters = len(self._held)
        before_answer = ""
        if self._start:
            answer_characters = self._start.take(new_text)
            before_answer = self._take_held(max(0, len(self._held) - answer_characters))
            if not (self._start.is_found or final):
                return before_answer
            self._start = None
        if (stop_at := self._first_stop()) is not None:
            self.stopped = True
            return before_answer + self._held[:stop_at]
        safe = len(self._held) if final else self._possible_stop_start()
        return before_answer + self._take_held(safe)

    def _take_held(self, count: int) -> str:
        taken, self._held = self._held[:count], self._held[count:]
        self._exempt_characters = max(0, self._exempt_characters - count)
        return taken

    def _first_stop(self) -> int | None:
        places = (
            self._held.find(string, max(0, self._exempt_characters - len(string) + 1))
            for string in self._stop
        )
        return min((at for at in places if at >= 0), default=None)

    def _possible_stop_start(self) -> int:
        for start in range(len(self._held)):
            tail = self._held[start:]
            if any(string.startswith(tail) for string in self._stop):
                return start
        return len(self._held)
