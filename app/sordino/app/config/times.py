"""Times, as an operator or a tenant types them."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

from sordino.app.config.schema import seconds


def moment(text: str, now: datetime) -> datetime:
    """Read an age, or an ISO 8601 time, which is in UTC unless it says otherwise."""
    with suppress(ValueError, OverflowError):
        return now - timedelta(seconds=seconds(text))
    try:
        found = datetime.fromisoformat(text)
    except ValueError:
        raise ValueError("needs an age such as 2h, or a time such as 2026-01-31T09:00") from None
    return found if found.tzinfo else found.replace(tzinfo=UTC)
