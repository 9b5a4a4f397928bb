"""`sordino reload`, and the part of `sordino serve` that answers it and SIGHUP."""

import os
import threading
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sordino.app.config.loading import load_config
from sordino.app.config.schema import Config
from sordino.app.launch.console import err, out, warn_of_open_channels
from sordino.app.launch.control import Message, ask
from sordino.app.protocol.errors import SetupError, log_failure
from sordino.metering.bound.budget import LedgerUnavailableError
from sordino.metering.log.keyring import KeyringError

if TYPE_CHECKING:
    from sordino.app.launch.deploy import RunningService

_NAMED = 20


def reload(
    path: Annotated[Path | None, typer.Argument(metavar="CONFIG", show_default=False)] = None,
    config: Annotated[Path | None, typer.Option(help="The same as CONFIG.")] = None,
) -> None:
    """Apply a changed config to the running `sordino serve`, as SIGHUP does. All of it, or none."""
    if not (path := path or config):
        raise SetupError("Name the config: sordino reload CONFIG.")
    new = load_config(path)
    names = {each.key_env for each in new.credentials.values() if each.key_env}
    keys = {name: os.environ[name] for name in names if os.environ.get(name)}
    answer = ask(new.state_dir, {"path": str(path.absolute()), "keys": keys})
    if "error" in answer:
        raise SetupError(answer["error"])
    out.print(answer["done"])


class Reloader:
    def __init__(self, path: Path, config: Config, service: "RunningService") -> None:
        self.service, self._config, self._path = service, config, path.absolute()
        self._environ, self._one_at_a_time = dict(os.environ), threading.Lock()

    def answer(self, request: Message) -> Message:
        """Reload the config, and say how that went.

        A request's `keys` are the caller's variables, since the server's own cannot be changed.
        """
        if request and self._one_at_a_time.locked():  # a SIGHUP waits, since nobody could be told
            return {"error": "Another reload is under way. To end a key at once, revoke it."}
        try:
            with self._one_at_a_time:
                done = self._reload(Path(request.get("path", self._path)), request.get("keys", {}))
        except (SetupError, KeyringError, LedgerUnavailableError) as error:
            why = f"Nothing was reloaded. {error}"
        except Exception as error:
            log_failure("A reload failed", error)
            why = f"The reload failed, and may be in force or not: {type(error).__name__}."
        else:
            out.print(done)
            return {"done": done}
        err.print(f"Error: {why}", style="red")
        return {"error": why}

    def _reload(self, path: Path, keys: dict[str, str]) -> str:
        from sordino.app.launch.reload import reloaded  # imports Ray

        with suppress(OSError):  # loading it says why
            if not path.samefile(self._path):
                raise SetupError(f"The server reads {self._path}, which is another file.")
        new, environ, before = load_config(self._path), self._environ | keys, self.service
        self.service = reloaded(before, self._config, new, self._path.parent, environ)
        changes = _changes(self._config, new)
        held = [set(each.spec.tenancy.keys.items()) for each in (before, self.service)]
        changes += sorted({f"the key of {h.name or h.role}" for _, h in held[0] ^ held[1]})
        self._config, self._environ = new, environ
        warn_of_open_channels(self.service.spec.config, {})
        more = f", and {len(changes) - _NAMED} more" if len(changes) > _NAMED else ""
        return f"Reloaded. Changed: {', '.join(changes[:_NAMED]) or 'no setting'}{more}."


def _changes(old: Config, new: Config) -> list[str]:
    changes = []
    for (setting, before), (_, after) in zip(old, new, strict=True):
        if isinstance(before, dict):
            changes += [f"{setting}.{n}" for n in before | after if before.get(n) != after.get(n)]
        elif before != after:
            changes.append(setting)
    return changes
