"""What makes a replica's tokens: the built-in engine, a vLLM of its own, or another server."""
