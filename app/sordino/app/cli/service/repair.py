"""`sordino repair`."""

from contextlib import suppress

from sordino.app.cli.session import AdminSession, ConfigOption, with_session
from sordino.app.launch.console import out
from sordino.app.launch.witness import Witness
from sordino.app.protocol.errors import SetupError
from sordino.metering.log.keyring import KeyringError, check_signer, ensure_keyring, load_keyring
from sordino.metering.log.signed_log import KEEP_ALL, Log
from sordino.metering.presence import Heartbeats


def repair(config: ConfigOption) -> None:
    """Go on after the ledger has lost records, or the secrets_file is lost. The log will say so."""
    with_session(config, _repair, accepts_loss=True)


async def _repair(session: AdminSession) -> None:
    log, witness = Log(session.redis), Witness(session.config.state_dir)
    witnessed = 0 if session.config.redis else witness.records()
    lost_records = max(0, witnessed - await log.records())
    path, lost_key = session.config.secrets_path, (await log.head()).signer
    with suppress(KeyringError):
        check_signer(path, lost_key)
        lost_key = None
    silences_s = await Heartbeats(session.redis).silences_s("meter")
    if lost_key and any(each <= Heartbeats.SILENT_S for each in silences_s):
        raise SetupError(
            "The service is running, and may have the right secrets_file. Stop it first."
        )
    if not (lost_records or lost_key):
        out.print("Nothing needs repair.")
        return
    ensure_keyring(path)
    keyring = load_keyring(path)
    details = {"lost_records": lost_records, "lost_key": lost_key}
    await log.note(
        [{"event": "admin", "action": "repair", "actor": session.actor, "details": details}]
    )
    await log.seal(keyring.current, KEEP_ALL)
    if lost_records:
        witness.write(await log.records())
        out.print(
            f"The ledger goes on without its last {lost_records} records. Make your last "
            "suspensions and revocations again. Charges among them are missing from the bound."
        )
    if lost_key:
        out.print(
            f"The log goes on with key {keyring.current.id}. Earlier records verify only with a "
            f"copy of the public key {lost_key}, and no longer match their texts."
        )
