"""Watches one pass to learn what each layer asks of attention, and refuses what ours cannot do.

Configs spell windows in many ways. The rule from which the model would build its mask is exact,
and can be asked about positions far beyond the pass.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from sordino.replicas.model.checkpoint import UnsupportedModelError

_IMPLEMENTATION = "sordino_survey"
# Arguments that leave the result of eager attention as it is. The mask decides the window.
_HARMLESS = {"dropout", "sliding_window", "position_ids", "use_cache", "is_causal"}
_FEATURES = {"s_aux": "attention sinks", "sinks": "attention sinks", "softcap": "soft-capping"}


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


class Survey(NamedTuple):
    heads: Heads
    windows: tuple[int, ...]  # for each call of attention, in their order


class _Mask(NamedTuple):
    sees: Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]  # of (batch, head, query, key)


_calls: ContextVar[list[tuple[Heads, _Mask]]] = ContextVar("calls")


def survey(model: Any, context_tokens: int) -> Survey:
    """Run two tokens through the model, and return its heads and each layer's window."""
    calls: list[tuple[Heads, _Mask]] = []
    model.config._attn_implementation = _IMPLEMENTATION
    before = _calls.set(calls)
    try:
        model(input_ids=torch.zeros(1, 2, dtype=torch.int64, device=model.device), use_cache=False)
    finally:
        _calls.reset(before)
    if not calls:
        raise UnsupportedModelError("it bypasses transformers' attention interface")
    if len({heads for heads, _ in calls}) > 1:
        raise UnsupportedModelError("its layers differ in the number or size of their heads")
    masks = {mask for _, mask in calls}
    windows = {mask: _window(mask, context_tokens, model.device) for mask in masks}
    return Survey(calls[0][0], tuple(windows[mask] for _, mask in calls))


def _record(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    """Stand in for attention: note what one layer asks for, or refuse it."""
    if getattr(module, "sinks", None) is not None:
        raise UnsupportedModelError("its attention takes attention sinks")
    for name, option in options.items():
        if name not in _HARMLESS and option is not None and option is not False:
            raise UnsupportedModelError(f"its attention takes {_FEATURES.get(name, name)}")
    if not isinstance(attention_mask, _Mask):
        raise UnsupportedModelError("its attention has no causal mask, or a bias of its own")
    if key.shape != value.shape:
        raise UnsupportedModelError("its keys and values differ in size")
    _calls.get().append((Heads(query.shape[1], key.shape[1], key.shape[3]), attention_mask))
    return torch.zeros_like(query).transpose(1, 2).contiguous(), None


def _window(mask: _Mask, context_tokens: int, device: torch.device) -> int:
    """Find how many keys a query sees. Refuse a mask that is not causal or a sliding window."""
    keys = torch.arange(context_tokens, device=device)

    def seen_by(query: int) -> Tensor:
        return mask.sees(keys[0], keys[0], keys[query], keys).expand(context_tokens)

    last = context_tokens - 1
    window = int(seen_by(last).sum())
    for query in (0, min(window, last), last // 3, last // 2, last):
        if not torch.equal(seen_by(query), (query - window < keys) & (keys <= query)):
            raise UnsupportedModelError("its attention is neither causal nor a sliding window")
    return window


AttentionInterface.register(_IMPLEMENTATION, _record)
AttentionMaskInterface.register(_IMPLEMENTATION, lambda mask_function, **_: _Mask(mask_function))
