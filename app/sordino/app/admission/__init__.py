"""Whether a request may run: its checks, its pool's mode and its claim on the ledger."""
