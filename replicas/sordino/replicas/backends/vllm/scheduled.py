"""A vLLM that runs Sordino's scheduler class. To the rest, it is the built-in engine."""

import asyncio
import logging
import math
import shutil
import socket
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, aclosing
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Self

from sordino.replicas.backends.base import Capabilities
from sordino.replicas.backends.upstream.backend import ServedModel
from sordino.replicas.backends.upstream.server import Server, UpstreamError
from sordino.replicas.backends.upstream.synthetic import SyntheticCalls
from sordino.replicas.backends.upstream.token_ids import choices_of
from sordino.replicas.backends.vllm import class_checks, plugin
from sordino.replicas.backends.vllm.launch import PASSES_SOCKET, PLUGIN_PATH, Launch
from sordino.replicas.backends.vllm.passes import Passes, Text
from sordino.replicas.backends.vllm.process import VllmProcess
from sordino.replicas.backends.vllm.runner import VllmRunner
from sordino.replicas.backends.vllm.supervision import private_address
from sordino.replicas.engine.core import Engine
from sordino.replicas.engine.pass_runner import ModelFacts, extra_blocks
from sordino.replicas.engine.worker import EngineWorker
from sordino.replicas.model.adapter import Pairs
from sordino.replicas.model.text import Vocabulary
from sordino.replicas.protocol.outputs import Outputs
from sordino.replicas.protocol.request import BLOCK_TOKENS, EngineRequest
from sordino.replicas.protocol.settings import EngineSettings

_log = logging.getLogger(__name__)

_CHECK_S = 600  # its first passes may compile kernels
_SAMPLE_TOKENS = 256  # from which the compared prompt is drawn


class ScheduledVllmBackend(EngineWorker):
    def __init__(self, settings: EngineSettings, runner: VllmRunner, process: VllmProcess) -> None:
        """Block until the engine has started. `start` makes the arguments."""
        self._vllm, self._process = runner, process
        self._resources, self._is_invariant = AsyncExitStack(), False
        super().__init__(settings, runner)

    @classmethod
    async def start(cls, launch: Launch, model: ServedModel) -> Self:
        """Start vLLM with the class, and check it. If that fails, end it and say why."""
        async with AsyncExitStack() as resources:
            address = private_address()
            private = (api := Path(address.socket or "")).parent
            resources.callback(shutil.rmtree, private, ignore_errors=True)
            shutil.copytree(plugin.__path__[0], private / PLUGIN_PATH)
            with socket.create_server(str(private / PASSES_SOCKET), family=socket.AF_UNIX) as port:
                process = VllmProcess(launch, private, api)
                resources.push_async_callback(process.end)
                server = Server(address, model.eos_ids)
                resources.push_async_callback(server.close)
                await process.wait_until_it_answers(server)
                connection = _accept(port)
            resources.callback(_hang_up, connection)
            try:
                async with asyncio.timeout(_CHECK_S):
                    runner = await _checked_runner(launch, model, server, connection, private)
            except TimeoutError:
                raise UpstreamError(f"a pass did not end within {_CHECK_S} s") from None
            except UpstreamError:
                _log.info("vLLM's last words:\n%s", process.last_words())
                raise
            backend = await asyncio.to_thread(cls, launch.settings, runner, process)
            backend._resources = resources.pop_all()
        process.begin_serving()
        return backend

    async def capabilities(self) -> Capabilities:
        # A worker that takes no answers draws other random numbers after a failover.
        fingerprint = await self.check_invariance() if self._vllm.takes_answers else ""
        self._is_invariant = bool(fingerprint)
        return Capabilities(
            invariant=self._is_invariant,
            reproducible=self._is_invariant,
            fingerprint=fingerprint,
            scores_prompts=False,
        )

    def join(self, promised: Capabilities) -> None:
        """Do nothing: a replica that could not keep the promises has already been refused."""

    async def generate(self, request: EngineRequest) -> Outputs:
        """Decline a request once vLLM has failed, so that it waits for another replica."""
        if self.fault():
            return
        async with aclosing(super().generate(request)) as outputs:
            async for output in outputs:
                yield output

    async def hand_over_steps(
        self,
        prepare: Callable[[Engine], Callable[[], None]],
        on_stop: Callable[[Exception], None],
    ) -> None:
        """Go on a model clock. There, nobody's tokens may follow whether a slice had a pass."""
        if not self._is_invariant:
            self._vllm.order_each_pass_anew()
        await super().hand_over_steps(prepare, on_stop)

    async def add_adapter(self, adapter_id: str, pairs: Pairs) -> None:
        """Have vLLM load the adapter now, so that its party is charged for the time."""

        def load(_: object) -> None:
            # No step runs meanwhile, so nothing else would notice that vLLM hangs.
            self._step_ends_by_s = time.monotonic() + self._settings.hung_s
            try:
                self._vllm.try_a_pass(self._loras[adapter_id])
            finally:
                self._step_ends_by_s = math.inf

        await super().add_adapter(adapter_id, pairs)
        await self._call(load)

    def fault(self) -> str:
        return super().fault() or ("its vLLM ended" if self._process.status is not None else "")

    async def stop(self) -> None:
        if fault := self.fault():
            _log.error("vLLM is stopped, since %s\n%s", fault, self._process.last_words())
        await self._resources.aclose()  # which ends any pass that the engine's thread waits for
        await asyncio.to_thread(self.close)


