"""`sordino demo`: three tenants on the real stack, first unpaced and then paced."""

import asyncio
import itertools
import secrets
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from sordino.app.config.schema import Config
from sordino.app.launch.console import describe_pace, out, progress
from sordino.app.launch.local import local_machine
from sordino.app.launch.preflight import prepare
from sordino.client import AsyncClient, SordinoError
from sordino.metering.directory.keys import hash_key
from sordino.v1.inference_pb2 import Usage

_QUESTION = [{"role": "user", "content": "In one sentence, what does a mute do to a violin?"}]
_NAMES = ("alice", "bob", "carol")
_CAROLS_SHARE = 0.25
_ALICE_QUERIES = 5  # just enough for the unpaced tour
_WATCHED_TOKENS, _QUIET_TOKENS = 24, 4
_ADAPT_BITS = 2048
_STALL_BITS = 10**6  # so that a busy machine, which stalls often, never pauses the pool
_BARS = "▁▂▃▄▅▆▇█"


@dataclass(frozen=True)
class Watch:
    label: str
    gaps_ms: list[float]
    usage: Usage
    neighbour_ms: float = 0  # how long a busy neighbour's first request took


def demo(model: str) -> None:
    keys = {name: secrets.token_urlsafe(24) for name in _NAMES}
    with tempfile.TemporaryDirectory(prefix="sordino-demo-") as state_dir:
        progress(f"Finding the model {model}")
        unpaced = prepare(_config(model, state_dir, keys, "none"), Path.cwd())
        with local_machine(unpaced.config, progress) as redis_url:
            from sordino.app.launch.deploy import deployed  # imports Ray, only now configured

            with deployed(unpaced, redis_url, progress) as service:
                watches = asyncio.run(_unpaced_tour(service.grpc_address, keys))
                _heading("6. Bob again, with Alice behind the gate")
            paced = prepare(_config(model, state_dir, keys, "auto"), Path.cwd())
            with deployed(paced, redis_url, progress) as service:
                if pace := service.policies["shared"].pace:
                    out.print(f"Calibrated pace, at level 0: {describe_pace(pace)}")
                watches += asyncio.run(_paced_tour(service.grpc_address, keys))
                _heading("Alice's token gaps, on one scale")
                _show(watches)
                out.print(
                    "\nUnpaced, the charge is a flat estimate. Paced, Bob can move Alice's gaps "
                    "only by making a token slip, which her own\nbits pay for, or by raising the "
                    "pool's level, which the pool's bits pay for. The few milliseconds of spread "
                    "are\nmostly deliberate dither. A pace limits what Alice can learn of anyone, "
                    "and a reservation what anyone can learn of Carol.\n"
                )
    progress("Stopped")


def _config(model: str, state_dir: str, keys: dict[str, str], pace: str) -> Config:
    budget = {"queries": _ALICE_QUERIES} if pace == "none" else {}
    reservation = {"reserved_share": _CAROLS_SHARE} if pace == "none" else {}
    pool = {"stall_bits": _STALL_BITS} if pace == "none" else {"adapt_bits": _ADAPT_BITS}
    return Config.model_validate(
        {
            "model": model,
            "state_dir": state_dir,
            "listen": {"grpc_port": 0, "http_port": 0},
            "pools": {"shared": {"pace": pace, **pool}},
            "tenants": {
                "alice": {"key_sha256": hash_key(keys["alice"]), "budget": budget},
                "bob": {"key_sha256": hash_key(keys["bob"])},
                "carol": {"key_sha256": hash_key(keys["carol"]), **reservation},
            },
        }
    )


@asynccontextmanager
async def _tenants(
    address: str, keys: dict[str, str]
) -> AsyncIterator[tuple[AsyncClient, AsyncClient, AsyncClient]]:
    async with (
        AsyncClient(address, keys["alice"]) as alice,
        AsyncClient(address, keys["bob"]) as bob,
        AsyncClient(address, keys["carol"]) as carol,
    ):
        yield alice, bob, carol


