"""The built-in engine: token ids in, tokens with their text out."""
