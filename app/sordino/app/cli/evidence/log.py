"""`sordino log`."""

import asyncio
import hmac
import json
import math
import re
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, BinaryIO

import typer
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from sordino.app.cli.session import AdminSession, ConfigOption, with_session
from sordino.app.config.loading import load_config
from sordino.app.config.times import moment
from sordino.app.launch.console import err, out, warn
from sordino.app.launch.ledger_store import any_ledger_store, last_signer
from sordino.app.protocol.errors import ApiError, SetupError
from sordino.app.telemetry.digests import prompt_form, text_form
from sordino.evidence import records
from sordino.evidence.cli import verify_file
from sordino.evidence.files import read_lines
from sordino.metering.files import atomic_file
from sordino.metering.log.export import export as export_lines
from sordino.metering.log.keyring import (
    LogKey,
    check_signer,
    ensure_keyring,
    load_keyring,
    save_keyring,
)
from sordino.metering.log.signed_log import KEEP_ALL, ORDER_S, Log
from sordino.metering.names import former_name, holder_of, split_former
from sordino.metering.presence import Heartbeats

cli = typer.Typer(help="Export and check the signed log.", no_args_is_help=True)

ExportFile = Annotated[Path, typer.Argument(metavar="FILE", help="From `sordino log export`.")]
Since = Annotated[
    str | None, typer.Option(help="An age such as 2h, or an ISO 8601 time (UTC by default).")
]
Until = Annotated[str | None, typer.Option(help="The same. Records from then on are left out.")]
BeyondShare = Annotated[
    bool,
    typer.Option(
        "--beyond-share",
        help="Add the tenant's older records that still have room. How many there are tells "
        "it how busy the others were.",
    ),
]


@cli.command()
def export(
    config: ConfigOption,
    tenant: Annotated[str | None, typer.Option(help="Its own chain, fit to hand to it.")] = None,
    since: Since = None,
    until: Until = None,
    output: Annotated[
        Path | None, typer.Option(help="Write here, and keep the old file if the export fails.")
    ] = None,
    beyond_share: BeyondShare = False,
) -> None:
    """Print the records as JSON Lines. A signed last line vouches for the whole."""

    async def work(session: AdminSession) -> None:
        with output_file(output) as file:
            async for line in exported(session, tenant, start, end, beyond_share):
                file.write(f"{line}\n".encode())

    start, end = time_span(since, until)
    with_session(config, work, only_reads=True)


