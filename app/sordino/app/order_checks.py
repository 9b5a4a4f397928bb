"""What a request can fail alone, once its prompt's length and its pool are known."""

import secrets
from dataclasses import astuple

from sordino.app.errors import invalid
from sordino.app.policy import PoolPolicy
from sordino.app.request import Request
from sordino.app.shaping import Shape
from sordino.metering.budget import Account, Amounts, Claim
from sordino.replicas.job import Sampling

DEFAULT_MAX_TOKENS = 1024


def checked_sampling(
    request: Request, prompt_tokens: int, context_tokens: int, pool: PoolPolicy, shape: Shape
) -> Sampling:
    """Refuses here whatever a replica might, since a paced replica has no way to say so."""
    room = context_tokens - prompt_tokens
    if room < 1:
        raise invalid(
            request.text_field,
            f"has {prompt_tokens} tokens, and the context holds {context_tokens}, answer included",
            "context_length_exceeded",
        )
    if request.max_tokens and request.max_tokens > room:
        raise invalid(
            "max_tokens",
            f"may be {room} at most: the prompt takes {prompt_tokens} of the context's "
            f"{context_tokens} tokens",
            "context_length_exceeded",
        )
    if request.logprobs is not None and not pool.invariant:
        raise invalid("logprobs", "withheld, because in this pool they depend on other requests")
    if pool.config.upstream:
        _check_for_upstream(request, pool)
    return Sampling(
        max_tokens=request.max_tokens or min(DEFAULT_MAX_TOKENS, room),
        seed=secrets.randbits(63) if request.seed is None else request.seed,
        temperature=request.temperature,
        top_p=request.top_p,
        top_k=max(request.top_k, 0),
        stop=tuple(request.stop),
        ignore_eos=request.ignore_eos,
        logprobs=request.logprobs,
        frequency_penalty=request.frequency_penalty,
        presence_penalty=request.presence_penalty,
        grammar=shape.grammar,
        json_schema=shape.json_schema,
    )


def _check_for_upstream(request: Request, pool: PoolPolicy) -> None:
    if request.logprobs is not None:
        raise invalid("logprobs", "an upstream pool gives none, since it cuts tokens anew")
    if request.tool_choice not in (None, "auto", "none"):
        raise invalid("tool_choice", "an upstream pool cannot force a call")
    if any(function.strict for function in request.may_call):
        raise invalid("tools", "an upstream pool cannot enforce `strict`")
    if request.response_format and request.response_format.type != "text":
        if request.may_call:
            raise invalid("response_format", "in an upstream pool, cannot go with tools")
        if not pool.follows_schemas:
            raise invalid("response_format", "this pool's upstream does not enforce schemas")


def check_choices(count: int, claim: Claim) -> None:
    """Else each try would be charged for the choices that fit. If none does, the ledger says so."""
    problem = "each choice takes a slot, a query, and its own tokens and bits"
    if 0 < (most := _fitting(claim.hold, claim.tenant)) < count:
        raise invalid("n", f"may be {most} at most: {problem}")
    if claim.group and 0 < _fitting(claim.hold, claim.group) < count:
        raise invalid("n", f"is more than the budget group allows: {problem}")


def _fitting(hold: Amounts, account: Account) -> int:
    sizes = zip(astuple(account.limits), astuple(hold), strict=True)
    return min([account.slots, *(limit // held for limit, held in sizes if held)])
