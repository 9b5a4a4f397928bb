"""Reads a CSV file of `arm,seconds` rows, or says what is wrong with it."""

import csv
import io
import math
import unicodedata
from collections import Counter
from pathlib import Path

from sordino.app.probe.trials import Sample
from sordino.app.protocol.errors import SetupError

_COLUMNS = ("arm", "seconds")
_DELIMITERS = ",;\t"


def read_timings(path: Path) -> list[Sample]:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise SetupError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise SetupError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
    try:
        samples = _samples(text)
    except (ValueError, csv.Error) as error:
        raise SetupError(f"{path}: {error}.") from None
    counts = Counter(sample.arm for sample in samples)
    if len(counts) != 2 or min(counts.values()) < 2:
        found = ", ".join(f"{count} of {arm[:40]!r}" for arm, count in counts.most_common(6))
        raise SetupError(f"{path}: needs two arms of two rows or more, and has {found or 'none'}.")
    return samples


def _samples(text: str) -> list[Sample]:
    for delimiter in _DELIMITERS:
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        rows = ([cell.strip() for cell in row] for row in reader)
        # Whatever stands above the header is a title.
        header = next((names for row in rows if _is_header(names := _names(row))), None)
        if header:
            return [
                _sample(row, header, reader.line_num, decimal_comma=delimiter != ",")
                for row in rows
                if any(row)
            ]
    raise ValueError("has no header row that names the columns arm and seconds, once each")


def _names(row: list[str]) -> list[str]:
    return [cell.lower() for cell in row]


def _is_header(names: list[str]) -> bool:
    return all(names.count(column) == 1 for column in _COLUMNS)


def _sample(row: list[str], header: list[str], line: int, decimal_comma: bool) -> Sample:
    if any(row[len(header) :]):
        raise ValueError(f"line {line} has more cells than the header; write decimals as 0.25")
    cells = dict(zip(header, row, strict=False))
    arm, written = cells.get("arm", ""), cells.get("seconds", "")
    if not arm:
        raise ValueError(f"line {line} has no arm")
    try:
        seconds = float(written.replace(",", ".") if decimal_comma else written)
    except ValueError:
        seconds = math.nan
    if not 0 <= seconds < 1e9:
        raise ValueError(
            f"line {line}: seconds must be a number such as 0.25, not {written[:40]!r}"
        )
    return Sample(unicodedata.normalize("NFC", arm), {"seconds": seconds})
