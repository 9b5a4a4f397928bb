"""How a server under test can fail."""

from sordino.app.protocol.errors import SetupError


class ProbeError(SetupError):
    """The server failed or refused. The message may hold its words, but never a key."""


class StoppedError(ProbeError):
    """One channel's trials cannot go on, though the other channels' can."""


class RejectedError(StoppedError):
    """The server does not take this kind of request."""


class ThrottledError(ProbeError):
    """The server asked the probe to wait before it tries again."""

    def __init__(self, message: str, retry_after_s: float) -> None:
        super().__init__(message)
        self.retry_after_s = retry_after_s


def quoted(words: str, key: str) -> str:
    """Quote a server's words briefly and safely for a terminal, with the key hidden."""
    return repr(words.replace(key, "[key]")[:300])
