"""Chooses a request's encoder: its model's, or one that has learnt its adapter's chat template."""

import asyncio
import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from sordino.app.inputs.tenant_executor import TenantExecutor
from sordino.app.protocol.errors import invalid
from sordino.app.protocol.request import Request
from sordino.app.serving.pools import Encoder
from sordino.app.tenancy.policy import TenantPolicy
from sordino.app.tenancy.template_steps import allowing
from sordino.metering.directory.entries import AdapterChat

IDLE_S = 600  # then a template counts as forgotten
_KEPT_S = IDLE_S + 60  # longer, so that the instant at which it is really dropped never shows
_LEARNING_S, _LEARNING_CHARACTER_S = 0.25, 6e-5  # allowed for learning one: three times the usual
_MOST_LEARNING_STEPS = 1_000_000


class _Key(NamedTuple):
    tenant: str
    generation: str
    base: Encoder
    chat: AdapterChat


@dataclass
class _Learnt:
    encoder: asyncio.Task[Encoder | None]  # None: it cannot be learnt
    ready_s: float = math.inf  # when it counts as learnt, however long that really takes
    used_s: float = -math.inf  # the latest arrival of a request that needs it
    expiry: asyncio.TimerHandle | None = None


class AdapterEncoders:
    """Learns a template at its first use, on its tenant's own thread.

    No tenant shares a learnt template with another, or pushes another's out. So whether one must be
    learnt follows from its own tenant's past alone, and the time for that is fixed by its length.
    """

    def __init__(self) -> None:
        self._executor = TenantExecutor("learn")
        self._learnt: dict[_Key, _Learnt] = {}

    def allowance_s(
        self, base: Encoder, tenant: TenantPolicy, request: Request, arrival_s: float
    ) -> float:
        """Start to learn what the request needs, and return how much later it counts as arriving.

        Each that comes meanwhile is put off by as much, so that they keep their order.
        """
        if (key := _key_of(base, tenant, request)) is None:
            return 0
        learnt, learning_s = self._use(key), _learning_s(key.chat)
        if arrival_s >= learnt.used_s + IDLE_S:
            learnt.ready_s = arrival_s + learning_s
        learnt.used_s = max(learnt.used_s, arrival_s)
        return learning_s if arrival_s < learnt.ready_s else 0

    async def choose(self, base: Encoder, tenant: TenantPolicy, request: Request) -> Encoder:
        """Return the request's encoder, once its adapter's template has been learnt."""
        if (key := _key_of(base, tenant, request)) is None:
            return base
        learnt = self._use(key)
        if (encoder := await asyncio.shield(learnt.encoder)) is None:
            raise invalid("model", "this adapter's chat template cannot be served; send a prompt")
        return encoder

    def _use(self, key: _Key) -> _Learnt:
        if (learnt := self._learnt.get(key)) is None:
            learning = asyncio.create_task(self._executor.run(key.tenant, partial(_learn, key)))
            learnt = self._learnt[key] = _Learnt(learning)
        if learnt.expiry:
            learnt.expiry.cancel()
        learnt.expiry = asyncio.get_running_loop().call_later(_KEPT_S, self._learnt.pop, key)
        return learnt


def _key_of(base: Encoder, tenant: TenantPolicy, request: Request) -> _Key | None:
    chat = tenant.adapter.chat if tenant.adapter else None
    if chat and chat.templates and request.messages:
        return _Key(tenant.name, tenant.generation, base, chat)
    return None


def _learning_s(chat: AdapterChat) -> float:
    return _LEARNING_S + _LEARNING_CHARACTER_S * chat.template_characters


def _learn(key: _Key) -> Encoder | None:
    from sordino.app.tenancy.template_sandbox import ChatRenderer  # transformers is slow to load

    try:
        with allowing(_MOST_LEARNING_STEPS):
            return key.base.with_template(ChatRenderer(key.chat), key.chat.end_ids)
    except Exception:  # a tenant wrote it, so its samples can be anything
        return None
