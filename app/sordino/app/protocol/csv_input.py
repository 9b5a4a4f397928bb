"""Reads CSV tables as people save them, with titles, other delimiters and decimal commas."""

import csv
import io
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from sordino.app.protocol.errors import SetupError

_T = TypeVar("_T")
_DELIMITERS = ",;\t"


@dataclass(frozen=True)
class Row:
    cells: dict[str, str]
    line: int
    decimal_comma: bool

    def number(self, column: str, below: float) -> float:
        """Read a cell as a number that is at least 0 and less than `below`."""
        written = self.cells.get(column, "")
        try:
            number = float(written.replace(",", ".") if self.decimal_comma else written)
        except ValueError:
            number = math.nan
        if not 0 <= number < below:
            raise self._error(column, "a number such as 0.25")
        return number

    def count(self, column: str) -> int:
        """Read a cell as a whole number.

        Separators of thousands are refused, since 1.234 may mean about one or about a thousand.
        """
        if not re.fullmatch(r"[0-9]{1,9}([.,]00?)?", written := self.cells.get(column, "")):
            raise self._error(column, "a whole number such as 1200")
        return int(re.split("[.,]", written)[0])

    def choice(self, column: str, words: Sequence[str]) -> str:
        """Read a cell as one of `words`, in any case."""
        if (word := self.cells.get(column, "").lower()) not in words:
            raise self._error(column, f"one of {', '.join(filter(None, words))}")
        return word

    def _error(self, column: str, wanted: str) -> ValueError:
        written = self.cells.get(column, "")[:40]
        return ValueError(f"line {self.line}: {column} must be {wanted}, not {written!r}")


def read_table(path: Path, columns: Sequence[str], parse: Callable[[Row], _T]) -> list[_T]:
    """Read a file that has these columns, and call `parse` on each row.

    `parse` may raise `ValueError`, which becomes a `SetupError` that names the file.
    """
    try:
        return _parse(path.read_text(encoding="utf-8-sig"), columns, parse)
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    except (ValueError, csv.Error) as error:
        raise SetupError(f"{path}: {error}.") from None


def _parse(text: str, columns: Sequence[str], parse: Callable[[Row], _T]) -> list[_T]:
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        # Whatever stands above the header is a title.
        lowered = ([cell.lower() for cell in row] for row in rows)
        if header := next((n for n in lowered if all(n.count(c) == 1 for c in columns)), None):
            return [
                parse(_row(header, row, reader.line_num, delimiter)) for row in rows if any(row)
            ]
    names = f"{', '.join(columns[:-1])} and {columns[-1]}"
    raise ValueError(f"has no header row that names the columns {names}, once each")


def _row(header: list[str], cells: list[str], line: int, delimiter: str) -> Row:
    if any(cells[len(header) :]):
        raise ValueError(f"line {line} has more cells than the header; write decimals as 0.25")
    return Row(dict(zip(header, cells, strict=False)), line, decimal_comma=delimiter != ",")
