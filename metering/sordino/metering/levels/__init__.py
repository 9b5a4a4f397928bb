"""Pace levels: a pool slows down in public, and pays for it from bits of its own."""
