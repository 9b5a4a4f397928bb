"""What the operator sees of each request: traces, metrics, flags and the signed log."""
