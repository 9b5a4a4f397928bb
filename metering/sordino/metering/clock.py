"""An ingress's idea of the ledger's clock. Times are arguments."""

TOLERANCE_S = 0.02


def followed_offset(offset_s: float | None, ledger_s: float, asked_s: float, now_s: float) -> float:
    """Only an offset that is shown to be wrong moves, so a slow answer shifts nobody's time."""
    least_s, most_s = ledger_s - now_s, ledger_s - asked_s
    if offset_s is not None and least_s - TOLERANCE_S <= offset_s <= most_s + TOLERANCE_S:
        return offset_s
    return least_s
