"""Budgets, the ledger that keeps them, and the gate that spends their bits."""
