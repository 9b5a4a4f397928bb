"""A model's files, read without running it: its checkpoint, its text and its grammars."""
