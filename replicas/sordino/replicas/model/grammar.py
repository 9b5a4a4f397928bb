"""Grammars, with llguidance. Each request compiles its own, so no tenant can time another's."""

from collections.abc import Collection
from pathlib import Path
from typing import Self

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# They count work and not time, so whether a grammar passes them depends on the request alone.
_LIMITS = LLParserLimits(max_lexer_states=20_000, max_grammar_size=50_000, verbose_errors=False)
_BYTES = LLTokenizer("byte")


def byte_matcher(grammar: str) -> LLMatcher:
    """Return a matcher whose tokens are bytes, to check text that is already written."""
    return LLMatcher(_BYTES, grammar, log_level=0, limits=_LIMITS)


class Grammars:
    def __init__(self, tokenizer_file: Path, vocab_size: int, eos_ids: Collection[int]) -> None:
        source = tokenizer_file.read_text(encoding="utf-8")
        self.tokenizer = LLTokenizer(source, vocab_size, sorted(eos_ids) or None)

    @classmethod
    def of(cls, tokenizer_file: Path, vocab_size: int, eos_ids: Collection[int]) -> Self | None:
        """Prepare a tokenizer for grammars.

        Return None if llguidance cannot read it. This keeps the GIL, so call it early.
        """
        try:
            return cls(tokenizer_file, vocab_size, eos_ids)
        except ValueError:
            return None

    def matcher(self, grammar: str) -> LLMatcher:
        """Compile a grammar, and log nothing of it.

        It never raises: a bad grammar leaves the matcher in an error state.
        """
        return LLMatcher(self.tokenizer, grammar, log_level=0, limits=_LIMITS)
