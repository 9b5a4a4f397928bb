"""The stand-in on this process's threads, which spares a test the seconds that a program takes."""

import os
import sys
from itertools import takewhile
from pathlib import Path
from unittest.mock import patch

from aiohttp import web

from sordino.replicas.backends.upstream.server import UpstreamError
from tests.stand_in_vllm import api, arguments, core


class ThreadedVllm:
    """Takes the place of a `VllmProcess` that has a scheduler class.

    Of the command, only the variables that follow `env` count.
    """

    def __init__(self, launch, private, socket):
        settings = takewhile(lambda word: "=" in word, launch.command[1:])
        self._environment = launch.environment({}, private) | dict(w.split("=") for w in settings)
        words = launch.arguments(socket)[len(launch.command) :]
        self._args = arguments.parse(words, self._environment)
        self.status = self._stand_in = self._core = self._server = None

    async def wait_until_it_answers(self, server):
        package = self._args.scheduler_cls.partition(".")[0]
        folder = Path(self._environment["PYTHONPATH"])
        try:
            with (
                patch.dict(os.environ, self._environment),
                patch.object(sys, "path", [str(folder), *sys.path]),
            ):
                self._core = core.start(self._args, self._die)
        except ImportError as error:
            raise UpstreamError(f"it ended with status 1: {error}") from None
        finally:
            for name in [name for name in sys.modules if name.partition(".")[0] == package]:
                del sys.modules[name]
        self._stand_in = api.StandIn(self._args, self._core)
        self._server = web.AppRunner(self._stand_in.app(), shutdown_timeout=0)
        await self._server.setup()
        await web.UnixSite(self._server, self._args.uds).start()

    def begin_serving(self):
        """Do nothing, since it keeps no log."""

    def last_words(self):
        return ""

    async def end(self):
        if self._server:
            await self._server.cleanup()
            self._stand_in.engine.close()

    def _die(self):
        self.status = 1
        self._core.scheduler._replica.close()  # as the end of a process would
