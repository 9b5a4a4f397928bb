import itertools

import numpy as np
import pytest
import torch

from sordino.replicas.executor.sampling import (
    Draw,
    choose,
    choose_on_device,
    log_softmax,
    most_likely,
    sample,
)
from sordino.replicas.protocol.sampling_params import SamplingParams

CHANCES = np.array([0.1, 0.4, 0.2, 0.3])
LOGITS = (np.log(CHANCES) + 30).astype(np.float32)


def draws(count=4000, **sampling):
    return [sample(LOGITS, SamplingParams(1, **sampling), position) for position in range(count)]


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 1e300}, [1, 1, 1, 1]),
        ({"top_k": 2}, [0, 4, 0, 3]),
        ({"top_k": 99}, CHANCES),
        ({"top_p": 0.75}, [0, 4, 2, 3]),
        ({"top_p": 0.5, "top_k": 2}, [0, 1, 0, 0]),
        ({"min_p": 0.6}, [0, 4, 0, 3]),
        ({"min_p": 1.0}, [0, 1, 0, 0]),
        ({"min_p": 0.6, "temperature": 0.5}, [0, 1, 0, 0]),
        ({"top_p": 0.0}, [0, 1, 0, 0]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 5e-324}, [0, 1, 0, 0]),
    ],
)
def test_frequencies(sampling, weights):
    seen = np.bincount(draws(**sampling), minlength=4) / 4000
    assert seen == pytest.approx(np.array(weights) / sum(weights), abs=0.03)
    assert list(seen > 0) == [weight > 0 for weight in weights]


def test_a_draw_depends_on_the_seed_and_position_alone():
    assert draws(50, seed=1) == draws(50, seed=1) != draws(50, seed=2)
    assert draws(50, seed=-1) == draws(50, seed=2**64 - 1)


def test_logprobs_and_alternatives():
    assert log_softmax(LOGITS) == pytest.approx(np.log(CHANCES), abs=1e-5)
    assert [most_likely(LOGITS, n) for n in (0, 2, 9)] == [[], [1, 3], [1, 3, 2, 0]]


def test_nan_is_an_error_and_not_a_token():
    with pytest.raises(FloatingPointError):
        sample(np.array([0, np.nan], np.float32), SamplingParams(1, temperature=0), 0)


DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]


def mixed_step():
    """Every mix of settings, over logits with many ties, and rows that are not finite."""
    mixes = itertools.product(
        [0, 5e-324, 0.7, 1e300], [0, 1, 7, 2**70], [0.0, 0.613, 1.0], [None, 0, 3, 999], [0, 0.3, 1]
    )
    step = [
        Draw(
            SamplingParams(1, seed=n, temperature=heat, top_k=k, top_p=p, min_p=m, logprobs=listed),
            n,
        )
        for n, (heat, k, p, listed, m) in enumerate(mixes)
    ]
    logits = torch.randn(len(step), 301, generator=torch.Generator().manual_seed(0))
    logits = (logits * 8).round() / 4 + 30
    logits[:, 5] = -torch.inf
    logits[::53, 9], logits[3::127, 2], logits[100] = torch.nan, torch.inf, -torch.inf
    return logits, step


@pytest.mark.parametrize("device", DEVICES)
def test_the_device_chooses_as_numpy_does(device):
    logits, step = mixed_step()
    chosen = choose_on_device(logits.to(device), step)
    for ours, expected in zip(chosen, choose(logits, step), strict=True):
        assert (ours and ours.token) == (expected and expected.token)
        if expected:
            np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-9, rtol=0)
    assert 0 < chosen.count(None) < 20
    assert choose_on_device(logits[:0].to(device), []) == []


@pytest.mark.parametrize("device", DEVICES)
def test_on_the_device_a_row_is_chosen_the_same_alone(device):
    logits, step = mixed_step()
    logits = logits.to(device)
    alone = [choose_on_device(logits[n : n + 1], [draw])[0] for n, draw in enumerate(step)]
    assert choose_on_device(logits, step) == alone


def test_the_device_is_read_once_a_step(monkeypatch):
    """Tensors on the meta device have no values, so any other look at one raises."""
    logits, step = mixed_step()
    reads = []
    monkeypatch.setattr(torch.Tensor, "tolist", lambda t: reads.append(t) or [[0, 0]] * len(t))
    choose(logits.to("meta"), step)
    assert len(reads) == 1