@contextmanager
def output_file(path: Path | None) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` once it is whole, or with no path, the standard output."""
    if path is None:
        yield sys.stdout.buffer
        return
    try:
        with atomic_file(path) as file:
            yield file
    except OSError as error:
        raise SetupError(f"Cannot write {path}: {error.strerror}.") from None


async def exported(
    session: AdminSession,
    tenant: str | None,
    since: datetime | None,
    until: datetime | None,
    beyond_share: bool = False,
) -> AsyncIterator[str]:
    check_signer(path := session.config.secrets_path, (await Log(session.redis).head()).signer)
    keyring, log = load_keyring(path), Log(session.redis)
    if tenant is not None:
        await _check_whose(session, tenant)
    at = await _seal_up_to_now(session, keyring.current)
    try:
        async for line in export_lines(
            log, keyring, tenant, since=since, until=until, at=at, beyond_share=beyond_share
        ):
            yield line
    except records.BrokenLogError as error:
        raise SetupError(f"The export is incomplete: {error}.") from None
    if json.loads(line)["trimmed"]:
        cut = "retention has removed records, which may be of this time."
        if (
            tenant is not None
            and not beyond_share
            and (share := await log.share(tenant)).beyond_seq
        ):
            cut += (
                f" This tenant's share of log.max_records is {share.records:,}. "
                "`--beyond-share` gives any older ones that are left."
            )
        warn(cut)


async def _check_whose(session: AdminSession, tenant: str) -> None:
    """Refuse an unknown tenant, and warn if the operator could mean another."""
    await check_known(session, tenant)
    if namesakes := await session.registry.namesakes(tenant):
        others = ", ".join(sorted(map(repr, namesakes)))
        warn(f"another customer has this id too, as {others}. Check whose you hand over.")
    await mention_former_holder(session, tenant)


async def mention_former_holder(session: AdminSession, tenant: str) -> None:
    """Say so if the name has changed hands, since what is shown then leaves something out."""
    if split_former(tenant)[1] is None and (
        holder := (await Log(session.redis).share(tenant)).holder
    ):
        last = former_name(tenant, holder - 1)
        err.print(f"This covers only the name's latest holder. The one before is {last!r}.")


async def check_known(session: AdminSession, tenant: str) -> None:
    """Raise unless a tenant has or had this name, or it is a former holder's."""
    (name, holder), directory = split_former(tenant), session.registry.directory
    entry = await directory.tenant(name)
    is_used = entry or name in session.registry.spec.tenants or await directory.has_records(name)
    if not is_used or (holder or 0) > holder_of(entry.generation if entry else ""):
        raise SetupError(f"No tenant is or was named {tenant[:200]!r}.")


async def _seal_up_to_now(session: AdminSession, key: LogKey) -> datetime | None:
    """Sign the queued records.

    While the service runs, wait for those on their way, and return the time that is covered.
    """
    log = Log(session.redis)
    if not await Heartbeats(session.redis).silences_s("ingress"):
        await log.seal(key, KEEP_ALL)
        return None
    at_s = math.ceil(await log.now_s())
    while (wait_s := at_s + ORDER_S - await log.now_s()) > 0:  # noqa: ASYNC110
        await asyncio.sleep(wait_s)
    await log.seal(key, KEEP_ALL, in_order=True)
    return datetime.fromtimestamp(at_s, UTC)


def time_span(since: str | None, until: str | None) -> tuple[datetime | None, datetime | None]:
    start, end = _moment("--since", since), _moment("--until", until)
    if start and end and start >= end:
        raise SetupError("--until: must be later than --since.")
    return start, end


@cli.command()
def key(config: ConfigOption) -> None:
    """Print the public key, with every earlier one, as PEM. Makes the secrets_file if need be."""
    if not (path := (loaded := load_config(config)).secrets_path).exists():
        # A cluster's Redis may not exist yet. Its Meters refuse a file that is not the log's.
        with suppress(SetupError), any_ledger_store(loaded, only_reads=True) as url:
            check_signer(path, last_signer(url))
        ensure_keyring(path)
        err.print(f"Made a new secrets_file, {path}.")
    for each in reversed(load_keyring(path).log_keys):
        spki = serialization.PublicFormat.SubjectPublicKeyInfo
        print(each.public_key.public_bytes(serialization.Encoding.PEM, spki).decode(), end="")


@cli.command()
def rotate(config: ConfigOption) -> None:
    """Start new signing and digest keys. Old records still verify and match."""

    async def work(session: AdminSession) -> None:
        check_signer(path := session.config.secrets_path, (await Log(session.redis).head()).signer)
        keyring = load_keyring(path).rotated()
        save_keyring(path, keyring, overwrite=True)
        record = {"event": "admin", "action": "log_key_rotate", "actor": session.actor}
        await Log(session.redis).note([record | {"details": {"signer": keyring.current.id}}])
        out.print(f"{path} now signs with key {keyring.current.id}. Copy it to every front node.")

    with_session(config, work)


@cli.command()
def verify(
    file: ExportFile,
    public_key: Annotated[Path, typer.Option(help="From `sordino log key`.")],
) -> None:
    """Check an export, offline. Exits 1, naming the line, if it is not as it was written."""
    out.print(verify_file(file, public_key))


@cli.command()
def match(
    file: ExportFile,
    config: ConfigOption,
    request: Annotated[str, typer.Option(help="The record's request_id.")],
    prompt: Annotated[Path | None, typer.Option(help="A file with the prompt's text.")] = None,
    messages: Annotated[Path | None, typer.Option(help="A JSON file with a chat's.")] = None,
    output: Annotated[Path | None, typer.Option(help="A file with the answer's text.")] = None,
) -> None:
    """Check whether a text is the one that a record covers. Exits 0 if it is, else 1."""
    if len(given := [path for path in (prompt, messages, output) if path]) != 1:
        raise SetupError("Give one of --prompt, --messages and --output.")
    keys = {each.id: each for each in load_keyring(load_config(config).secrets_path).log_keys}
    field, text = "output_digest" if output else "prompt_digest", "".join(read_lines(given[0]))
    digest = _digest(file, request, field, {n: each.public_key for n, each in keys.items()})
    if (log_key := keys.get(digest.partition(":")[0])) is None:
        raise SetupError("The secrets_file lacks the key that made this record's digest.")
    # Editors add a last line break, so say so if that is the only difference.
    forms = {", but for its last line break": text_form(re.sub(r"\r?\n\Z", "", text))}
    forms = {"": _chat_form(text)} if messages else {"": text_form(text)} | forms
    for remark, form in forms.items():
        if hmac.compare_digest(log_key.digest(request, form), digest):
            out.print(f"{given[0]} matches the record{remark}.")
            return
    out.print(f"{given[0]} does not match the record.")
    raise typer.Exit(1)


def _digest(file: Path, request: str, field: str, keys: dict[str, Ed25519PublicKey]) -> str:
    for number, line in enumerate(read_lines(file), 1):
        if f'"request_id":{json.dumps(request)}' in line:
            try:
                record = records.authentic(line.rstrip("\r\n"), keys)
            except records.BrokenLogError as error:
                raise SetupError(f"{file}, line {number}: {error}.") from None
            if record.get("request_id") == request and field in record:
                return str(record[field])
    raise SetupError(f"{file} has no record with that request_id and a {field}.")


def _chat_form(text: str) -> bytes:
    from sordino.app.api.openai.chat import read_chat  # loads the whole front

    try:
        return prompt_form(read_chat(b'{"messages":%s}' % text.encode()).request)
    except ApiError as error:
        raise SetupError(f"--messages needs a JSON list of messages: {error.message}") from None


def _moment(option: str, text: str | None) -> datetime | None:
    try:
        return moment(text, datetime.now(UTC)) if text else None
    except ValueError as error:
        raise SetupError(f"{option}: {error}.") from None
