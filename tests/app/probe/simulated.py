"""A server on the virtual clock, in which each leak can be switched on alone."""

import asyncio
import random
import zlib

from sordino.app.probe.audit import audit_server
from sordino.app.probe.channels import channels
from sordino.app.probe.targets import Answer, Arrival
from sordino.app.probe.trials import Bench, Settings
from tests.virtual_clock import now, run

BLOCK_WORDS, CACHE_ENTRIES = 16, 6
ADAPTERS = {"observer_adapter": "own", "victim_adapters": ("a", "b")}


class Server:
    def __init__(self, *leaks, has_cache=True):
        self.leaks, self.has_cache = leaks, has_cache
        self.caches, self.running, self.adapter = {}, [], None
        self.requests = 0
        self.rng = random.Random(0)

    def admit(self, tenant):
        self.requests += 1

    def neighbours_words(self, tenant):
        return sum(words for owner, words in self.running if owner != tenant)

    def hit(self, tenant, words):
        shelf = self.caches.setdefault("all" if "eviction" in self.leaks else tenant, [])
        key = (tenant, words[:BLOCK_WORDS])
        was_cached = key in shelf
        if {"cache", "order"} & set(self.leaks):
            was_cached = any(key[1] == each for own in self.caches.values() for _, each in own)
        shelf[:] = [*shelf, key][-CACHE_ENTRIES:]
        return BLOCK_WORDS if self.has_cache and was_cached and len(words) > BLOCK_WORDS else 0

    async def pause(self, seconds):
        drift = 1 + now() / 300
        await asyncio.sleep((seconds + self.rng.expovariate(500)) * drift)


class Tenant:
    def __init__(self, server, name):
        self.server, self.name = server, name

    async def negotiate(self):
        pass

    async def standing(self):
        return None

    async def ping(self, _kind):
        self.server.admit(self.name)
        await self.server.pause(self._slowed_by("front"))

    async def connection_times(self):
        started_s = now()
        await self.server.pause(self._slowed_by("transport"))
        return {"connect_s": now() - started_s, "tls_s": None, "ping_s": None}

    async def send(self, ask):
        self.server.admit(self.name)
        self.server.running.append(entry := (self.name, len(ask.prompt.split())))
        try:
            return await self._answer(ask)
        finally:
            self.server.running.remove(entry)

    async def _answer(self, ask):
        server, words, answer = self.server, ask.prompt.split(), Answer(now(), now())
        answer.cached_tokens = server.hit(self.name, words)
        if "adapter" in server.leaks and ask.model not in (None, server.adapter):
            server.adapter = ask.model
            await server.pause(0.05)
        is_repeating = len(set(words)) < len(words) / 3
        await server.pause(0.05 + 0.002 * (len(words) - answer.cached_tokens))
        for n in range(ask.max_tokens):
            is_drafted = "speculation" in server.leaks and is_repeating and n % 3
            slowed_s = self._slowed_by("load") + self._slowed_by("activity")
            await server.pause(0 if is_drafted else 0.02 + slowed_s)
            text = words[2 + n] if is_repeating else "x" * server.rng.randint(1, 9)
            size = 100 + len(text) * ("size" in server.leaks)
            answer.frames.append(Arrival(now(), size, f" {text}"))
            logprob = -zlib.crc32(ask.prompt.encode()) / 2**32 - 1e-4 * self._slowed_by("values")
            answer.logprobs += [logprob] * ask.logprobs
        answer.ended_s, answer.tokens = now(), ask.max_tokens
        return answer

    def _slowed_by(self, leak):
        return 1e-4 * self.server.neighbours_words(self.name) * (leak in self.server.leaks)


def audit(server, *names, quota=None, **settings):
    settings = Settings(**{"prompt_words": 32} | ADAPTERS | settings)
    tenants = Tenant(server, "victim"), Tenant(server, "observer")
    bench = Bench(*tenants, settings, rng=random.Random(0))
    chosen = {name: channels(settings)[name] for name in names}
    return run(audit_server(bench, chosen, lambda *_: None, quota))
