import asyncio
from types import SimpleNamespace

import pytest

from sordino.app.launch.local_ray import configure_ray
from sordino.replicas.protocol.request import EngineRequest
from sordino.replicas.protocol.sampling_params import SamplingParams


@pytest.mark.parametrize("turns", range(1, 6))
async def test_a_caller_that_leaves_in_any_turn_of_the_loop_leaves_no_request_running(turns):
    configure_ray()
    from ray.serve.handle import DeploymentResponseGenerator

    from sordino.replicas.pool.client import PoolClient

    running = set()

    class RequestContext:
        def cancel(self):
            running.remove(self)

        async def __anext__(self):
            await asyncio.Event().wait()

    async def route():
        await asyncio.sleep(0)
        running.add(call := RequestContext())
        return call

    def remote(request):
        return DeploymentResponseGenerator(
            asyncio.create_task(route()),
            SimpleNamespace(request_id="r"),
            _is_router_running_in_separate_loop=False,
        )

    client = PoolClient(SimpleNamespace(options=lambda **_: SimpleNamespace(remote=remote)))
    caller = asyncio.create_task(
        anext(client.generate(EngineRequest("r", (1,), SamplingParams(1), "t", b"", "t")))
    )
    for _ in range(turns):
        await asyncio.sleep(0)
    caller.cancel()
    await asyncio.wait([caller])
    assert not running
