"""Checks the request fields that name tokens against the model's vocabulary."""

from collections.abc import Set

from sordino.app.protocol.errors import invalid
from sordino.app.protocol.request import Request


def check_token_options(request: Request, vocab_size: int, control_ids: Set[int]) -> None:
    named = {"logit_bias": request.logit_bias, "stop_token_ids": request.stop_token_ids}
    for field, ids in named.items():
        if max(ids, default=0) >= vocab_size:
            raise invalid(
                field, f"has an id outside the vocabulary, whose last is {vocab_size - 1}"
            )
    if request.schema_wanted is not None and not control_ids >= set(request.stop_token_ids):
        raise invalid(
            "stop_token_ids",
            f"with {request.format_field}, may name only control tokens: others would cut the JSON",
        )
