"""How a replica says that its server will not take a request."""


class RequestRefusedError(Exception):
    """The request is at fault, and not the replica, so no other replica is asked.

    An unpaced client is told at once. To a gate it is only "not here": a server may refuse for its
    load too, so passing the refusal on would be an outcome that nobody paid for.
    """

    def __init__(self, field: str) -> None:
        super().__init__(field)
        self.field = field  # of the client's request, from a fixed list. Empty if it is not known
