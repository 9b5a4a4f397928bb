import asyncio

import numpy as np
import torch

from tests.replicas.models import (
    collect,
    make_request,
    random_prompt,
    reference_logits,
    start,
    together,
)


async def test_they_are_the_models_own_whatever_the_chunks_the_cache_and_the_mates(tiny):
    options = {"logprobs": 2, "scores_prompt": True, "repetition_penalty": 2}
    request = make_request(prompt := random_prompt(150), 3, **options)
    with start(tiny) as worker:
        first, *rest = alone = await collect(worker, request)
        assert await collect(worker, request) == alone
    with start(tiny, max_rows=7, kv_cache_tokens=256, speculation=True) as worker:
        mates = together(worker, [make_request(random_prompt(30, n), 90, f"{n}") for n in range(3)])
        assert (await asyncio.gather(mates, collect(worker, request)))[1] == alone
        assert worker.stats().preemptions
    scores = np.frombuffer(first.prompt_scores).reshape(149, 3, 2)
    expected = reference_logits(tiny, prompt)[:-1].log_softmax(1)
    assert (tuple(scores[:, 0, 0]), [each.prompt_scores for each in rest]) == (
        prompt[1:],
        [b""] * 2,
    )
    np.testing.assert_allclose(
        scores[..., 1], expected.gather(1, torch.tensor(scores[..., 0]).long()), atol=1e-3
    )
    assert scores[:, 1, 0].tolist() == expected.argmax(1).tolist()
