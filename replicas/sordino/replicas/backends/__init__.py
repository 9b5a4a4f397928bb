"""What makes a replica's tokens: the built-in engine, or another server."""
