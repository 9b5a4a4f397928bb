"""`sordino verify`, which is all of the `sordino` command that the client-only install has."""

import argparse
import sys
from itertools import chain
from pathlib import Path

from sordino.evidence.files import EvidenceError, read_lines, read_public_keys
from sordino.evidence.records import BrokenLogError, describe_export, verify
from sordino.evidence.report import UNRECORDED, is_report, verify_report


def verify_file(file: Path, public_key: Path) -> str:
    """Verify a report or an export, and return the text that says what was verified."""
    keys, lines = read_public_keys(public_key), read_lines(file)
    first = next(lines, "")
    try:
        if not is_report(first):
            return f"Verified: {describe_export(verify(chain([first], lines), keys))}"
        found = verify_report(first + "".join(lines), keys)
    except BrokenLogError as error:
        raise EvidenceError(f"{file}{':' if is_report(first) else ','} {error}.") from None
    verdicts = found.verdicts
    unrecorded = (
        f" For {verdicts[UNRECORDED]}, that is not recorded." if verdicts[UNRECORDED] else ""
    )
    return (
        f"Verified: the page is as it was signed, and so are its {describe_export(found.end)}\n"
        f"From other tenants, {verdicts['hidden']} of its requests were hidden, "
        f"{verdicts['bounded']} were bounded but not hidden, and {verdicts['neither']} were "
        f"neither.{unrecorded}\n"
        f"The records hold {found.requests} admitted requests, {found.unbounded_requests} of them "
        f"not shown to be under the bound, and {found.slips} slips.\n"
        f"Bits spent: {found.bits:.6f}, of at most {found.bound_bits:.6f}: the budget with its "
        "refill and grants, plus the bits of any pace levels."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="sordino")
    about = "Check a report or an export, offline. Exits 1 if it is not as it was signed."
    command = parser.add_subparsers(required=True).add_parser("verify", help=about)
    command.add_argument("file", type=Path)
    command.add_argument("--public-key", type=Path, required=True, help="From the operator.")
    args = parser.parse_args()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        print(verify_file(args.file, args.public_key))
    except EvidenceError as error:
        sys.exit(f"Error: {error}")
