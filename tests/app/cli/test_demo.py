import asyncio
from types import SimpleNamespace

from sordino.app.cli.service.demo import _watch_idle_and_busy


async def test_bob_works_between_two_of_alices_tokens_however_quick_they_are():
    happened = []

    async def generate(*_, max_tokens, **__):
        for _ in range(max_tokens):
            await asyncio.sleep(0)
            happened.append("token")
            yield SimpleNamespace(usage=None)

    async def complete(*_, **__):
        happened.append("bob")

    alice, bob = SimpleNamespace(generate=generate), SimpleNamespace(complete=complete)
    idle, busy = await _watch_idle_and_busy("", alice, bob)
    seen_when_busy = happened.index("bob") - (len(idle.gaps_ms) + 1)
    assert 2 <= seen_when_busy < len(busy.gaps_ms)
