"""One OpenAI-compatible server. Of all that it sends, only tokens and why they ended go on."""

import asyncio
import hmac
import json
import re
import secrets
from collections.abc import AsyncGenerator, AsyncIterator, Collection
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any

import aiohttp

from sordino.replicas.backends.upstream import stated_sizes
from sordino.replicas.protocol.sampling_params import MOST_LOGPROBS, SamplingOptions, SamplingParams
from sordino.replicas.protocol.tokens import FinishReason

_PAGE_S = 2
_BUSY, _REFUSED = (429, 503), (400, 413, 422)
_ABSENT = (301, 302, 307, 308, 401, 403, 404, 405, 501)  # a route that it lacks, or hides
_BUSY_PAUSES_S = (0.1, 0.25, 0.5, 1, 2, None)
_FAULTS = aiohttp.ClientError, aiohttp.http.HttpProcessingError, TimeoutError, ValueError

_MOST_LINE_BYTES = 2**23  # a first event repeats the prompt's ids
_MOST_REFUSAL_BYTES = 4096
# Words in a server's refusal, and the field of a client's request that each points to.
_FIELDS = {option.name: option.name for option in fields(SamplingOptions)} | {
    "logit_bias": "logit_bias",
    "stop_token_ids": "stop_token_ids",
    "regex": "structured_outputs",
    "ebnf": "structured_outputs",
    "repeat_penalty": "repetition_penalty",
    "max_tokens": "max_tokens",
    "context": "max_tokens",
    "response_format": "response_format",
    "schema": "response_format",
    "grammar": "response_format",
    "vocabulary": "prompt",
    "invalid tokens": "prompt",
    "Input length": "prompt",
    "prompt exceeds": "prompt",
}
_SETTING = re.compile("|".join(_FIELDS))

# OpenAI's, and llama.cpp's. They cannot both be sent, since SGLang wants the second as text.
SCHEMA_FIELDS = "response_format", "json_schema"

Event = dict[str, Any]
Prompt = tuple[int, ...] | str  # text only in the check of its tokenizer


class UpstreamError(RuntimeError):
    """Names only the kind of failure: the server's own words may quote a prompt."""


class StalledError(UpstreamError):
    """The server took a call, and then sent nothing for `stall_s`."""


class _BusyError(UpstreamError):
    """The server has no room for this call just now."""


class RefusedError(UpstreamError):
    """The server works, but finds fault with this call."""

    def __init__(self, status: int, words: str) -> None:
        """Keep of the server's `words` only the first setting that they name."""
        named = _SETTING.search(words)
        self.field = _FIELDS[named[0]] if named else ""
        super().__init__(f"it answered {status}" + (f", naming {named[0]}" if named else ""))


@dataclass(frozen=True)
class Address:
    url: str
    model: str
    stall_s: float
    prefix_cache: bool = True
    key: str | None = field(default=None, repr=False)
    socket: str | None = None  # a unix socket's path, in place of the URL's host