async def _unpaced_tour(address: str, keys: dict[str, str]) -> list[Watch]:
    async with _tenants(address, keys) as (alice, bob, carol):
        _heading(f"1. Alice asks: {_QUESTION[0]['content']}")
        async for response in alice.generate(_QUESTION, max_tokens=48, temperature=0):
            out.print(response.text, end="")
        out.print(f"\n  Alice's first time:    {_cached(response.usage)}")

        _heading("2. Each tenant has its own cache")
        for label, client in (("Alice's repeat:", alice), ("Bob, the same prompt:", bob)):
            started_s = time.monotonic()
            response = await client.complete(_QUESTION, max_tokens=1)
            took_ms = 1000 * (time.monotonic() - started_s)
            out.print(f"  {label:<23}{_cached(response.usage)}, first token in {took_ms:.0f} ms")

        _heading("3. Yet without a pace, Alice's token gaps show when Bob is working")
        watches = await _watch_idle_and_busy("unpaced", alice, bob)
        _show(watches)

        _heading(f"4. Carol does the same work, but has a reserved_share of {_CAROLS_SHARE:g}")
        watches.append(await _watch_beside("unpaced, Carol busy", alice, carol))
        _show(watches)
        _, bobs, carols = (each.neighbour_ms for each in watches)
        out.print(
            "  Carol's share of each step is spent whether she uses it or not, so she can move "
            "Alice's gaps only by a stall, which\n  the pool pays for in bits. Her first request "
            f"took {carols:.0f} ms, and Bob's {bobs:.0f} ms."
        )

        _heading(f"5. Alice has now used her {_ALICE_QUERIES} queries")
        try:
            await alice.complete(_QUESTION, max_tokens=1)
            out.print("  She was served once more: her budget had begun to refill.")
        except SordinoError as refusal:
            out.print(f"  {refusal}")
        return watches


async def _paced_tour(address: str, keys: dict[str, str]) -> list[Watch]:
    async with _tenants(address, keys) as (alice, bob, _):
        return await _watch_idle_and_busy("paced", alice, bob)


async def _watch_idle_and_busy(label: str, alice: AsyncClient, bob: AsyncClient) -> list[Watch]:
    idle = await _watch(f"{label}, Bob idle", alice, asyncio.Event())
    return [idle, await _watch_beside(f"{label}, Bob busy", alice, bob)]


async def _watch_beside(label: str, alice: AsyncClient, neighbour: AsyncClient) -> Watch:
    """Time Alice's stream while a neighbour sends prompts, and wait for its first answer."""
    first = asyncio.create_task(_first_request_ms(neighbour, under_way := asyncio.Event()))
    rest = asyncio.create_task(_keep_busy(neighbour, after=first))
    try:
        watch = await _watch(label, alice, under_way)
        return replace(watch, neighbour_ms=await first)
    finally:
        first.cancel()
        rest.cancel()


async def _watch(label: str, client: AsyncClient, under_way: asyncio.Event) -> Watch:
    """Time the gaps of one stream, and set `under_way` after its first few tokens."""
    times_s = []
    async for response in client.generate("Once upon", max_tokens=_WATCHED_TOKENS, ignore_eos=True):
        times_s.append(time.monotonic())
        usage = response.usage
        if len(times_s) == _QUIET_TOKENS:
            under_way.set()
    return Watch(label, [1000 * (b - a) for a, b in itertools.pairwise(times_s)], usage)


async def _first_request_ms(client: AsyncClient, under_way: asyncio.Event) -> float:
    await under_way.wait()  # or a quick machine could fit Alice's whole answer into the first pause
    started_s = time.monotonic()
    await _send_a_prompt(client)
    return 1000 * (time.monotonic() - started_s)


async def _keep_busy(client: AsyncClient, after: Awaitable[float]) -> None:
    await after
    while True:
        await asyncio.sleep(0.3)
        await _send_a_prompt(client)


async def _send_a_prompt(client: AsyncClient) -> None:
    await client.complete(secrets.token_hex(80), max_tokens=1)


def _show(watches: list[Watch]) -> None:
    longest_ms = max(max(watch.gaps_ms) for watch in watches)
    for watch in watches:
        bars = "".join(_BARS[round(gap / longest_ms * (len(_BARS) - 1))] for gap in watch.gaps_ms)
        leakage = watch.usage.leakage
        out.print(
            f"  {watch.label:<21}{bars} {min(watch.gaps_ms):4.0f} to {max(watch.gaps_ms):4.0f} ms, "
            f"bits charged: {leakage.bits_charged:g} "
            + (f"(bounded, {leakage.slips} slips)" if leakage.bounded else "(not bounded)")
        )


def _cached(usage: Usage) -> str:
    return f"{usage.cached_tokens} of {usage.prompt_tokens} prompt tokens cached"


def _heading(text: str) -> None:
    out.print(f"\n{text}", style="bold")