def _accept(port: socket.socket) -> Connection:
    """Take the class's connection, which it has made by the time that vLLM answers."""
    port.setblocking(False)
    try:
        link, _ = port.accept()
    except BlockingIOError:
        raise UpstreamError("it did not load the class") from None
    link.setblocking(True)
    return Connection(link.detach())


def _hang_up(connection: Connection) -> None:
    """End the link for both sides. Unlike closing, that is safe while another thread reads."""
    with socket.fromfd(connection.fileno(), socket.AF_UNIX, socket.SOCK_STREAM) as link:
        link.shutdown(socket.SHUT_RDWR)


async def _checked_runner(
    launch: Launch, model: ServedModel, server: Server, connection: Connection, private: Path
) -> VllmRunner:
    settings, file = launch.settings, Path(model.folder, "tokenizer.json")
    facts = ModelFacts(file, model.vocab_size, frozenset(model.eos_ids), model.context_tokens)
    passes = await asyncio.to_thread(Passes, connection, facts, settings.max_rows)
    _check_its_cache(passes, launch)
    hardware = launch.hardware(await server.page("/version"))
    calls = SyntheticCalls(server, Vocabulary(file), model.context_tokens, settings.max_rows)
    prompt = class_checks.compared_prompt(
        calls.prompt(_SAMPLE_TOKENS, seed=0), passes.hello.block_tokens, model.context_tokens
    )
    compared = class_checks.COMPARED
    answer = await calls.ask(tuple(prompt), compared)
    expected = [each for event in answer.events for each in choices_of(event, compared.logprobs)]
    if len(expected) != compared.max_tokens:
        raise UpstreamError("its own scheduler gave no answer to compare with")

    def check() -> VllmRunner:
        runner = VllmRunner(passes, facts, settings, private)
        text = Text(prompt, len(prompt), compared, runner.bare)
        class_checks.check_answers(passes, text, expected, settings)
        class_checks.check_steering(passes, facts, runner.bare)
        if runner.trial:
            class_checks.check_adapters(passes, runner.bare, runner.trial)
        return runner

    runner = await asyncio.to_thread(check)
    runner.hardware = hardware
    return runner


def _check_its_cache(passes: Passes, launch: Launch) -> None:
    hello, settings = passes.hello, launch.settings
    if hello.unsuited:
        raise UpstreamError(hello.unsuited)
    if hello.block_tokens % BLOCK_TOKENS:
        raise UpstreamError(f"its block size is no multiple of {BLOCK_TOKENS}")
    tokens = (hello.blocks - extra_blocks(settings, hello.block_tokens)) * hello.block_tokens
    # A slice is rounded down to whole blocks, and must still hold what the front lets in.
    rounding = (hello.block_tokens - BLOCK_TOKENS) / min(launch.reserved_shares, default=math.inf)
    if tokens < (needed := settings.kv_cache_tokens + math.ceil(rounding)):
        raise UpstreamError(
            f"its cache has room for {tokens} tokens, and engine.kv_cache_tokens needs {needed}"
        )
