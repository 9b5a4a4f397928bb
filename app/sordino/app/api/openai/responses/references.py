"""Puts back the items that `input` only refers to, from the text that its carriers hold."""

from typing import Any

from sordino.app.api.http.errors import Json
from sordino.app.api.openai.responses.sealing import CARRIER_PREFIX, Seal
from sordino.app.protocol.errors import ApiError, invalid


def bad_item(index: int, problem: str) -> ApiError:
    """Make the error for an item of `input` that cannot be used at all."""
    return invalid("input", f"the item at index {index} {problem}")


def resolved(items: list[Any], seal: Seal) -> dict[int, Any]:
    """Return the items by their indexes, with each reference replaced and without the carriers."""
    carried: dict[str, Json] = {}
    others = {}
    for index, item in enumerate(items):
        match item:
            case {"id": str(item_id)} if item_id.startswith(CARRIER_PREFIX):
                if (opened := seal.open(item_id.removeprefix(CARRIER_PREFIX), "items")) is None:
                    raise _unresolved(index)
                carried |= opened
            case _:
                others[index] = item
    for index, item in others.items():
        if _is_reference(item):
            # Each is used once, or a small body could stand for a huge one.
            if not isinstance(item.get("id"), str) or item["id"] not in carried:
                raise _unresolved(index)
            others[index] = carried.pop(item["id"])
    return others


def _is_reference(item: Any) -> bool:
    if not isinstance(item, dict):
        return False
    kind = item.get("type")
    return kind == "item_reference" or (kind is None and "id" in item and "role" not in item)


def _unresolved(index: int) -> ApiError:
    return bad_item(
        index,
        "refers to a stored item, and Sordino stores none. Set `store: false`, so that your client "
        "sends whole items. In the AI SDK, that is providerOptions: { openai: { store: false } }",
    )
