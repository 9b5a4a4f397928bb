"""Finds out whether a server lets one salt hit what another has cached, and stops it if so.

No verdict rests on one call, or on a ratio of times, since a busy machine makes any call slow.
Each round compares calls that were sent in a random order, and casts a vote. If the cache is
shared, the server cannot tell a repeat under the same salt from one under another, so a round votes
for "salted" at most half the time, whatever the noise. A verdict needs a run of votes that a fair
coin would give once in `_ODDS` tries. Noise then delays a verdict, or leaves none, which counts as
shared. The same holds for "off", if the noise does not follow the calls and the cache keeps a
prompt until the next call.
"""

import random
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sordino.replicas.backends.base import PrefixCache
from sordino.replicas.backends.upstream.server import UpstreamError
from sordino.replicas.backends.upstream.synthetic import Answer, SyntheticCalls

# A cache shows only in a prompt that is longer than its block, and dear beside a call's own cost.
_LENGTHS = (40, 160, 640, 2560, 10_240)
_LONGEST_FOR_REPORTS = 640
_CHANCE_HIT_TOKENS = 8  # a random prompt may begin as an earlier one did
_ODDS, _HOPELESS_ODDS = 10_000, 0.001
_STAKE = 0.7  # the odds grow if more than 69% of the rounds vote for a verdict
_REPORTED_ROUNDS = {"salted": 10, "off": 20}
_MOST_ROUNDS = 100


class Cache(NamedTuple):
    kind: PrefixCache
    block_tokens: int = 0  # if it reports its hits


class _Round(NamedTuple):
    repeat: Answer  # of a prompt that was just sent, under the same salt
    crossed: Answer  # of that prompt, under another salt
    half: Answer  # of a new prompt of half the length: slower than a hit, quicker than a miss

    @property
    def vote(self) -> PrefixCache:
        """Return the kind of cache that this round's times suggest."""
        if self.crossed.first_s <= self.half.first_s:
            return "shared"
        return "salted" if self.repeat.first_s <= self.half.first_s else "off"


@dataclass
class _Finding:
    kind: PrefixCache
    length: int = 0  # of a prompt that was seen to hit, if one was
    is_reported: bool = False  # the server has reported a hit, so it is believed about a miss


async def private_cache(calls: SyntheticCalls) -> Cache:
    """Leave the server's cache on only if the config wants it and salts are shown to divide it."""
    server = calls.server
    server.may_cache = True  # a hit, seen first, shows what to look for once it is off
    found = await _survey(calls)
    if found.kind == "salted" and server.address.prefix_cache:
        return Cache("salted", await _reported_block_tokens(calls, found.length))
    server.may_cache = False
    if found.length:
        found = await _judge(calls, found.length, found.is_reported)
    if found.kind != "off" and not found.length:
        found = await _survey(calls)
    if found.kind != "off":
        raise UpstreamError(
            "it did not show that it keeps tenants' cached prompts apart, even when asked to cache "
            "nothing, so they could test for each other's prompts. Use a server that honours "
            "cache_salt, or turn its prefix cache off (SGLang: --disable-radix-cache). If it is so "
            "already, let it report its hits (vLLM: --enable-prompt-tokens-details; SGLang: "
            "--enable-cache-report), and keep it idle while Sordino starts"
        )
    return Cache("off")


async def _survey(calls: SyntheticCalls) -> _Finding:
    """Look for the shortest prompt that hits. If none does, it wants proof that none is kept."""
    lengths = sorted({min(length, calls.context_tokens - 2) for length in _LENGTHS})
    judged: dict[int, PrefixCache | None] = {}
    for length in lengths:
        first = await _round(calls, length)
        if _hit_tokens(first.crossed):
            return _Finding("shared", length, is_reported=True)
        if _hit_tokens(first.repeat) or first.vote != "off":
            found = await _judge(calls, length, bool(_hit_tokens(first.repeat)))
            if found.length:
                return found
            judged[length] = found.kind
    # A count of 0 may be a constant, so the clock must bear it out, though at any length.
    has_counts = first.repeat.cached_tokens is not None
    proofs: Sequence[int] = lengths if has_counts else lengths[-1:]
    if any(judged.get(length) == "off" for length in proofs):
        return _Finding("off")
    for length in proofs:
        if length not in judged:
            found = await _judge(calls, length, is_reported=False)
            if found.length or found.kind == "off":
                return found
    return _Finding("shared")


