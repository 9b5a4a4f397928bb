"""Compares a server's tokenizer with ours. Prompts go as ids, which another would garble."""

import random
import re
from typing import NoReturn

from sordino.replicas.backends.upstream.server import UpstreamError, prompt_tokens_of
from sordino.replicas.backends.upstream.synthetic import SyntheticCalls
from sordino.replicas.model.text import Vocabulary

_SAMPLED_IDS, _SAMPLED_WORDS = 512, 24
_IDS_A_CALL = 60  # vLLM holds even this route to its context
_WORD = re.compile(rb" ?[A-Za-z0-9]+")
# Placeholders are numbered, and a model's revisions rename them.
_CONTROL = re.compile(rb"[!-/:-~]+")
_MOST_ADDED_TOKENS = 2  # such as BOS, which a server may put round a text


async def check_tokenizer(calls: SyntheticCalls, vocabulary: Vocabulary) -> None:
    """Raise if the server spells ids differently. One with no such route must count as we do."""
    added = vocabulary.tokenizer.get_added_tokens_decoder()
    ordinary = (token for token in vocabulary.ordinary_ids() if token not in added)
    words = [token for token in ordinary if _WORD.fullmatch(vocabulary.token_bytes(token))]
    ids = random.Random(0).sample(words, min(len(words), _SAMPLED_IDS))
    ids += [token for token in added if _CONTROL.fullmatch(vocabulary.token_bytes(token))]
    for start in range(0, len(ids), _IDS_A_CALL):
        part = ids[start : start + _IDS_A_CALL]
        if (text := await calls.server.detokenize(part)) is None:
            if start:
                _differs("it could not spell some of the model's tokens")
            await _compare_counts(calls, vocabulary, ids[:_SAMPLED_WORDS])
            return
        # Servers differ in the spaces between tokens, and in whether they spell control tokens.
        plain = [token for token in part if token not in vocabulary.special_ids]
        if "".join(text.split()) not in (_spelling(vocabulary, part), _spelling(vocabulary, plain)):
            _differs("it spells the same token ids differently")


async def _compare_counts(calls: SyntheticCalls, vocabulary: Vocabulary, ids: list[int]) -> None:
    """Raise if the server counts other tokens than we do in a text of these words.

    Each word is a token of ours. Another vocabulary would need more for them.
    """
    text = b"".join(map(vocabulary.token_bytes, ids)).decode().strip()
    own = len(vocabulary.tokenizer.encode(text, add_special_tokens=False).ids)
    counted = prompt_tokens_of((await calls.ask(text)).events[-1])
    if counted is not None and not own <= counted <= own + _MOST_ADDED_TOKENS:
        _differs(f"it counts {counted} tokens in a text that has {own}")


def _spelling(vocabulary: Vocabulary, ids: list[int]) -> str:
    return "".join(b"".join(map(vocabulary.token_bytes, ids)).decode().split())


def _differs(how: str) -> NoReturn:
    raise UpstreamError(
        f"its tokenizer is not that of the pool's `model`: {how}. Set `model` to the one that it "
        "serves, by its name on the hub or as a folder with its tokenizer"
    )
