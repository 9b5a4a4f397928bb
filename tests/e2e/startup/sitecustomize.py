"""On PYTHONPATH, this runs as each Python process starts.

The machine may be busy. So an engine keeps its priority, or it would starve, and a
calibration does not wait for a quiet that may not come.

Packages that only the tests need are hidden. A user has none of them, and Ray and transformers
would spend a second on importing them.

Given SORDINO_TEST_HOSTS_LOG, the process also notes there every host that it asks for, and refuses
any but loopback before a packet or a look-up is sent.
"""

import gc
import os
import sys

import psutil

_LOG = os.environ.get("SORDINO_TEST_HOSTS_LOG")
_LOCAL = {None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", "::"}


def _guard(event, args):
    if event in ("socket.connect", "socket.sendto") and isinstance(args[1], tuple):
        host = args[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = args[0]
    else:
        return
    is_local = host in _LOCAL or host == os.uname().nodename
    with open(_LOG, "a") as log:  # noqa: PTH123
        log.write(f"{'local' if is_local else 'outside'} {host}\n")
    if not is_local:
        raise OSError(f"refused by the test: {host}")


sys.modules.update(dict.fromkeys(["accelerate", "chardet", "pandas", "pyarrow"]))
gc.set_threshold(50_000)  # collections take an eighth of an import's time
os.sched_setscheduler = lambda *_: None
psutil.cpu_percent = lambda *_, **__: 0.0

if _LOG:
    with open(_LOG, "a") as _log:  # noqa: PTH123
        _log.write(f"guarding {' '.join(sys.orig_argv[:3])}\n")
    sys.addaudithook(_guard)
