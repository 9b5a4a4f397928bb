"""The arithmetic of sampling, for all the rows of a step at once and without leaving the device.

Weights are whole numbers. A GPU orders a sum by the batch's shape, and only exact sums hide that.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Rule(NamedTuple):
    temperature: float
    top_k: int  # at least 1, at most the vocabulary
    top_p: float
    uniform: float  # in (0, 1]


def draw_tokens(logits: Tensor, rules: list[Rule], listed: int | None) -> Tensor:
    """For each row: its token, or NaN if its logits are not finite. With `listed`, that many most
    likely tokens follow, and then the logprobs of all those.
    """
    columns = torch.tensor(rules, dtype=torch.float64).to(logits.device)
    temperature, top_k, top_p, uniform = columns.T.contiguous()[:, :, None]
    peak, tokens = logits.max(dim=1, keepdim=True)
    finite = peak.isfinite()
    samples = any(rule.temperature for rule in rules)
    if not samples and listed is None:
        return torch.where(finite, tokens.double(), torch.nan)

    shifted = torch.where(finite, logits.double() - peak.double(), 0.0)
    cuts = any(r.temperature and (r.top_k < logits.shape[1] or r.top_p < 1) for r in rules)
    order = logits.argsort(dim=1, descending=True, stable=True) if cuts or listed else tokens
    if samples:
        weights = _weights(shifted / torch.where(temperature > 0, temperature, 1.0))
        if cuts:  # these leave alone a row that asks for none
            weights *= shifted >= shifted.gather(1, order.gather(1, top_k.long() - 1))
            descending = weights.gather(1, order)
            least = descending.gather(1, _reaching(descending, top_p))
            weights *= (weights >= least) | (top_p >= 1)
        tokens = torch.where(temperature > 0, _reaching(weights, uniform), tokens)
    if listed is None:
        return torch.where(finite, tokens.double(), torch.nan)

    ids = torch.cat([tokens, order[:, :listed]], dim=1)
    log_total = (_weights(shifted).sum(dim=1, keepdim=True).double() / _unit(shifted)).log()
    results = torch.cat([ids.double(), shifted.gather(1, ids) - log_total], dim=1)
    return torch.where(finite, results, torch.nan)


def _unit(rows: Tensor) -> float:
    """The best token's weight: as large as lets a row's sum fit in 63 bits."""
    return 2.0 ** (62 - rows.shape[1].bit_length())


def _weights(exponents: Tensor) -> Tensor:
    return exponents.exp().nan_to_num_(0.0).mul_(_unit(exponents)).round_().long()


def _reaching(weights: Tensor, part: Tensor) -> Tensor:
    """The first index at which each row's running sum reaches that part of its total."""
    mass = weights.cumsum(dim=1)
    total = mass[:, -1:]
    return torch.searchsorted(mass, (part * total).ceil().long().clamp_(min=1).minimum(total))
