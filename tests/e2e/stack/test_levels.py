"""A pool's level, from the replica's load through Redis to the ingress and the tenant."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.e2e.helpers import http
from tests.e2e.stack.routes import grpc_client
from tests.server import PATIENCE_S, eventually


def test_a_burst_raises_the_level_which_every_tenant_sees_and_a_calm_lowers_it(service):
    def ask(number, repeats):
        with grpc_client(service, f"paced-{'ab'[number % 2]}") as client:
            return client.complete(f"{number} and so on," * repeats, max_tokens=24, ignore_eos=True)

    def highest_level_in_a_burst(repeats):
        """Watch until the burst has been served and the level is 0 again."""
        answers, seen = [pool.submit(ask, n, repeats) for n in range(16)], []
        deadline_s = time.monotonic() + PATIENCE_S
        while not all(each.done() for each in answers) or not seen or seen[-1]:
            assert time.monotonic() < deadline_s
            seen.append(watcher.isolation().levels.level)
            time.sleep(0.3)
        assert [each.result().usage.completion_tokens for each in answers] == [24] * 16
        return max(seen)

    with grpc_client(service, "paced-single") as watcher, ThreadPoolExecutor(16) as pool:
        # A quick machine may serve the smaller bursts at level 0.
        assert any(highest_level_in_a_burst(repeats) > 0 for repeats in (3, 12, 48, 192))


def test_a_pools_level_and_bits_are_in_a_live_scrape(service):
    url = service.ingresses[0].metrics_url
    series = [f'sordino_pool_{name}{{pool="paced"}}' for name in ("level", "bits_left_ratio")]
    assert eventually(lambda: all(each in http.get(url).text for each in series))
