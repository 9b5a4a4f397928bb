"""Sums up a tokenizer, so that two can be compared however their files were written."""

import hashlib
import json
from collections.abc import Collection
from typing import TypedDict

from tokenizers import Tokenizer

_SAMPLE = (
    "The ferry's at 09:15, ISN'T it?\n\n  def f(x):\r\n\treturn 1234567 ** x  # café 東京 🍕 ﬁ"
)


class TokenizerDigest(TypedDict):
    vocabulary: str
    splitting: str  # of a sample text
    added: dict[str, int]


def digest_of(tokenizer: Tokenizer, models_added: Collection[str]) -> TokenizerDigest:
    """Digest a tokenizer.

    Its vocabulary's digest leaves out the model's added tokens, which a file may or may not list
    twice.
    """
    tokenizer.no_padding()
    tokenizer.no_truncation()
    words, left_out = tokenizer.get_vocab(with_added_tokens=False), set(models_added)
    added = tokenizer.get_added_tokens_decoder()
    return TokenizerDigest(
        vocabulary=_digest(sorted(each for each in words.items() if each[0] not in left_out)),
        splitting=_digest(tokenizer.encode(_SAMPLE, add_special_tokens=False).ids),
        added={token.content: token_id for token_id, token in added.items()},
    )


def digest_of_file(path: str, models_added: Collection[str]) -> TokenizerDigest:
    return digest_of(Tokenizer.from_file(path), models_added)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
