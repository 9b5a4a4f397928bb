"""Who gets a replica's slots for adapters, on a virtual clock."""

import asyncio
import random
from dataclasses import replace

import pytest

from sordino.replicas.backends.adapter_cache import IDLE_S, AdapterCache
from sordino.replicas.model.lora_config import AdapterError
from sordino.replicas.protocol.adapters import AdapterLimits, AdapterRef
from tests.replicas.adapters import limits_of, save_adapter, with_adapter
from tests.replicas.deadlines import due_in
from tests.replicas.models import collect, make_request, start
from tests.virtual_clock import now, run


class Replica(AdapterCache):
    """Its own backend, whose loads take a second, and whose requests take their `max_tokens`."""

    def __init__(self, slots):
        super().__init__(backend := self.Backend(slots), AdapterLimits(slots, 1, ()))
        self.backend = backend

    class Backend:
        def __init__(self, slots):
            self.slots, self.held, self.loads, self.requests = slots, set(), [], []

        def fault(self):
            return ""

        async def add_adapter(self, name, _pairs):
            assert name not in self.held
            self.held.add(name)
            self.loads.append(name)
            assert len(self.held) <= self.slots

        async def remove_adapter(self, name):
            await asyncio.sleep(0.5)
            self.held.remove(name)

        async def generate(self, request):
            self.requests.append(request)
            yield now()
            await asyncio.sleep(request.sampling.max_tokens)
            assert request.adapter is None or request.adapter.id in self.held

    async def _read(self, adapter):
        await asyncio.sleep(1)
        if adapter.id.endswith("!"):
            raise AdapterError("it is broken")

    async def call(self, name, at_s=0, takes_s=10, **fields):
        """When it started. The name's first letter is its party."""
        await asyncio.sleep(at_s)
        request = make_request([1], takes_s, name[:1] or "z")
        request = replace(request, adapter=AdapterRef(name, "", "") if name else None, **fields)
        return [each async for each in self.generate(request)].pop()


def play(slots, *calls):
    async def all_of_them():
        replica = Replica(slots)
        times = await asyncio.gather(
            *(replica.call(*each) for each in calls), return_exceptions=True
        )
        return times, replica.backend

    return run(all_of_them())


def test_one_load_serves_all_who_wait_and_the_least_recently_used_goes():
    calls = [
        ("a", 0),
        ("a", 0.5),
        ("b", 20),
        ("a", 40),
        ("c", 60),
        ("a", 80),
        ("b", 100),
        ("", 100),
    ]
    times, backend = play(2, *calls)
    assert times == [1, 1, 21, 40, 61, 80, 101, 100]
    assert backend.loads == ["a", "b", "c", "b"]


def test_a_party_with_many_adapters_leaves_room_for_a_newcomer():
    times, _ = play(5, *((f"a{n}", 0, 100) for n in range(8)), ("b", 5))
    assert (times[0], times[-1]) == (1, 6)
    assert max(times[:4]) < 100 < min(times[4:8])


def test_neither_a_long_stream_nor_adapters_that_are_never_idle_starve_newcomers():
    steady = [(name, at_s, 2) for name in "abc" for at_s in range(0, 60)]
    times, _ = play(4, ("x", 30, 2), ("y", 30, 2), ("l", 31, 2), ("l", 0, 300), *steady)
    assert 31 < min(times[:2]) <= max(times[:3]) < 35
    assert all(each < at_s + 10 for each, (_, at_s, _) in zip(times[4:], steady, strict=True))


def test_flex_work_holds_half_of_the_slots_at_most():
    async def started():
        replica = Replica(4)
        flex = [replica.call(name, 0, 300, tier="flex") for name in "abcd"]
        return await asyncio.gather(*flex, replica.call("e", 5), replica.call("f", 5))

    assert run(started()) == [1, 1, 302, 302, 6, 6]


def test_a_party_that_cycles_through_adapters_loads_for_a_quarter_of_the_time():
    async def cycle():
        replica = Replica(1)
        return [await replica.call(f"a{n}", takes_s=0) for n in range(50)]

    times = run(cycle())
    assert (times[:3], times[-1] - times[-11]) == ([1, 2, 3], 40)


def test_a_broken_adapter_fails_its_own_requests_and_keeps_no_slot():
    times, _ = play(1, ("a!", 0), ("a!", 0.5), ("b", 0.7))
    assert ([type(each) for each in times[:2]], times[2]) == ([AdapterError] * 2, 2)


def test_the_wait_comes_off_the_deadline_and_an_idle_adapter_is_dropped():
    async def held_over_time():
        replica = Replica(2)
        await replica.call("a", deadlines=due_in(3, 1, 1, 0, 1))
        assert replica.backend.requests[0].deadlines.first_due_s == 2
        await replica.call("a", IDLE_S - 1)
        await asyncio.sleep(IDLE_S - 1)
        assert (replica.backend.held, replica.backend.loads) == ({"a"}, ["a"])
        await asyncio.sleep(3)
        return replica.backend.held

    assert run(held_over_time()) == set()


@pytest.mark.parametrize("seed", range(20))
def test_whatever_is_cancelled_or_broken_all_others_end_and_nothing_is_left(seed):
    async def storm():
        replica, rng = Replica(1 + seed % 4), random.Random(seed)

        async def one():
            name = rng.choice("abc") + rng.choice("12!")
            call = replica.call(
                name, rng.uniform(0, 60), rng.randrange(4), tier=rng.choice(["flex", "default"])
            )
            try:
                await asyncio.wait_for(call, rng.choice([None, rng.uniform(0, 70)]))
            except TimeoutError:
                pass
            except AdapterError:
                assert name.endswith("!")

        await asyncio.gather(*(one() for _ in range(100)))
        await asyncio.sleep(2 * IDLE_S)
        assert replica.backend.loads
        return replica.backend.held, replica._slots.held, replica._has_slot, replica._removals

    assert not any(run(storm()))


async def test_files_that_changed_after_they_were_added_are_not_served(tiny, tmp_path):
    limits = limits_of(tiny)
    request = with_adapter(make_request([1, 2]), save_adapter(tiny, tmp_path), limits)
    save_adapter(tiny, tmp_path, seed=1)
    with start(tiny, adapters=limits) as worker:
        with pytest.raises(AdapterError, match="have changed since it was added"):
            await collect(cache := AdapterCache(worker, limits), request)
        save_adapter(tiny, tmp_path)
        assert len(await collect(cache, request)) == 8
