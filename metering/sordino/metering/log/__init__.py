"""The signed log: its records, its keys, what leaves it, and its exports."""
