"""`sordino probe`: checks its arguments, runs the audit and writes the reports."""

import asyncio
import json
import os
import ssl
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import asdict, dataclass
from pathlib import Path
from urllib.parse import urlsplit

from rich.progress import MofNCompleteColumn, Progress

from sordino.app.launch.console import err, progress
from sordino.app.probe import page
from sordino.app.probe.audit import MOST_OPENING_REQUESTS, audit_server, audit_timings, exit_code
from sordino.app.probe.channels import ACROSS_MODELS, DEFAULT_CHANNELS, Channel, channels
from sordino.app.probe.findings import Json
from sordino.app.probe.grpc_target import GrpcTarget
from sordino.app.probe.openai_target import OpenAiTarget
from sordino.app.probe.recovery import MEAN_GAP_S
from sordino.app.probe.summary import print_summary
from sordino.app.probe.targets import Target
from sordino.app.probe.timings import read_timings
from sordino.app.probe.trials import Bench, Settings
from sordino.app.protocol.errors import SetupError
from sordino.app.tenancy.credentials import key_from_env
from sordino.metering.files import write_atomically


@dataclass(frozen=True)
class Server:
    url: str
    model: str
    victim_key_env: str
    observer_key_env: str
    ca_file: Path | None = None
    tenants: tuple[str | None, str | None] = (None, None)  # for service keys to act as
    observer_model: str | None = None  # if it is not the victim's


@dataclass(frozen=True)
class Outputs:
    json: Path | None = None
    html: Path | None = None

    def check(self, *inputs: Path) -> None:
        """Refuse paths that cannot be written, before an audit that may take an hour."""
        paths = [path for path in (self.json, self.html) if path]
        if len({path.resolve() for path in (*paths, *inputs)}) < len(paths) + len(inputs):
            raise SetupError("--json, --html and --timings must name different files.")
        for path in paths:
            is_device = path.exists() and not path.is_file()  # a file is drafted in its folder
            if path.is_dir() or not os.access(path if is_device else path.parent, os.W_OK):
                raise SetupError(f"Cannot write {path}: it needs a folder that can be written to.")

    def write(self, report: Json) -> int:
        print_summary(report)
        if self.json:
            _write(self.json, json.dumps(report, indent=1) + "\n")
        if self.html:
            _write(self.html, page.render(report))
        return exit_code(report)


def _write(path: Path, text: str) -> None:
    try:
        write_atomically(path, text)
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None


def probe_timings(path: Path, quota: float | None, outputs: Outputs) -> int:
    outputs.check(path)
    report = audit_timings(read_timings(path), quota)
    return outputs.write({"target": path.name, "model": None} | report)


def probe_server(
    server: Server, names: Sequence[str], settings: Settings, quota: float | None, outputs: Outputs
) -> int:
    known, models = channels(settings), (server.model, server.observer_model or server.model)
    usual = DEFAULT_CHANNELS if models[0] == models[1] else ACROSS_MODELS
    names = [name.strip() for listed in names for name in listed.split(",")]
    wants_adapter = "adapter" in names or settings.observer_adapter or settings.victim_adapters
    if wants_adapter and "adapter" not in known:
        raise SetupError("The channel `adapter` needs --observer-adapter and --victim-adapter.")
    names = names or [*usual, *known.keys() & {"adapter"}]
    if unknown := [name for name in names if name not in known]:
        raise SetupError(f"--channel: {unknown[0]!r} is not one of {', '.join(known)}.")
    chosen = {name: known[name] for name in names}
    connect = _connector(server)
    keys = [
        key_from_env(server.victim_key_env, "--victim-key-env", os.environ),
        key_from_env(server.observer_key_env, "--observer-key-env", os.environ),
    ]
    if (keys[0], server.tenants[0]) == (keys[1], server.tenants[1]):
        raise SetupError(
            "The victim and the observer have the same key. The probe needs two, or a service "
            "key with --victim-tenant and --observer-tenant."
        )
    outputs.check()
    total = sum(channel.requests for channel in chosen.values())
    err.print(
        f"Sending {total:,} requests to {server.url}, and up to {MOST_OPENING_REQUESTS} to begin "
        "with. A trial that is throttled is sent again."
    )
    if count := settings.recover_requests:
        err.print(
            f"First the victim sends {count:,} more, over about {count * MEAN_GAP_S:,.0f} s, while "
            "the observer streams."
        )
    report = asyncio.run(
        _audit(map(connect, keys, server.tenants, models), chosen, settings, quota)
    )
    head = {"target": server.url, "model": server.model, "settings": asdict(settings)}
    report["observer_model"] = server.observer_model
    return outputs.write(head | {"not_tested": [n for n in known if n not in chosen]} | report)


async def _audit(
    targets: Iterator[Target],  # lazily, since each is made on the loop
    chosen: Mapping[str, Channel],
    settings: Settings,
    quota: float | None,
) -> Json:
    # Drawn only between trials, so that it never delays a measurement.
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    bars = Progress(*columns, console=err, auto_refresh=False, disable=not err.is_terminal)
    tasks = {name: bars.add_task(name, total=each.requests) for name, each in chosen.items()}
    sent = dict.fromkeys(chosen, 0)

    def advance(name: str, requests: int) -> None:
        before, total = sent[name], chosen[name].requests
        sent[name] += requests
        bars.update(tasks[name], advance=requests, refresh=True)
        if bars.disable and (not before or 4 * before // total < 4 * sent[name] // total):
            progress(f"{name}: {sent[name]} of {total} requests")

    async with AsyncExitStack() as stack:
        victim, observer = targets
        stack.push_async_callback(victim.close)
        stack.push_async_callback(observer.close)
        stack.enter_context(bars)
        bench = Bench(victim, observer, settings, lambda s: progress(f"Throttled: waiting {s:g} s"))
        return await audit_server(bench, chosen, advance, quota)


def _connector(server: Server) -> Callable[[str, str | None, str], Target]:
    forms = "http://HOST:PORT/v1, https://…, grpc://HOST:PORT or grpcs://…"
    try:
        url = urlsplit(server.url)
        is_grpc = url.port is not None and url.scheme in ("grpc", "grpcs")
    except ValueError:
        raise SetupError(f"--url must look like {forms}") from None
    if not (url.hostname and (is_grpc or url.scheme in ("http", "https"))):
        raise SetupError(f"--url must look like {forms}")
    if url.username or url.password or url.query:
        raise SetupError("--url goes into the report, so it may hold no password and no query.")
    try:
        ssl.create_default_context(cafile=server.ca_file)
    except OSError as error:
        raise SetupError(f"--ca-file: cannot load {server.ca_file}: {error.strerror}.") from None
    ca_file = server.ca_file
    if is_grpc:
        tls = url.scheme == "grpcs"
        return lambda key, tenant, model: GrpcTarget(
            url.netloc, model, key, tls=tls, ca_file=ca_file, tenant=tenant
        )
    base = server.url if url.path.strip("/") else f"{url.scheme}://{url.netloc}/v1"
    return lambda key, tenant, model: OpenAiTarget(base, model, key, ca_file, tenant)