async def _judge(calls: SyntheticCalls, length: int, is_reported: bool) -> _Finding:
    """Play rounds at one length until a verdict has enough votes. With none, it is "shared"."""
    odds: dict[PrefixCache, float] = {"shared": 1, "salted": 1, "off": 1}
    own_hits = 0
    for rounds in range(1, _MOST_ROUNDS + 1):
        played = await _round(calls, length)
        if _hit_tokens(played.crossed):
            return _Finding("shared", length, is_reported=True)
        own_hits += bool(_hit_tokens(played.repeat))
        is_reported = is_reported or own_hits > 0
        for kind in odds:
            odds[kind] *= 1 + _STAKE if kind == played.vote else 1 - _STAKE
        if is_reported and odds["shared"] < 1:  # or else the clock contradicts the reports
            if own_hits >= _REPORTED_ROUNDS["salted"]:
                return _Finding("salted", length, is_reported)
            if not own_hits and rounds >= _REPORTED_ROUNDS["off"] and not calls.server.may_cache:
                return _Finding("off")
        likeliest = max(odds, key=odds.__getitem__)
        if odds[likeliest] >= _ODDS and (likeliest == "shared" or not is_reported):
            return _Finding(likeliest, 0 if likeliest == "off" else length, is_reported)
        if odds[likeliest] < _HOPELESS_ODDS and not is_reported:
            break
    return _Finding("shared", length if is_reported else 0, is_reported)


async def _round(calls: SyntheticCalls, length: int) -> _Round:
    """Time a prompt's repeats, with its salt and with another, and a prompt half as long.

    Nothing comes between a prompt and its repeats, since a server may keep only its last.
    """
    prompt, salt = calls.prompt(length), secrets.token_bytes(32)
    repeats = [("repeat", prompt, salt), ("crossed", prompt, None)]
    random.shuffle(repeats)
    order = [("first", prompt, salt), *repeats]
    order.insert(random.choice((0, len(order))), ("half", calls.prompt(length // 2), None))
    answers = {name: await calls.ask(tokens, salt=own) for name, tokens, own in order}
    return _Round(answers["repeat"], answers["crossed"], answers["half"])


async def _reported_block_tokens(calls: SyntheticCalls, hit_length: int) -> int:
    """Find the size of the blocks in which hits are reported, or 0 if none are.

    The clock may have seen a hit that was too short to be reported, so longer ones are tried too.
    """
    longest = min(_LONGEST_FOR_REPORTS, calls.context_tokens - 2)
    for length in sorted({hit_length, max(hit_length, longest)}):
        if block_tokens := await _block_tokens(calls, length):
            return block_tokens
    return 0


async def _block_tokens(calls: SyntheticCalls, length: int) -> int:
    """Return the block size that a repeated prompt shows, or 0 if no hit is reported.

    A prompt's last token is always computed, so one of whole blocks misses one block.
    """
    prompt, salt = calls.prompt(length), secrets.token_bytes(32)
    await calls.ask(prompt, salt=salt)
    if not (whole := _hit_tokens(await calls.ask(prompt, salt=salt))):
        return 0
    again = await calls.ask(prompt[:whole], salt=salt)
    return whole - min(again.cached_tokens or 0, whole - 1)


def _hit_tokens(answer: Answer) -> int:
    cached = answer.cached_tokens or 0
    return cached if cached > _CHANCE_HIT_TOKENS else 0
