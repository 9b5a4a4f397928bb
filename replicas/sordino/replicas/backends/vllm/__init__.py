"""A vLLM that the replica runs itself, from an environment of its own."""
