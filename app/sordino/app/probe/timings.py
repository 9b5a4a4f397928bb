"""Reads a CSV file of `arm,seconds` rows, or says what is wrong with it."""

import unicodedata
from collections import Counter
from pathlib import Path

from sordino.app.probe.trials import Sample
from sordino.app.protocol.csv_input import Row, read_table
from sordino.app.protocol.errors import SetupError

_COLUMNS = ("arm", "seconds")


def read_timings(path: Path) -> list[Sample]:
    samples = read_table(path, _COLUMNS, _sample)
    counts = Counter(sample.arm for sample in samples)
    if len(counts) != 2 or min(counts.values()) < 2:
        found = ", ".join(f"{count} of {arm[:40]!r}" for arm, count in counts.most_common(6))
        raise SetupError(f"{path}: needs two arms of two rows or more, and has {found or 'none'}.")
    return samples


def _sample(row: Row) -> Sample:
    if not (arm := row.cells.get("arm", "")):
        raise ValueError(f"line {row.line} has no arm")
    seconds = row.number("seconds", below=1e9)  # a Unix time is no duration
    return Sample(unicodedata.normalize("NFC", arm), {"seconds": seconds})
