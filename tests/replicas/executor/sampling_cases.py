"""What sampling on a device is held to, both in Triton's interpreter and on a GPU."""

import itertools

import numpy as np
import torch

from sordino.replicas.executor.draws import Draw
from sordino.replicas.executor.sampling import choose
from sordino.replicas.protocol.sampling_params import SamplingParams


def mixed_step(every=1):
    """Mixes of settings, over logits with many ties, and rows that are not finite."""
    mixes = itertools.product(
        [0, 5e-324, 0.7, 2], [0, 1, 7, 2**70], [0.0, 0.613, 1.0], [None, 0, 3, 20], [0, 0.3, 1]
    )
    step = [
        Draw(
            SamplingParams(1, seed=n, temperature=heat, top_k=k, top_p=p, min_p=m, logprobs=listed),
            position=n,
            given=17 if n % 11 == 0 else -1,
        )
        for n, (heat, k, p, listed, m) in enumerate(mixes)
    ][::every]
    logits = torch.randn(len(step), 301, generator=torch.Generator().manual_seed(0))
    logits = (logits * 8).round() / 4  # both zeros occur
    logits[::2] += 30
    logits[1::4] -= 30
    logits[:, 5] = -torch.inf
    logits[2::5, 10:290] = -torch.inf  # as under a grammar, which leaves a tile with no weight
    logits[1, 9], logits[3, 2], logits[4] = torch.nan, torch.inf, -torch.inf
    return logits, step


def check_against_numpy(choose_on_device, device, every=1):
    logits, step = mixed_step(every)
    chosen = choose_on_device(logits.to(device), step)
    assert [n for n, each in enumerate(chosen) if each is None] == [1, 3, 4]
    for ours, expected in zip(chosen, choose(logits, step), strict=True):
        if ours:
            assert ours.token == expected.token
            np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=2e-6, rtol=0)
    assert choose_on_device(logits[:0].to(device), []) == []