class Server:
    def __init__(self, address: Address, eos_ids: Collection[int] = ()) -> None:
        self.address, self._eos_ids = address, sorted(eos_ids)
        self.model = address.model  # what a request with no adapter asks for
        self.may_cache = address.prefix_cache  # the check of its cache may turn this off
        self.most_answer_tokens = 2**31  # a check lowers it if the server refuses to make more
        self.schema_field = SCHEMA_FIELDS[0]  # a check finds the one that the server reads
        self._now = asyncio.get_running_loop().time
        self.heard_s = self._now()  # when it last sent a token to anyone
        # llama.cpp closes connections that it said it would keep.
        options: dict[str, Any] = {"limit": 0, "force_close": True}
        self._session = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {address.key}"} if address.key else None,
            timeout=aiohttp.ClientTimeout(sock_connect=5, sock_read=address.stall_s),
            connector=aiohttp.UnixConnector(address.socket, **options)
            if address.socket
            else aiohttp.TCPConnector(**options),
            read_bufsize=_MOST_LINE_BYTES // 2,
            cookie_jar=aiohttp.DummyCookieJar(),  # one tenant's cookie would go with another's call
        )

    async def events(
        self, prompt: Prompt, sampling: SamplingParams, salt: bytes, adapter: str = ""
    ) -> AsyncGenerator[Event, None]:
        body = self._body(prompt, sampling, salt) | {"model": adapter or self.model}
        has_begun = False
        for pause_s in _BUSY_PAUSES_S:
            try:
                async with aclosing(self._stream(body)) as events:
                    async for event in events:
                        has_begun, self.heard_s = True, self._now()
                        yield event
                return
            except _BusyError:
                if has_begun or pause_s is None:
                    raise
            await asyncio.sleep(pause_s)

    async def _stream(self, body: dict[str, Any]) -> AsyncGenerator[Event, None]:
        async with self._reply("completions", body) as reply:
            async for line in reply.content:
                if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                    yield _event(line[5:])

    @asynccontextmanager
    async def _reply(self, route: str, body: object) -> AsyncIterator[aiohttp.ClientResponse]:
        """Post a call, again while the server is busy. Any failure is named only by its kind."""
        url = f"{self.address.url.rstrip('/')}/{route}"
        try:
            for pause_s in _BUSY_PAUSES_S:
                async with self._session.post(url, json=body, allow_redirects=False) as reply:
                    if reply.status == 200:
                        yield reply
                        return
                    if reply.status in _REFUSED:
                        words = await reply.content.read(_MOST_REFUSAL_BYTES)
                        raise RefusedError(reply.status, words.decode(errors="replace"))
                    if reply.status not in _BUSY or pause_s is None:
                        raise UpstreamError(f"it answered {reply.status}")
                await asyncio.sleep(pause_s)
        except aiohttp.SocketTimeoutError:
            raise StalledError(f"it sent nothing for {self.address.stall_s:g} s") from None
        except _FAULTS as error:
            raise UpstreamError(f"the call failed with {type(error).__name__}") from None

    async def page(self, path: str) -> str:
        """Return one of the pages that a server may have beside `/v1`, or nothing."""
        url = self.address.url.removesuffix("/v1") + path
        with suppress(*_FAULTS):
            async with (
                asyncio.timeout(_PAGE_S),
                self._session.get(url, allow_redirects=False) as reply,
            ):
                return await reply.text() if reply.status == 200 else ""
        return ""

    async def post(self, route: str, **body: str) -> None:
        try:
            async with self._session.post(f"{self.address.url}/{route}", json=body) as reply:
                if reply.status != 200:
                    raise UpstreamError(f"it answered {reply.status} to {route}")
        except _FAULTS as error:
            raise UpstreamError(f"{route} failed with {type(error).__name__}") from None

    async def kv_cache_tokens(self) -> int | None:
        return await stated_sizes.kv_cache_tokens(self.page)

    async def context_tokens(self) -> int | None:
        """Return the context that the server states. It raises if the server is too busy to say."""
        return await stated_sizes.context_tokens(partial(self._optional, "GET"))

    async def detokenize(self, tokens: list[int]) -> str | None:
        """Return the server's text for tokens, or None if it gives none.

        It asks by the route that vLLM, llama.cpp and SGLang have.
        """
        body = {"model": self.model, "tokens": tokens}
        with suppress(ValueError, UpstreamError):
            match json.loads(await self._optional("POST", "/detokenize", body)):
                case {"prompt": str(text)} | {"content": str(text)} | {"text": str(text)}:
                    return text
        return None

    async def close(self) -> None:
        await self._session.close()

    async def _optional(self, method: str, path: str, body: object = None) -> str:
        """Call a route that a server may lack, and then returns nothing."""
        url = self.address.url.removesuffix("/v1") + path
        try:
            async with self._session.request(
                method, url, json=body, allow_redirects=False
            ) as reply:
                if reply.status == 200:
                    return await reply.text()
                if reply.status in _ABSENT:
                    return ""
                raise UpstreamError(f"it answered {reply.status} to {path}")
        except _FAULTS as error:
            raise UpstreamError(f"{path} failed with {type(error).__name__}") from None

    def _body(self, prompt: Prompt, sampling: SamplingParams, salt: bytes) -> dict[str, Any]:
        """Build a call's body.

        Every setting is stated, since each server has defaults of its own.
        """
        # The scope also keys the ledger's digests of prefixes, so it stays out of upstream logs.
        salt = hmac.digest(salt, b"upstream", "sha256")
        if not self.may_cache:
            salt = secrets.token_bytes(32)  # vLLM has no switch, but can then find no hit
        max_tokens = min(sampling.max_tokens, self.most_answer_tokens)
        end_ids = [] if sampling.ignore_eos else [*self._eos_ids, *sampling.end_ids]
        body: dict[str, Any] = {
            "prompt": prompt,
            "cache_salt": salt.hex(),
            "stream": True,
            "stream_options": {"include_usage": True},
            "max_tokens": max_tokens,
            "return_token_ids": True,
            "stop_token_ids": [*end_ids, *sampling.stop_token_ids],
            **sampling.options(),
            "min_tokens": min(sampling.min_tokens, max_tokens),
            "top_k": sampling.top_k or -1,
            "seed": sampling.seed % 2**31,  # llama.cpp reads 32 bits, and all ones as "random"
        }
        if not self.may_cache:
            body["cache_prompt"] = False
        if not sampling.min_tokens:  # which a server that lacks it might refuse
            del body["min_tokens"]
        if sampling.logit_bias:
            body["logit_bias"] = {str(token): bias for token, bias in sampling.logit_bias}
        if sampling.repetition_penalty != 1:  # by llama.cpp's names
            body |= {"repeat_penalty": sampling.repetition_penalty, "repeat_last_n": -1}
        if sampling.spelled_controls:  # or llama.cpp drops them from its text
            body["preserved_tokens"] = sampling.spelled_controls
        if sampling.logprobs is not None:
            # vLLM lists the most that anyone in a batch asks for, and breaks ties by that number.
            body |= {"logprobs": MOST_LOGPROBS, "return_tokens_as_token_ids": True}
        return body | _constraint_fields(sampling, salt.hex(), self.schema_field)


