"""One OpenAI-compatible server. Of all that it sends, only text and why it ended go on."""

import asyncio
import hmac
import json
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

from sordino.replicas.protocol.sampling_params import UNSUPPORTED, SamplingParams

_BUSY = (429, 503)
_BUSY_PAUSES_S = (0.1, 0.25, 0.5, 1, 2, None)
_FAULTS = aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError, ValueError

Event = dict[str, Any]


class UpstreamError(RuntimeError):
    """Names only the kind of failure: the server's own words may quote a prompt."""


@dataclass(frozen=True)
class Address:
    url: str
    model: str
    stall_s: float
    prefix_cache: bool = True
    key: str | None = field(default=None, repr=False)


class Server:
    def __init__(self, address: Address) -> None:
        self.address = address
        self._session = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {address.key}"} if address.key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=5, sock_read=address.stall_s),
            # llama.cpp closes connections that it said it would keep.
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            cookie_jar=aiohttp.DummyCookieJar(),  # one tenant's cookie would go with another's call
        )

    async def events(
        self, prompt: tuple[int, ...], sampling: SamplingParams, salt: bytes
    ) -> AsyncGenerator[Event, None]:
        url = f"{self.address.url.rstrip('/')}/completions"
        body = self._body(prompt, sampling, salt)
        try:
            for pause_s in _BUSY_PAUSES_S:
                async with self._session.post(url, json=body, allow_redirects=False) as reply:
                    if reply.status == 200:
                        async for line in reply.content:
                            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                                yield _event(line[5:])
                        return
                    if reply.status not in _BUSY or pause_s is None:
                        raise UpstreamError(f"it answered {reply.status}")
                await asyncio.sleep(pause_s)
        except _FAULTS as error:
            raise UpstreamError(f"the call failed with {type(error).__name__}") from None

    async def close(self) -> None:
        await self._session.close()

    def _body(
        self, prompt: tuple[int, ...], sampling: SamplingParams, salt: bytes
    ) -> dict[str, Any]:
        """Every setting is stated, since each server has defaults of its own."""
        # The scope also keys the ledger's digests of prefixes, so it stays out of upstream logs.
        salt = hmac.digest(salt, b"upstream", "sha256")
        body: dict[str, Any] = {
            "model": self.address.model,
            "prompt": prompt,
            "cache_salt": salt.hex(),
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": sampling.max_tokens,
            **UNSUPPORTED,
            **sampling.options(),
            "top_k": sampling.top_k or -1,
            "seed": sampling.seed % 2**31,  # llama.cpp reads 32 bits, and all ones as "random"
        }
        if not self.address.prefix_cache:
            body["cache_prompt"] = False
        if sampling.json_schema:
            # Servers cache compiled grammars by their text, so each tenant's text is its own.
            schema = json.loads(sampling.json_schema) | {"$comment": salt.hex()}
            named = {"name": "answer", "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": named}
        return body


def text_of(event: Event) -> str:
    return "".join(choice["text"] for choice in event["choices"])


def _event(data: bytes) -> Event:
    match event := json.loads(data):
        case {"choices": []} | {"choices": [{"text": str()}]} if not event.get("error"):
            return dict(event)
    raise UpstreamError("it sent an error, or something else that is no completion")
