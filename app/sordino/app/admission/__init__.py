"""Whether a request may run: the rate limiter, its checks and its claim on the ledger."""