def _constraint_fields(sampling: SamplingParams, salt: str, schema_field: str) -> dict[str, Any]:
    """Return the fields that ask a server for a constraint.

    Servers cache compiled grammars by their text, so the salt makes each tenant's its own.
    """
    if sampling.grammar:
        return {"structured_outputs": {"grammar": f"{sampling.grammar}\n// {salt}"}}
    if sampling.json_schema:
        schema = json.loads(sampling.json_schema) | {"$comment": salt}
        if schema_field == "json_schema":
            return {"json_schema": schema}
        named = {"name": "answer", "schema": schema}
        return {"response_format": {"type": "json_schema", "json_schema": named}}
    if sampling.gbnf:  # by the names of vLLM, SGLang and llama.cpp
        gbnf = f"{sampling.gbnf}\n# {salt}\n"
        return {"structured_outputs": {"grammar": gbnf}, "ebnf": gbnf, "grammar": gbnf}
    if sampling.regex:  # by those of vLLM and SGLang. A group that comes no times is a comment
        regex = f"(?:{salt}){{0}}(?:{_unanchored(sampling.regex)})"
        return {"structured_outputs": {"regex": regex}, "regex": regex}
    return {}


def _unanchored(regex: str) -> str:
    """Drop the anchors at its ends, which some servers take nowhere else. It matches all anyway."""
    inner = regex.removeprefix("^")
    rest = inner.removesuffix("$")
    is_escaped = (len(rest) - len(rest.rstrip("\\"))) % 2 == 1
    return inner if is_escaped else rest


def text_of(event: Event) -> str:
    return "".join(choice["text"] for choice in event["choices"])


def finish_reason_of(event: Event) -> FinishReason | None:
    reason: FinishReason | None = (
        event["choices"][0].get("finish_reason") if event["choices"] else None
    )
    if reason not in (None, "stop", "length"):
        raise UpstreamError("it gave up on the answer")
    return reason


def cached_tokens_of(event: Event) -> int | None:
    match event:
        case {"usage": {"prompt_tokens_details": {"cached_tokens": int(cached)}}}:
            return cached
    return None


def prompt_tokens_of(event: Event) -> int | None:
    match event:
        case {"usage": {"prompt_tokens": int(count)}}:
            return count
    return None


def _event(data: bytes) -> Event:
    match event := json.loads(data):
        case {"choices": []} | {"choices": [{"text": str()}]} if not event.get("error"):
            return dict(event)
        case {"error": {"code": int(status)} as error} if status in _REFUSED:
            # vLLM and SGLang find some faults only once they have sent their headers.
            raise RefusedError(status, str(error)[:_MOST_REFUSAL_BYTES])
        case {"error": {"code": int(status)}} if status in _BUSY:  # SGLang's queue is full
            raise _BusyError(f"it answered {status}")
    raise UpstreamError("it sent an error, or something else that is no completion")
