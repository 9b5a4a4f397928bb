"""What a request can fail alone, once its prompt's length and its pool are known."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import astuple, replace
from typing import Any

from sordino.app.inputs.structured_output import StructuredOutput
from sordino.app.protocol import limits
from sordino.app.protocol.errors import ApiError, Kind, context_exceeded, invalid
from sordino.app.protocol.request import Request
from sordino.app.tenancy.policy import TenantPolicy
from sordino.metering.bound.budget import Account, Amounts, Claim
from sordino.replicas.backends.base import Capabilities
from sordino.replicas.protocol.sampling_params import SamplingOptions, SamplingParams


def checked_sampling(
    request: Request,
    prompt_tokens: int,
    context_tokens: int,
    structure: StructuredOutput,
    defaults: Iterable[tuple[str, float]] = (),
) -> SamplingParams:
    """Return the sampling parameters for a request's replica.

    Whatever a replica might refuse is refused here, since a paced one has no way to say so.
    """
    room = context_tokens - prompt_tokens
    if room < 1:
        problem = f"has {prompt_tokens} tokens, which leaves no room for an answer"
        raise context_exceeded(request.text_field, problem, context_tokens)
    for field, tokens in (("max_tokens", request.max_tokens), ("min_tokens", request.min_tokens)):
        if tokens and tokens > room:
            problem = f"may be {room} at most, since the prompt takes {prompt_tokens} tokens"
            raise context_exceeded(field, problem, context_tokens)
    if (
        request.scores_prompt
        and prompt_tokens * (1 + (request.logprobs or 0)) > limits.PROMPT_LOGPROBS
    ):
        raise invalid(
            "echo", f"may give {limits.PROMPT_LOGPROBS} logprobs at most, alternatives included"
        )
    unstated: dict[str, Any] = {
        name: value for name, value in defaults if name not in request.model_fields_set
    }
    usual_tokens = min(unstated.pop("max_tokens", 0) or room, room)
    usual_tokens = max(usual_tokens, request.min_tokens)
    options = request.options() | unstated
    if options["top_p"] == 0:  # in the words that every backend takes
        options |= {"temperature": 0, "top_p": 1}
    # Without a grammar, the server is given the constraint in a notation of its own.
    constraint = None if structure.grammar else request.text_constraint
    return SamplingParams(
        # With 0, one is made and never shown: the gate needs a token to look for.
        max_tokens=usual_tokens if request.max_tokens is None else max(1, request.max_tokens),
        scores_prompt=request.scores_prompt,
        seed=secrets.randbits(63) if request.seed is None else request.seed,
        stop=tuple(request.stop),
        stop_token_ids=tuple(request.stop_token_ids),
        logit_bias=tuple(request.logit_bias.items()),
        grammar=structure.grammar,
        json_schema=structure.json_schema,
        gbnf=(constraint and constraint.portable_gbnf) or "",
        regex=(constraint and constraint.regex) or "",
        thoughts=structure.thoughts,
        spelled_controls=structure.spelled_controls,
        **options,
    )


def check_tier(request: Request, tenant: TenantPolicy) -> None:
    if request.tier not in tenant.tiers:
        message = f"service_tier: this tenant has {' and '.join(tenant.tiers)}, not {request.tier}"
        raise ApiError(Kind.FORBIDDEN, "tier_not_granted", message, field="service_tier")


def check_capabilities(request: Request, backend: Capabilities) -> None:
    if request.logprobs is not None and not backend.invariant:
        raise invalid("logprobs", "withheld, because in this pool they depend on other requests")
    if request.logprobs is not None and not backend.logprobs:
        raise invalid("logprobs", "this pool's engine gives none that can be passed on")
    if request.scores_prompt and not (backend.is_builtin and backend.scores_prompts):
        raise invalid("echo", "only the built-in engine gives a prompt's logprobs")
    if not (backend.grammars and backend.follows_schemas):
        _check_format_without_grammars(request, backend)
    check_options(request, backend)
    # Without ids, only the server can see a stop token, and SGLang's `ignore_eos` hides them all.
    if request.stop_token_ids and request.ignore_eos and not backend.logprobs:
        raise invalid("stop_token_ids", "with this pool's engine, cannot go with ignore_eos")


def check_options(options: SamplingOptions, backend: Capabilities) -> None:
    """Refuse a value that the engine would refuse or ignore, be it the caller's or a default."""
    if taken := backend.exceeded_range(options):
        if taken.least == taken.most:
            raise invalid(taken.name, "this pool's engine does not honour it")
        raise invalid(taken.name, f"this pool's engine takes from {taken.least} to {taken.most}")


def _check_format_without_grammars(request: Request, backend: Capabilities) -> None:
    field, options = request.format_field, request.structured_outputs
    if request.schema_wanted is not None:
        if request.may_call:
            raise invalid(field, "with this pool's engine, cannot go with tools")
        if not backend.follows_schemas:
            raise invalid(field, "this pool's engine does not enforce schemas")
        for name in ("disable_any_whitespace", "whitespace_pattern"):
            if options and getattr(options, name) not in (None, False):
                problem = "this pool's engine chooses JSON's white space itself"
                raise invalid(f"structured_outputs.{name}", problem)
    elif constraint := request.text_constraint:
        if not (backend.follows_gbnf if constraint.regex is None else backend.follows_regexes):
            raise invalid(field, "this pool's engine does not enforce it")
        if not (constraint.regex or constraint.portable_gbnf):
            raise invalid(
                field,
                "this pool's engine takes no empty regex, no Lark, no left recursion, and no "
                "repeat of more than 1000",
            )
    is_constrained = request.text_constraint or request.schema_wanted is not None
    has_strict_call = request.must_call and any(each.strict for each in request.may_call)
    if request.min_tokens and (is_constrained or has_strict_call):
        # Such a server may be left with no token to choose.
        raise invalid("min_tokens", "with this pool's engine, cannot go with a constrained answer")


def check_choices(request: Request, claim: Claim, other_tokens: Sequence[int] = ()) -> None:
    """Refuse a call whose choices could never be admitted together.

    Else each try would be charged for the choices that fit. If none does, the ledger says so.
    """
    if (count := request.choices) == 1:
        return
    field, which = ("prompt", "times n, ") if request.more_prompts else ("n", "")
    held = [claim.hold.tokens, *other_tokens]  # for each prompt
    claim = replace(claim, hold=replace(claim.hold, tokens=sum(held) // len(held)))
    problem = "each choice takes a slot, a query, and its own tokens and bits"
    if 0 < (most := _fitting(claim.hold, claim.tenant)) < count:
        raise invalid(field, f"{which}may be {most} at most: {problem}")
    if claim.group and 0 < _fitting(claim.hold, claim.group) < count:
        raise invalid(field, f"{which}is more than the budget group allows: {problem}")


def _fitting(hold: Amounts, account: Account) -> int:
    sizes = zip(astuple(account.limits), astuple(hold), strict=True)
    return min([account.slots, *(limit // held for limit, held in sizes if held)])
