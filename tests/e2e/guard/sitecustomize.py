"""On PYTHONPATH, makes each Python process note every host that it asks for, and refuse any
but loopback before a packet or a look-up is sent."""

import os
import sys

_LOG = os.environ["SORDINO_TEST_HOSTS_LOG"]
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


with open(_LOG, "a") as _log:  # noqa: PTH123
    _log.write(f"guarding {' '.join(sys.orig_argv[:3])}\n")
sys.addaudithook(_guard)
