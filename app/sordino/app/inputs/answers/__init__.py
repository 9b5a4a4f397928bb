"""A chat model's answer: how it is written, reading it back, and grammars that enforce it."""
