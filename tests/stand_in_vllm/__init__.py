"""`vllm serve`, as far as Sordino uses it, over the built-in engine.

Given `--vllm`, tests/e2e/test_vllm.py runs on a real one, and compares their events.

While a file named `paused` lies in the model's folder, an answer stops after its first few tokens,
and a new server does not begin to listen. So a test can act at those points, on any machine.

Given `--scheduler-cls`, it loads that class and executes what the class schedules. `--flaw` makes
it go wrong in one of the ways that a replica's checks must find.
"""

import sys
from pathlib import Path

# Without -P, this folder's modules would hide others.
COMMAND = [sys.executable, "-P", str(Path(__file__).with_name("__main__.py"))]
KV_CACHE_TOKENS = 8192
PAUSED, TOKENS_BEFORE_A_PAUSE = "paused", 8
