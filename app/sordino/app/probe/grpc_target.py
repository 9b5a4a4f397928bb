"""A Sordino server, over gRPC."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub

from sordino.app.probe.errors import ProbeError, RejectedError, ThrottledError, quoted
from sordino.app.probe.targets import TIMEOUT_S, Answer, Arrival, Ask, Ping, Standing, credentials
from sordino.app.probe.transport import Transport
from sordino.client import SordinoError
from sordino.client.errors import translated_errors
from sordino.v1 import inference_pb2 as pb
from sordino.v1.inference_pb2_grpc import InferenceServiceStub


class GrpcTarget:
    """One tenant's gRPC connection.

    It uses the stub, because the client does not say when the headers came.
    """

    def __init__(
        self,
        address: str,
        model: str,
        key: str,
        tls: bool = False,
        ca_file: Path | None = None,
        tenant: str | None = None,
    ) -> None:
        self._address, self._model, self._key = address, model, key
        # Without this option, both tenants would share one connection.
        options = [("grpc.use_local_subchannel_pool", 1)]
        if tls:
            trust = grpc.ssl_channel_credentials(ca_file.read_bytes() if ca_file else None)
            self._channel = grpc.aio.secure_channel(address, trust, options)
        else:
            self._channel = grpc.aio.insecure_channel(address, options)
        self._transport = Transport(f"{'grpcs' if tls else 'grpc'}://{address}", ca_file)
        self._stub = InferenceServiceStub(self._channel)
        self._metadata, self._embeds = tuple(credentials(key, tenant).items()), False

    async def negotiate(self) -> None:
        """Find out whether the model generates or embeds."""
        try:
            await self.send(Ask("Hello"))
        except RejectedError as rejection:
            self._embeds = True
            try:
                await self.send(Ask("Hello"))
            except RejectedError:
                raise rejection from None

    async def send(self, ask: Ask) -> Answer:
        if self._embeds:
            return await self._embed(ask)
        now = asyncio.get_running_loop().time
        sampling = pb.Sampling(
            max_tokens=ask.max_tokens,
            temperature=ask.temperature,
            ignore_eos=True,
            logprobs=0 if ask.logprobs else None,
        )
        request = pb.GenerateRequest(
            model=ask.model or self._model, prompt=ask.prompt, sampling=sampling
        )
        answer = Answer(now())
        with self._errors():
            if ask.stream:
                call = self._stub.Generate(request, timeout=TIMEOUT_S, metadata=self._metadata)
                await call.initial_metadata()
                answer.headers_s = now()
                responses = [(now(), response) async for response in call]
            else:
                whole = await self._stub.Complete(
                    request, timeout=TIMEOUT_S, metadata=self._metadata
                )
                responses = [(now(), whole)]
        answer.ended_s = now()
        for at_s, response in responses:
            answer.frames.append(Arrival(at_s, response.ByteSize(), response.text))
            answer.logprobs += [each.chosen.logprob for each in response.logprobs]
            answer.tokens = response.usage.completion_tokens
            answer.cached_tokens = response.usage.cached_tokens
            answer.slips = response.usage.leakage.slips
        return answer

    async def _embed(self, ask: Ask) -> Answer:
        request = pb.EmbedRequest(model=self._model, input=[ask.prompt], truncate_prompt_tokens=-1)
        now = asyncio.get_running_loop().time
        answer = Answer(now())
        with self._errors():
            reply = await self._stub.Embed(request, timeout=TIMEOUT_S, metadata=self._metadata)
        answer.ended_s, answer.logprobs = now(), list(reply.embeddings[0].values)
        return answer

    async def ping(self, kind: Ping) -> None:
        options: dict[str, Any] = {"timeout": TIMEOUT_S, "metadata": self._metadata}
        with suppress(RejectedError), self._errors():
            if kind == "report":
                await self._stub.GetBudget(pb.GetBudgetRequest(), **options)
            elif kind == "refusal":
                await self._stub.Complete(pb.GenerateRequest(model=self._model), **options)
            else:
                await HealthStub(self._channel).Check(HealthCheckRequest(), **options)

    async def connection_times(self) -> dict[str, float | None]:
        return await self._transport.times()

    async def standing(self) -> Standing:
        with self._errors():
            report = await self._stub.GetIsolation(
                pb.GetIsolationRequest(model=self._model),
                timeout=TIMEOUT_S,
                metadata=self._metadata,
            )
        return Standing(
            tenant=report.tenant,
            pool=report.pool,
            bounded=report.bounded,
            queries_per_hour=report.queries_per_hour,
            frame_tokens=report.frame_tokens or 1,
            level=report.levels.level if report.levels.HasField("level") else None,
        )

    async def close(self) -> None:
        await self._channel.close()

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Turn a failed call into the probe's own error."""
        try:
            with translated_errors():
                yield
        except SordinoError as error:
            message = f"{self._address} answered {quoted(str(error), self._key)}."
            if error.retry_after_s is not None:
                raise ThrottledError(message, error.retry_after_s) from None
            if error.code is grpc.StatusCode.INVALID_ARGUMENT:
                raise RejectedError(message) from None
            raise ProbeError(message) from None
