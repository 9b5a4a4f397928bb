"""The commands that measure an engine and size a pool."""
