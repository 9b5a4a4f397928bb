"""Runs vLLM on the CPU, or its stand-in, as a replica would."""

import asyncio
import contextlib
import os

import aiohttp
import psutil

from sordino.replicas.backends.vllm.launch import Launch
from sordino.replicas.backends.vllm.process import VllmProcess
from sordino.replicas.protocol.settings import EngineSettings

CONTEXT_TOKENS = 2048


def cpu_engine(command, *args):
    """A config's `engine`."""
    usual = "--dtype", "float32", "--enforce-eager", "--max-model-len", str(CONTEXT_TOKENS)
    command = ["env", "VLLM_CPU_KVCACHE_SPACE=2", *command]
    return {"backend": "vllm", "device": "cpu", "command": command, "args": [*usual, *args]}


@contextlib.asynccontextmanager
async def running_vllm(command, model, folder, *args):
    """Yields a session on its socket."""
    engine, socket = cpu_engine(command, *args), folder / "api"
    settings = EngineSettings(model, threads=psutil.cpu_count(), low_priority=True)
    launch = Launch(engine["command"], engine["args"], 0, CONTEXT_TOKENS, settings)
    process = VllmProcess(launch, folder, socket)
    try:
        connector = aiohttp.UnixConnector(str(socket), limit=0)
        async with aiohttp.ClientSession(connector=connector) as session:
            while not await _answers(session):
                assert process.status is None, process.last_words()
                await asyncio.sleep(0.2)
            yield session
    finally:
        await process.end()


async def _answers(session):
    with contextlib.suppress(aiohttp.ClientError):
        async with session.get("http://vllm/version") as reply:
            return reply.ok


def servers_among(processes):
    """Each vLLM's first process. Its guard has the same command line, under `sh`."""
    found = []
    for each in processes:
        with contextlib.suppress(psutil.Error, ProcessLookupError):
            words = each.cmdline()
            if "--uds" in words and words[0] != "sh" and each.pid == os.getpgid(each.pid):
                found.append(each)
    return found
