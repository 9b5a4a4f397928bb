"""How a replica's tokens reach a client: the gate's driver, the outbox and padding."""
