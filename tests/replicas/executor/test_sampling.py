import numpy as np
import pytest

from sordino.replicas.executor.sampling import log_softmax, most_likely, sample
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
@pytest.mark.slow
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
