"""A server that speaks OpenAI's protocol."""

import asyncio
import contextlib
import itertools
import json
import ssl
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp

from sordino.app.probe.errors import ProbeError, RejectedError, ThrottledError, quoted
from sordino.app.probe.targets import TIMEOUT_S, Answer, Arrival, Ask, Ping, Standing, credentials
from sordino.app.probe.transport import Transport

_REJECTIONS = {400, 404, 405, 422, 501}
_STALE_CONNECTIONS = 3
_WAYS = [
    *itertools.product(("completions", "chat/completions"), (True, False)),
    ("embeddings", False),
]


_T = TypeVar("_T")


class _ClosedError(ProbeError):
    """The connection failed before any reply came."""


class OpenAiTarget:
    """One tenant's HTTP connection."""

    def __init__(
        self, url: str, model: str, key: str, ca_file: Path | None = None, tenant: str | None = None
    ) -> None:
        self._url, self._model, self._key = url.rstrip("/"), model, key
        self._route, self._ignore_eos, self._is_sordino = _WAYS[0][0], True, False
        self._transport = Transport(url, ca_file)
        self._session = aiohttp.ClientSession(
            headers=credentials(key, tenant) | {"accept-encoding": "identity"},
            timeout=aiohttp.ClientTimeout(total=TIMEOUT_S),
            connector=aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=ca_file)),
        )

    async def negotiate(self) -> None:
        """Find a route that the server takes, and whether it takes `ignore_eos`.

        Some servers have only the chat route, and `ignore_eos` is an extension.
        """
        rejections = []
        for self._route, self._ignore_eos in _WAYS:
            try:
                await self.send(Ask("Hello"))
                return
            except RejectedError as rejection:
                rejections.append(rejection)
        raise rejections[0]

    async def send(self, ask: Ask) -> Answer:
        return await _on_a_live_connection(lambda: self._send(ask))

    async def ping(self, kind: Ping) -> None:
        await _on_a_live_connection(lambda: self._ping(kind))

    async def connection_times(self) -> dict[str, float | None]:
        return await self._transport.times()

    async def _send(self, ask: Ask) -> Answer:
        now = asyncio.get_running_loop().time
        route, body = self._route, self._body(ask)
        answer = Answer(now())
        async with self._call("POST", route, body) as response:
            answer.headers_s = now()
            if route == "embeddings":
                vector = (await response.json())["data"][0]["embedding"]
                answer.ended_s, answer.logprobs = now(), list(map(float, vector))
                return answer
            if ask.stream:
                lines = [(now(), line) async for line in response.content]
            else:
                lines = [(now(), b"data:" + await response.read())]
            answer.ended_s = now()
            for at_s, line in lines:
                event = line.removeprefix(b"data:").strip()
                if line.startswith(b"data:") and event != b"[DONE]":
                    self._note(answer, json.loads(event), at_s, len(line))
        if not answer.frames and answer.tokens is None:
            raise ProbeError(f"{self._url}/{route} sent no tokens and no usage.")
        return answer

    async def _ping(self, kind: Ping) -> None:
        calls = {
            "report": ("GET", "budget" if self._is_sordino else "models", None),
            "refusal": ("POST", self._route, {"model": self._model}),
            "health": ("GET", "../health", None),
        }
        async with self._call(*calls[kind], takes_refusals=True) as response:
            await response.read()

    async def standing(self) -> Standing | None:
        with contextlib.suppress(ProbeError):  # other servers have no such route
            async with self._call(
                "GET", f"isolation?model={quote(self._model, safe='')}"
            ) as response:
                report, self._is_sordino = await response.json(), True
                level = (report.get("levels") or {}).get("level")
                return Standing(
                    tenant=str(report["tenant"]),
                    pool=str(report["pool"]),
                    bounded=bool(report["bounded"]),
                    queries_per_hour=float(report["queries_per_hour"]),
                    frame_tokens=int(report.get("frame_tokens", 1)),
                    level=None if level is None else int(level),
                )
        return None

    async def close(self) -> None:
        await self._session.close()

    def _body(self, ask: Ask) -> dict[str, Any]:
        if self._route == "embeddings":
            return {"model": self._model, "input": ask.prompt, "truncate_prompt_tokens": -1}
        is_chat = self._route != "completions"
        body: dict[str, Any] = {
            "model": ask.model or self._model,
            "max_tokens": ask.max_tokens,
            "temperature": ask.temperature,
        }
        if is_chat:
            body["messages"] = [{"role": "user", "content": ask.prompt}]
        else:
            body["prompt"] = ask.prompt
        if ask.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if ask.logprobs:
            body |= {"logprobs": True, "top_logprobs": 1} if is_chat else {"logprobs": 1}
        return body | ({"ignore_eos": True} if self._ignore_eos else {})

    def _note(self, answer: Answer, event: Any, at_s: float, size: int) -> None:
        """Add one event of a reply to `answer`."""
        if event.get("error"):
            raise ProbeError(f"A stream ended with {quoted(str(event['error']), self._key)}.")
        if usage := event.get("usage"):
            answer.tokens = int(usage["completion_tokens"])
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            answer.cached_tokens = None if cached is None else int(cached)
            slips = (usage.get("leakage") or {}).get("slips")
            answer.slips = None if slips is None else int(slips)
        for choice in event["choices"][:1]:
            message = choice.get("delta") or choice.get("message") or {}
            text = choice.get("text") or message.get("content") or ""
            # Some servers announce the role at once, before the model has run.
            if text or "role" not in message:
                answer.frames.append(Arrival(at_s, size, str(text)))
            logprobs = choice.get("logprobs") or {}
            answer.logprobs += [float(each["logprob"]) for each in logprobs.get("content") or ()]
            answer.logprobs += map(float, logprobs.get("token_logprobs") or ())

    @contextlib.asynccontextmanager
    async def _call(
        self, method: str, route: str, body: object = None, takes_refusals: bool = False
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Make a request, and turn any failure into the probe's own error."""
        url, reply = f"{self._url}/{route}", None
        try:
            # A redirect would send the probe to a server that the operator did not name.
            async with self._session.request(
                method, url, json=body, allow_redirects=False
            ) as reply:
                # Another server may lack the route, or fail on a request with no prompt.
                if reply.status != 200 and (reply.status == 429 or not takes_refusals):
                    words = quoted(await reply.text(errors="replace"), self._key)
                    raise _refusal(f"{url} answered {reply.status}: {words}.", reply)
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            cause = quoted(str(error), self._key) if str(error) else f"none in {TIMEOUT_S} s"
            was_closed = reply is None and isinstance(error, aiohttp.ClientConnectionError)
            kind = _ClosedError if was_closed else ProbeError
            raise kind(f"No answer from {url}: {cause}.") from None
        except (ValueError, LookupError, TypeError, AttributeError):
            raise ProbeError(f"{url} did not answer in OpenAI's format.") from None


async def _on_a_live_connection(attempt: Callable[[], Awaitable[_T]]) -> _T:
    """Run `attempt`, and retry a few times if its connection turns out to be closed.

    Some servers close a connection that they said they would keep.
    """
    for _ in range(_STALE_CONNECTIONS):
        with contextlib.suppress(_ClosedError):
            return await attempt()
    return await attempt()


def _refusal(message: str, reply: aiohttp.ClientResponse) -> ProbeError:
    if reply.status == 429 and reply.headers.get("x-should-retry") != "false":
        return ThrottledError(message, _retry_after_s(reply.headers))
    return RejectedError(message) if reply.status in _REJECTIONS else ProbeError(message)


def _retry_after_s(headers: Mapping[str, str]) -> float:
    """Read `retry-after`, which holds seconds or a date. The default is one second."""
    value = headers.get("retry-after", "")
    with contextlib.suppress(ValueError):
        return max(0.0, float(value))
    with contextlib.suppress(ValueError):
        return max(0.0, parsedate_to_datetime(value).timestamp() - time.time())
    return 1.0
