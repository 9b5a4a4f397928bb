"""Budgets in Redis. Each transition is one script in lua/, so it is atomic.

A request spends only what Admit and Extend have held for it, and a hold that is not settled is
charged in full. So charges never exceed a bucket and its refill, which is assumption 9.
"""

import json
from collections.abc import Awaitable, Callable
from typing import Any, cast

from sordino.metering.bound.budget import (
    Account,
    Admission,
    Amounts,
    Claim,
    Extension,
    LedgerUnavailableError,
    Refusal,
    Resource,
    Settlement,
)
from sordino.metering.bound.look import EARLY_MICROBITS, GROUP_LOOK, Look

# It runs a script by its name, and keeps the order of the calls.
RunScript = Callable[[str, dict[str, Any]], Awaitable[Any]]
KeyOf = Callable[[str, str], str]  # a kind of thing, and its name

_EXPIRE_BATCH = 100
_GROUP_RETRY_S = 60


class Budgets:
    """The ledger's `Transitions`, but for `ping`, which moves no balance."""

    def __init__(self, run: RunScript, key_of: KeyOf) -> None:
        self._run, self._key_of = run, key_of

    async def admit(self, claim: Claim) -> Admission | Refusal:
        match await self._run("admit", self._admit_args(claim)):
            case ["admitted", delay_us, cached, unguaranteed, miss_ppm, miss_us, load, *left]:
                queries, tokens, microbits = left
                return Admission(
                    delay_s=delay_us / 1e6,
                    expected_cached_tokens=cached,
                    unguaranteed_cached_tokens=unguaranteed,
                    miss_chance=miss_ppm / 1e6,
                    miss_delay_s=miss_us / 1e6,
                    load=load,
                    remaining=Amounts(queries, tokens, microbits),
                )
            case ["refused", *reason]:
                return _refusal(*reason)
        raise LedgerUnavailableError("the request was closed before its admission arrived")

    async def extend(
        self, request_id: str, wanted: Amounts, as_of_s: float | None = None
    ) -> Extension | None:
        args = {"id": request_id, "group_look": look_for_lua(GROUP_LOOK)}
        match await self._run("extend", args | vars(wanted) | as_of_args(as_of_s)):
            case ["extended", tokens, microbits]:
                return Extension(Amounts(1, tokens, microbits))
            case ["refused", tokens, microbits, *reason]:
                return Extension(Amounts(1, tokens, microbits), _refusal(*reason))
        return None

    async def settle(self, settlement: Settlement) -> int | None:
        args = {
            "id": settlement.request_id,
            "used": vars(settlement.used),
            "outcome": settlement.outcome,
            "causes": settlement.causes,
            "was_early": settlement.was_early,
            "billed": settlement.billed,
        } | as_of_args(settlement.as_of_s)
        if history := settlement.history:
            args["history"] = vars(history) | {"lifetime_us": _us(history.lifetime_s)}
        if tally := settlement.tally:
            args["tally"] = {"key": self._key_of("tally", tally.name), "counts": tally.counts}
        return cast(int | None, await self._run("settle", args))

    async def expire(self) -> None:
        """Charge in full every hold whose lease has run out."""
        while await self._run("expire", {"batch": _EXPIRE_BATCH}) == _EXPIRE_BATCH:
            pass

    async def remaining(self, tenant: Account, as_of_s: float | None = None) -> Amounts:
        args = account_args(self._key_of("tenant", tenant.name), tenant) | as_of_args(as_of_s)
        queries, tokens, microbits = await self._run("remaining", args)
        return Amounts(queries, tokens, microbits)

    def _admit_args(self, claim: Claim) -> dict[str, Any]:
        accounts = [account_args(self._key_of("tenant", claim.tenant.name), claim.tenant)]
        if claim.group:
            accounts.append(account_args(self._key_of("group", claim.group.name), claim.group))
        args = {
            "id": claim.request_id,
            "accounts": accounts,
            "hold": vars(claim.hold),
            "lease_us": _us(claim.lease_s),
            "facts": claim.facts,
        } | as_of_args(claim.as_of_s)
        if claim.tier != "default":
            args |= {"tier": claim.tier, "spared": claim.spared_microbits}
        if claim.usage_key:
            args["usage_key"] = json.dumps(claim.usage_key)
        if claim.pool:
            args["pool"] = f"@{claim.pool}"
        if claim.group and claim.prices_group:
            args |= {"group_look": look_for_lua(GROUP_LOOK), "group_retry_us": _us(_GROUP_RETRY_S)}
        if claim.prompt:
            args["prompt"] = vars(claim.prompt) | {
                "max_wait_us": _us(claim.prompt.max_wait_s),
                "burst_us": _us(claim.prompt.burst_s),
                "early_saving_us": _us(claim.prompt.early_saving_s),
                "early_microbits": EARLY_MICROBITS,
            }
        return args


def look_for_lua(look: Look[Any]) -> dict[str, Any]:
    return {"prices": dict(look.prices), "dearest": look.dearest}


def account_args(key: str, account: Account) -> dict[str, Any]:
    limits, per_us = vars(account.limits), _us(account.per_s)
    return {"key": key, "limits": limits, "per_us": per_us, "slots": account.slots}


def as_of_args(as_of_s: float | None) -> dict[str, Any]:
    return {} if as_of_s is None else {"as_of_us": _us(as_of_s)}


def _us(seconds: float) -> int:
    return round(seconds * 1e6)


def _refusal(bucket: str, by_group: int, wait_us: int) -> Refusal:
    resource = cast(Resource, "bits" if bucket == "microbits" else bucket)
    if wait_us < 0:
        return Refusal(resource, bool(by_group), None)
    # Any time that followed the shortfall would tell a member how much the others have spent.
    return Refusal(resource, bool(by_group), _GROUP_RETRY_S if by_group else wait_us / 1e6)
