"""The part of a config that a running ingress can take on."""

import base64
import pickle
from dataclasses import dataclass
from typing import Self

from sordino.app.preflight import Prepared


@dataclass(frozen=True)
class Blueprint:
    id: str
    prepared: Prepared
    pools: dict[str, tuple[str, str]]  # each one's deployment and id

    def pack(self) -> str:
        """Serve takes only JSON here. Whoever can set it can already run code on the cluster."""
        return base64.b64encode(pickle.dumps(self)).decode()

    @classmethod
    def unpack(cls, packed: str) -> Self:
        blueprint: Self = pickle.loads(base64.b64decode(packed))
        return blueprint
