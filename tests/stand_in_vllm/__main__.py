"""The stand-in as a program."""

import os
import subprocess
import sys
import time
from pathlib import Path

from aiohttp import web


def main():
    root = Path(__file__).parents[2]  # a replica passes on no PYTHONPATH
    sys.path[:0] = map(str, (root, root / "metering", root / "replicas"))
    from tests.stand_in_vllm import PAUSED, api, arguments, core

    args = arguments.parse(sys.argv[1:], os.environ)
    subprocess.Popen(["sleep", "1d"])  # vLLM's workers outlive its server too
    stand_in = api.StandIn(args, core.start(args, on_death=lambda: os._exit(1)))
    while (args.model / PAUSED).exists():
        time.sleep(0.1)
    web.run_app(stand_in.app(), path=args.uds, handler_cancellation=True, shutdown_timeout=0)


if __name__ == "__main__":
    main()
