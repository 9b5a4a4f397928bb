"""How many records the embedded ledger has held, kept beside it so that a loss shows.

Every charge and every change has a record. Valkey itself cannot tell a file that was cut, replaced
or deleted from a whole one.
"""

from pathlib import Path

from sordino.app.launch.console import warn
from sordino.metering.files import write_atomically


class Witness:
    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "ledger.records"

    def records(self) -> int:
        try:
            return int(self._path.read_text())
        except FileNotFoundError:
            return 0
        except ValueError:
            warn(f"{self._path} is damaged, so it cannot show whether the ledger is whole.")
            self.write(0)
            return 0

    def write(self, records: int) -> None:
        write_atomically(self._path, f"{records}\n")
